from dataclasses import fields, replace

import pytest

from rockgen import RockgenError
from rockgen.core.dtypes import BF16, F16, F32, I32
from rockgen.core.expr import product
from rockgen.core.extents import symbol
from rockgen.core.masks import Bound, Masks
from rockgen.core.spec import AttentionSpec, HiddenKeys, Score, SparseBlocks
from rockgen.core.views import Layout, View
from support.processes import run_python

ROWS, KEYS, LAST = symbol("rows", low=1, high=64, typical=8), symbol("keys", low=1, high=999, typical=100), symbol("p")


def view(name, *shape, dtype=F16):
    return View(name, dtype, Layout.row_major(shape))


def attention(rows, keys, **more):
    """2 sequences, 4 query heads on 2 KV heads, and head dims of 16 and 8."""
    operands = view("q", 2, 4, rows, 16), view("k", 2, 2, keys, 16), view("v", 2, 2, keys, 8)
    return AttentionSpec(*operands, view("out", 2, 4, 1, rows, 8), None, F16, **more)


def test_a_dynamic_spec_at_its_scalars_is_the_static_one():
    dynamic = attention(ROWS, KEYS, masks=Masks(last_valid_kv_index=Bound(LAST)))
    static = dynamic.at({"rows": 3, "keys": 10, "p": 6})
    assert static == attention(3, 10, masks=Masks(last_valid_kv_index=Bound(6)))
    assert dynamic.is_dynamic and dynamic.symbols == [ROWS, KEYS, LAST]
    assert not static.is_dynamic and not static.symbols


def test_the_planner_sees_typical_sizes_and_the_most_rows():
    typical = attention(ROWS, KEYS).typical()
    assert (typical.rows, typical.key_count, typical.most_rows, typical.is_typical) == (8, 100, 64, True)


def test_every_field_is_in_the_key():
    spec, other, score = attention(3, 10), view("other", 2, dtype=I32), Score(product() * 2)
    special = {
        "probability_dtype": BF16,
        "score": score,
        "weight_factor": score,
        "masks": Masks(causal=True),
        "hidden": HiddenKeys(-1e9, score),
        "blocks": SparseBlocks(16, 16, (other,)),
    }
    changes = [{item.name: special.get(item.name, other if "View" in item.type else 7)} for item in fields(spec)]
    assert len({spec.key, *(replace(spec, **change).key for change in changes)}) == len(changes) + 1
    assert spec.key == attention(3, 10).key


def test_the_key_holds_a_scores_constants_and_what_is_assumed_of_a_symbol():
    scores = [Score(product() * factor) for factor in (1.0, 1.0 + 2**-20, 0.0, -0.0)]
    assert len({attention(3, 10, score=score).key for score in scores}) == len(scores)
    rows = [ROWS, symbol("rows", low=1, high=128, typical=8), symbol("rows", low=1, high=64, typical=8, factor=2)]
    assert len({attention(extent, 10).key for extent in rows}) == len(rows)


def test_work_counts_only_what_is_visible():
    last = Bound.stored_in(view("p", 2, 1, dtype=I32))
    spec, lengths = attention(3, 10, masks=Masks(last, causal=True, bottom_right=True)), {"last_valid_kv_index": (9, 1)}
    scores = 4 * ((8 + 9 + 10) + (0 + 1 + 2))
    assert spec.flops(lengths) == 2 * scores * (16 + 8)
    assert spec.cache_bytes(lengths) == (10 + 2) * 2 * (16 + 8) * F16.size
    assert spec.bytes_moved(lengths) == spec.cache_bytes(lengths) + 2 * 4 * 3 * (16 + 8) * F16.size
    biased = replace(spec, score=Score(product(), (view("bias", 2, 4, 3, 10, dtype=F32),)))
    assert biased.bytes_moved(lengths) == spec.bytes_moved(lengths) + scores * F32.size
    with pytest.raises(RockgenError, match=r"one value per group \(expected 2, got 3\)"):
        spec.flops({"last_valid_kv_index": (1, 2, 3)})


def test_core_loads_neither_numpy_nor_mlir():
    code = "import sys, rockgen.core.spec, rockgen.core.arrays; print({'numpy', 'torch_mlir'} & set(sys.modules))"
    assert run_python(code) == "set()"
