"""Seeded graphs that are nearly foldable give upstream MLIR's values. `--full` draws twenty times as many.

Upstream computes in float64, where `s + -1e9` keeps s. So Q, K, factors and biases are short binary fractions, and the
rows in which f32 still rounds a leading score are checked against upstream's softmax of the f32 scores.
"""

import math

import numpy as np

import rockgen
from support.matching import as_tuple, only_attention
from support.oracle import run_oracle
from support.tosa_text import Function

LOWEST = float(np.finfo(np.float32).min)
MASKED_VALUES = (-1e9, -1e4, -math.inf, LOWEST, -1e9, -1e4, -65504.0, -(2.0**24), -100.0)


class Draw:
    """Builds the graph, and beside it the scores in f32."""

    def __init__(self, seed):
        self.random, self.f = np.random.default_rng(seed), Function()
        self.rows, self.keys = self.pick(5, 1, 20, 40), self.pick(7, 33, 70)
        size = self.pick(0.5, 32.0, 32.0, 4096.0)
        q, k = (self.random.integers(-3, 4, (2, 2, count, 8)) * size for count in (self.rows, self.keys))
        self.has_huge_scores = size > 32
        self.nan_guard = self.pick(False, False, False, True)
        if self.nan_guard:
            self.pick(q, k)[1, 0, -1, 0] = math.nan
        self.scores = self.f.argument(q, "f32") @ self.f.argument(k, "f32").mT
        self.known = (q @ k.mT).astype(np.float32)
        self.is_rounded = np.zeros(self.known.shape, bool)
        self.v = self.f.argument(self.random.uniform(-1, 1, (2, 2, self.keys, 8)), "f32")
        self.integer, self.filled = self.pick("i32", "i64"), []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def per_batch(self):
        """Often at or past an end, which leaves a sequence empty."""
        values = np.reshape(
            [self.pick(-1, 0, self.keys, *self.random.integers(self.keys, size=3)) for _ in "ab"], (2, 1, 1, 1)
        )
        return self.f.argument(values, self.integer), values

    def hidden(self):
        """As a value of the graph and as an array."""
        row, key = np.arange(self.rows)[:, None], np.arange(self.keys)
        i, j = self.f.const(row, self.integer), self.f.const(key, self.integer)
        kind = self.pick("causal", "length", "window", "offset", "left padding", "stored band", "blocks", "data")
        if kind == "causal":
            return j > i, key > row
        if kind == "stored band":
            table = (key > row + self.pick(0, -(self.rows > 1), 2)) | (key < row - self.pick(3, 99))
            return self.f.const(table, "i8").cast("i1"), table
        if kind == "blocks":
            return j.map("intdiv", 16).equals(1) & (i < 16), (key // 16 == 1) & (row < 16)
        if kind == "data":
            table = self.random.random((2, 1, 1, self.keys)) < self.pick(0.3, 0.95)
            return self.f.argument(table, "i1"), table
        bound, known = self.per_batch()
        if kind == "window":
            return (j > bound) | (j < bound - 3), (key > known) | (key < known - 3)
        if kind == "offset":
            return j > i + (bound - 4), key > row + known - 4
        return (j >= bound, key >= known) if kind == "length" else (j < bound, key < known)

    def mask(self, fill=None):
        (hidden, known), value = self.hidden(), np.float32(fill or self.pick(*MASKED_VALUES))
        if fill or self.pick(True, True, False):
            self.scores, self.known = self.scores.fill(hidden, value), np.where(known, value, self.known)
            self.filled.append(hidden)
        else:
            # An added constant hides a key on the grounds that no score is as large.
            value = np.float32(-1e4) if self.has_huge_scores and LOWEST < value < -1e5 else value
            self.add(hidden.map("select", self.scores.like(value), self.scores.like(0)), np.where(known, value, 0))

    def add(self, term, known):
        known = known.astype(np.float32)
        self.is_rounded |= ((self.known + known) - known != self.known) & np.isfinite(known)
        self.round(self.scores + term, self.known.astype(np.float64) + known)

    def round(self, scores, exact):
        self.scores, self.known = scores, exact.astype(np.float32)
        self.is_rounded |= self.known != exact

    def work(self):
        match self.pick("none", "none", "none", "scale", "scale", "bias", "floor"):
            case "scale":
                factor = np.float32(self.pick(0.125, 2.0, 1 / 2048))
                self.round(self.scores * factor, self.known.astype(np.float64) * factor)
            case "bias":
                bias = self.random.choice([0, 0.5, -2, -2e4], (2, 1, 1, self.keys))
                self.add(self.f.argument(bias, "f32"), bias)
            case "floor":
                floor = np.float32(self.pick(LOWEST, -1e9, -1e4))
                self.scores, self.known = self.scores.maximum(floor), np.maximum(self.known, floor)

    def results(self, scores):
        weights = scores.softmax()
        if self.zeroes:
            weights = weights.fill(self.filled[0], 0)
        if self.nan_guard:
            weights = weights.fill(~weights.equals(weights), 0)
        return [weights @ self.v, *([scores.logsumexp()] if self.has_lse else [])]

    def texts(self):
        """The graph, and the same from scores that are given."""
        masks, self.zeroes = self.pick(1, 2, 2, 3), False
        with np.errstate(all="ignore"):
            self.work()
            if masks == 1 and not self.nan_guard and self.pick(True, False):
                self.zeroes = True
                self.mask(self.pick(-1e4, -1e9, LOWEST))
            for _ in range(0 if self.zeroes else masks):
                self.mask()
                self.work()
        self.has_lse = not self.zeroes and self.pick(False, True)
        whole = self.f.text(*self.results(self.scores))
        return whole, self.f.text(*self.results(self.f.const(self.known, "f32")))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(320 if metafunc.config.getoption("--full") else 16))


def test_nearly_foldable_graphs(seed):
    draw = Draw(seed)
    text, from_f32_scores = draw.texts()
    results = as_tuple(rockgen.compile(text, arch="gfx942")(*draw.f.inputs))
    only_attention(text)
    wanted = as_tuple(run_oracle(text, draw.f.inputs))
    is_coarse = (draw.is_rounded & (draw.known >= draw.known.max(axis=3, keepdims=True) - 30)).any(3, keepdims=True)
    if is_coarse.any():
        coarse = as_tuple(run_oracle(from_f32_scores, draw.f.inputs))
        wanted = [np.where(is_coarse, *pair) for pair in zip(coarse, wanted, strict=True)]
    for found, right in zip(results, wanted, strict=True):
        # The graph's NaN may be an empty row's 0 or -inf, or come from a hidden key.
        is_number = ~np.isnan(right)
        np.testing.assert_allclose(found[is_number], right[is_number], rtol=1e-6, atol=5e-5)
        assert draw.nan_guard or np.isin(found[~is_number], (0, -math.inf)).all()
