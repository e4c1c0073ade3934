"""The benchmark's suites: lists of shapes that one runner times and one table reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

from rockgen.bench.results import FLASHINFER
from rockgen.bench.shapes import MISTRAL_WINDOW, RAGGED, SHAPES, Shape, select

# Query heads, KV heads, and the head dims of K and V, from each model's configuration. A -tpN is one of N GPUs' share.
MODELS = {
    "llama3-8b": (32, 8, 128, 128),
    "llama3-70b": (64, 8, 128, 128),
    "llama3-70b-tp8": (8, 1, 128, 128),
    "llama3-1b": (32, 8, 64, 64),
    "mistral-7b": (32, 8, 128, 128),
    "qwen2-7b": (28, 4, 128, 128),
    "qwen3-235b": (64, 4, 128, 128),
    "gemma-7b": (16, 16, 256, 256),
    "gemma2-27b": (32, 16, 128, 128),
    "deepseek": (128, 1, 576, 512),
    "deepseek-tp4": (32, 1, 576, 512),
    "deepseek-tp8": (16, 1, 576, 512),
    "deepseek-expanded-tp8": (16, 16, 192, 128),
    "kimi-k2": (64, 1, 576, 512),
    "flux": (24, 24, 128, 128),
    "t5-large": (16, 16, 64, 64),
    "bert-base": (12, 12, 64, 64),
    "bert-large": (16, 16, 64, 64),
    "vit-base": (12, 12, 64, 64),
    "clip-text": (12, 12, 64, 64),
    "siglip": (16, 16, 72, 72),
}
# FlashAttention-2 and the matmuls are never the best of these, and FlexAttention compiles for seconds on each shape.
_MODEL_PEERS = ("cudnn", "cudnn-graph", "flash3", *FLASHINFER)
_FP8 = "-kv_type e4m3 -kv_scale tensor"
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _spread(count: int, low: int, high: int) -> list[int]:
    """Lengths that cover the range evenly, in no order."""
    return [high - int(number * _GOLDEN_RATIO % 1 * (high - low)) for number in range(count)]


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _dense(kind: str, model: str, batch: int, rows: int, keys: int, flags: str = "", **more: Any) -> Shape:
    heads, kv_heads, depth, depth_v = MODELS[model]
    flags += f" -dynamic -head_dim_v {depth_v}" + " -latent_v" * (kv_heads == 1 and depth_v < depth)
    shape = Shape.of(f"{kind}/{model}", (batch, heads, kv_heads, rows, keys, depth), flags)
    return replace(shape, as_served=True, peers=_MODEL_PEERS, **more)


def _paged(kind: str, model: str, rows: int | list[int], keys: Sequence[int], page: int = 16, flags: str = "") -> Shape:
    """Each sequence's rows are its last tokens. A list of row counts packs them."""
    flags += f" -page_size {page} -pool_layout nhd -last_valid_kv_index {_listed(length - 1 for length in keys)}"
    flags += " -bottom_right" * (rows != 1)
    if isinstance(rows, list):
        flags, rows = f"{flags} -cu_seqlens {_listed(accumulate(rows, initial=0))}", sum(rows)
    return _dense(kind, model, len(keys), rows, -(-max(keys) // page) * page, flags)


def _packed(kind: str, model: str, lengths: Sequence[int], flags: str = "") -> Shape:
    flags += f" -cu_seqlens {_listed(accumulate(lengths, initial=0))}"
    return _dense(kind, model, len(lengths), sum(lengths), sum(lengths), flags)


def _models() -> Iterator[Shape]:
    """Attention as engines and model code call it. A name is the class of the call, then the model."""
    yield _paged("latent", "deepseek", 1, [4096] * 64, 64)
    yield _paged("latent-2-rows", "deepseek", 2, [4096] * 64, 64)
    yield _paged("latent", "kimi-k2", 1, _spread(48, 1000, 12000), 64)
    yield _paged("latent-4-rows", "deepseek-tp4", 4, _spread(32, 2000, 8000), 64)
    yield _paged("latent", "deepseek-tp8", 1, [4096] * 64, 64)

    yield _dense("fp8-cache-prefill", "llama3-8b", 2, 8192, 8192, f"-causal {_FP8}")
    yield _paged("fp8-cache-chunks", "qwen2-7b", [1024, 512, 512], [9000, 4608, 512], flags=_FP8)
    yield _paged("fp8-cache-decode", "llama3-70b", 1, _spread(64, 1000, 8000), flags=_FP8)
    yield _dense("fp8-products", "llama3-8b", 2, 8192, 8192, f"-causal {_FP8}", fp8_queries=True)
    yield _dense("fp8-products", "gemma-7b", 2, 8192, 8192, _FP8, fp8_queries=True)
    yield _dense("fp8-products", "flux", 1, 4608, 4608, _FP8, fp8_queries=True)

    yield _paged("pages-of-1-prefill", "llama3-8b", [700, 300, 1000, 48], [12000, 8300, 5000, 16000], 1)
    yield _paged("pages-of-1-prefill", "qwen2-7b", [256] * 8, _spread(8, 2000, 6000), 1)
    yield _paged("pages-of-1-decode", "llama3-8b", 1, _spread(64, 500, 6000), 1)

    yield _paged("mixed-long-chunk", "llama3-8b", [1] * 200 + [256], [*_spread(200, 500, 4000), 16000])
    yield _paged("mixed-short-prompt", "llama3-8b", [1] * 300 + [200], [*_spread(300, 200, 2000), 3000])
    yield _paged("mixed-two-prompts", "qwen3-235b", [1] * 48 + [1500, 500], [*_spread(48, 1000, 8000), 1500, 4500])
    yield _paged("speculation-16-rows", "llama3-70b", 16, _spread(32, 500, 8000))
    yield _paged("speculation-4-rows", "llama3-8b", 4, _spread(64, 500, 6000))
    yield _paged("one-long", "llama3-8b", 1, [65536] + [400] * 63)
    yield _paged("one-long", "qwen2-7b", 1, [*_spread(31, 100, 1500), 32000])

    yield _dense("softcap-prefill", "gemma2-27b", 4, 4096, 4096, "-causal -softcap 50")
    yield _paged("softcap-decode", "gemma2-27b", 1, _spread(32, 1000, 8000), flags="-softcap 50")
    yield _dense("bias-1024", "t5-large", 16, 1024, 1024, "-bias_broadcast batch")
    yield _dense("bias-per-sequence", "t5-large", 32, 512, 512, "-with-attn-bias")
    yield _dense("padding", "bert-base", 64, 512, 512, "-bias_broadcast head,row", bias_is_padding=True)
    yield _dense("padding", "bert-large", 128, 128, 128, "-bias_broadcast head,row", bias_is_padding=True)
    yield _dense("peaked", "llama3-8b", 4, 4096, 4096, "-causal", score_deviation=6)
    yield _dense("peaked", "llama3-1b", 4, 2048, 2048, "-causal", score_deviation=6)

    yield _dense("short", "vit-base", 128, 197, 197)
    yield _dense("short", "clip-text", 256, 77, 77, "-causal")
    yield _dense("short", "siglip", 32, 729, 729)
    yield _packed("short-packed", "bert-base", _spread(400, 8, 200))
    yield _packed("short-packed", "qwen2-7b", _spread(96, 16, 400), "-causal")

    yield _dense("prefill", "llama3-70b", 1, 4096, 4096, "-causal")
    yield _dense("prefill", "flux", 1, 4608, 4608)
    yield _packed("prefill", "deepseek-expanded-tp8", _spread(4, 1000, 6000), "-causal")
    yield _dense("prefill-window", "mistral-7b", 1, 12288, 12288, MISTRAL_WINDOW)
    yield _paged("decode", "llama3-8b", 1, _spread(64, 1000, 8000))
    yield _paged("decode", "llama3-70b-tp8", 1, _spread(128, 500, 8000))
    yield _paged("decode-alone", "qwen2-7b", 1, [20000])
    yield _paged("decode-window", "mistral-7b", 1, _spread(32, 2000, 16000), flags="-sliding_window_look_back 4095")


def _serving() -> Iterator[Shape]:
    """What each feature of rockgen.attention costs or gains, against a baseline that lacks it."""

    def feature(name: str, shape: Shape, baseline: Shape | None = None, **fields: Any) -> Shape:
        return Shape(name, replace(shape.problem, **fields), baseline=baseline, peers=())

    named, dense = {shape.name: shape for shape in SHAPES}, {}
    yield (latent := feature("latent", named["decode-mla"]))
    for name, shape in named.items():
        static = feature(f"static-{name}", shape, dynamic=False, latent_v=False)
        dense[name] = feature(f"dynamic-{name}", static, static, dynamic=True)
        yield dense[name]
    for name in ("decode-llama", "decode-ragged", "decode-window", "prefill-llama", "decode-mla"):
        baseline = latent if name == "decode-mla" else dense[name]
        yield feature(f"pages-{name}", baseline, baseline, page_size=16, pool_layout="nhd")
    for name, baseline, scales in (
        ("fp8-decode-llama", dense["decode-llama"], "tensor"),
        ("fp8-decode-ragged", dense["decode-ragged"], "tensor"),
        ("fp8-per-token", dense["decode-llama"], "token"),
    ):
        yield feature(name, baseline, baseline, kv_type="e4m3", kv_scale=scales)

    def dynamic(name: str, sizes: tuple[int, int, int, int, int, int], flags: str = "") -> Shape:
        return feature(name, Shape.of(name, sizes, flags), dynamic=True)

    for depth in (64, 128):
        whole = dynamic(f"prefill-4k-d{depth}", (4, 16, 16, 4096, 4096, depth))
        yield (sparse := feature(f"sparse-d{depth}", whole, whole, block_density=0.25))
        yield Shape(f"sparse-d{depth}-flex", sparse.problem, peers=("flex",))
    short = dynamic("window-of-8192", (16, 32, 8, 1, 8192, 128), "-sliding_window_look_back 4095")
    yield feature("window-ten-times", short, short, seq_len_k=81920, last_valid_kv_index=(81919,) * 16)
    yield dynamic("host-prefill", (4, 32, 8, 512, 512, 128), "-causal")
    yield (decode := dynamic("host-decode", (1, 32, 8, 1, 4096, 128)))
    yield dynamic("host-paged", (4, 32, 8, 1, 4096, 128), f"{RAGGED} -page_size 16 -pool_layout nhd")
    yield replace(decode, name="host-growing", grows=True)


def _backward() -> Iterator[Shape]:
    """The backward pass of the prefill shapes, and then of models as they are trained."""

    def backward(shape: Shape, *more_peers: str, **fields: Any) -> Shape:
        name = f"backward-{shape.name.removeprefix('prefill-')}"
        problem = replace(shape.problem, backward=True, **fields)
        return replace(shape, name=name, problem=problem, peers=("cudnn", "flash2", *more_peers))

    yield from (backward(shape, "flex") for shape in SHAPES if not shape.is_decode)
    yield backward(_dense("short", "vit-base", 128, 197, 197))
    yield backward(_packed("packed", "qwen2-7b", _spread(16, 100, 2000), "-causal"))
    yield backward(_dense("d256", "gemma-7b", 2, 4096, 4096, "-causal"))
    yield backward(_dense("d192", "deepseek-expanded-tp8", 2, 4096, 4096, "-causal"))
    yield backward(_dense("dropout", "bert-large", 32, 512, 512, "-dropout 0.1"))
    yield backward(_dense("deterministic", "llama3-8b", 2, 4096, 4096, "-causal"), deterministic=True)


SUITES: dict[str, Callable[[], Iterable[Shape]]] = {
    "kernels": lambda: SHAPES,
    "models": cache(lambda: tuple(_models())),
    "serving": cache(lambda: tuple(_serving())),
    "backward": cache(lambda: tuple(_backward())),
}


def select_shapes(suite: str, patterns: str = "*") -> list[Shape]:
    """Those that match, each after its baseline."""
    named = {shape.name: shape for shape in SUITES[suite]()}
    chosen = (named[name] for name in select(named, patterns, "shape"))
    return list(dict.fromkeys(item for shape in chosen for item in (shape.baseline, shape) if item))
