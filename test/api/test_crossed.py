"""Seeded random calls that cross the features with each other, on every target."""

import numpy as np
import pytest

from support import gpu
from support.serving import BF16, FNUZ, OCP, check, paged

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_90a")
CALLS, FULL_CALLS = 6, 32  # On each target. The GPU always gets them all.


class RandomCall:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.options = {}
        self.dtype = self.pick(np.float16, np.float16, BF16, BF16, np.float32)
        self.batch, self.kv_heads = self.pick(1, 2, 3), self.pick(1, 2)
        self.heads = self.kv_heads * self.pick(1, 3, 4)
        self.rows, self.page = self.pick(1, 1, 3, 13, 70, 150), self.pick(None, None, 1, 16, 48)
        self.keys = self.pick(48, 144, 336) if self.page else self.pick(5, 64, 131, 328)
        self.is_packed = self.maybe(0.3)
        self.has_packed_keys = self.is_packed and not self.page and self.maybe(0.6)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def maybe(self, chance):
        return self.random.random() < chance

    def normal(self, *shape, dtype=np.float32):
        return self.random.standard_normal(shape).astype(dtype)

    def starts(self, total):
        return np.sort([0, *self.random.integers(0, total + 1, self.batch - 1), total]).astype(np.int32)

    def operands(self):
        depth, value_depth = self.pick((32, 32), (64, 64), (128, 128), (40, 24), (96, 64), (320, 256))
        q = self.normal(1 if self.is_packed else self.batch, self.heads, self.rows, depth, dtype=self.dtype)
        leading = 1 if self.has_packed_keys else self.batch, self.kv_heads, self.keys
        stored = self.pick(self.dtype, self.dtype, self.dtype, OCP, FNUZ)
        cache = {"k": self.normal(*leading, depth, dtype=stored), "v": self.normal(*leading, value_depth, dtype=stored)}
        for name in ("k_scale", "v_scale") if stored != self.dtype else ():
            self.options[name] = self.pick(0.7, np.exp(self.normal(self.kv_heads) / 2))
            if self.maybe(0.5):
                cache[name] = np.exp(self.normal(*leading) / 2)
        if self.page:
            *pools, self.options["block_table"] = paged(list(cache.values()), self.page)
            cache = dict(zip(cache, pools, strict=True))
        k, v = (self.in_some_layout(cache.pop(name)) for name in "kv")
        self.options |= cache
        if self.is_packed:
            self.options["cu_seqlens_q"] = self.starts(self.rows)
        if self.has_packed_keys:
            self.options["cu_seqlens_k"] = self.starts(self.keys)
        return self.in_some_layout(q), k, k[..., :value_depth] if depth > 256 or self.maybe(0.15) else v

    def in_some_layout(self, array):
        axes = self.pick((2, 2), (2, 2), (1, 2), (1, 2), (2, 3))
        return np.ascontiguousarray(array.swapaxes(*axes)).swapaxes(*axes)

    def bound(self, low, high):
        shape = self.pick((self.batch,), (self.batch,), (self.batch, self.heads), ())
        return self.random.integers(low, high, shape, dtype=self.pick(np.int32, np.int64))[...]

    def add_masks(self):
        options = self.options
        if self.maybe(0.6):
            options["last_valid_kv_index"] = np.asarray(self.bound(-1, self.keys + 5))
            if self.maybe(0.5):
                options["sliding_window_look_back"] = self.pick(1, 31, 100, 1000)
        if self.maybe(0.3):
            options["first_valid_kv_index"] = np.asarray(self.bound(-2, self.keys // 2))
        causal = self.pick(None, None, True, "bottom_right", "prefix")
        if causal == "prefix":
            options["prefix_offset"] = np.asarray(self.bound(-3, self.keys))
        elif causal:
            options["causal"] = causal
        if causal and self.maybe(0.4):
            options["causal_look_back"] = self.pick(0, 17, 90)
        if not self.is_packed and self.maybe(0.35):
            options["block_size"] = rows, keys = self.pick((16, 32), (64, 64), (128, 48))
            leading = self.pick((), (self.batch, 1), (self.heads,))
            options["block_mask"] = self.random.random((*leading, -(-self.rows // rows), -(-self.keys // keys))) < 0.7

    def add_scores(self):
        candidates = {
            "bias": self.pick(self.normal(self.heads, self.rows, self.keys), self.normal(self.keys) < 1),
            "softcap": 2.5,
            "sinks": self.normal(self.heads, dtype=self.dtype),
            "alibi_slopes": np.abs(self.normal(self.batch, self.heads)) / 50,
            "split_kv": self.pick(1, 2, 5),
            "scale": self.pick(0.05, -0.1),
        }
        self.options |= {name: value for name, value in candidates.items() if self.maybe(0.3)}
        self.options["return_lse"] = bool(self.maybe(0.7))


def pytest_generate_tests(metafunc):
    def count(arch):
        return FULL_CALLS if metafunc.config.getoption("--full") or arch == gpu.ARCH else CALLS

    cases = [
        pytest.param(arch, number, marks=gpu.arch_param(arch).marks)
        for arch in TARGETS
        for number in range(count(arch))
    ]
    metafunc.parametrize(("target_name", "number"), cases)


def test_crossed_features(target_name, number):
    call = RandomCall([number, TARGETS.index(target_name)])
    q, k, v = call.operands()
    call.add_masks()
    call.add_scores()
    check(q, k, v, target_name, **call.options)
