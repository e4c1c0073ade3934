"""Sinks, block tables, block masks and a V that lies in K."""

import math

import numpy as np
import pytest
from torch_mlir import ir

from rockgen import dialect
from rockgen.dialect.conversion import read_spec
from support.matching import check_values, match, only_attention
from support.tosa_text import Inputs

BLOCKS = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1]], bool)


def scores_and_sinks(f):
    q, k, v = f.data(2, 4, 3, 8), f.data(2, 2, 6, 8).repeat(2, 1), f.data(2, 2, 6, 8).repeat(2, 1)
    return q @ k.mT, f.data(4).reshape(1, 4, 1, 1).tile(2, 1, 3, 1), v


@pytest.mark.parametrize("sink_first", [False, True])
def test_sinks_with_empty_rows(sink_first):
    f = Inputs()
    scores, sinks, v = scores_and_sinks(f)
    scores = scores.fill(f.arange(6) < f.argument([2, 6], "i32").reshape(2, 1, 1, 1), -1e4)
    joined = sinks.concat(scores) if sink_first else scores.concat(sinks)
    results = [joined.softmax().slice(3, int(sink_first), 6) @ v, *([] if sink_first else [joined.logsumexp()])]
    found = only_attention(f.text(*results))
    assert (found.extras, found.masks, found.batch, found.heads) == ({"sinks": (4,)}, {"F": True}, 2, (4, 2, 2))
    check_values(f.text(*results), f.inputs)


@pytest.mark.parametrize("flaw", ["drops a key", "another sink in the sum", "no sink in the sum", "a gain"])
def test_near_sinks_are_left_alone(flaw):
    f = Inputs()
    scores, sinks, v = scores_and_sinks(f)
    joined = scores.concat(sinks)
    largest = joined.reduce("max")
    weights = ((joined - largest) * (2.0 if flaw == "a gain" else 1.0)).map("exp")
    summed = {"another sink in the sum": scores.concat(sinks + 1.0), "no sink in the sum": scores}.get(flaw)
    total = (weights if summed is None else (summed - largest).map("exp")).reduce("sum")
    assert not match(f.text((weights / total).slice(3, int(flaw == "drops a key"), 6) @ v)).attentions


def paged(f, change, entries=((3, -1, 0), (4, 2, -5)), v_table=None, dtype="i32"):
    q, table = f.data(2, 4, 3, 8), change(f.argument(entries, dtype))
    k, v = (
        f.data(5, 16, 2, 8).take(pages).reshape(2, 48, 2, 8).permute(0, 2, 1, 3).repeat(2, 1)
        for pages in (table, v_table or table)
    )
    return f.text((q @ k.mT).fill(f.arange(48) >= f.argument([48, 37], "i32").reshape(2, 1, 1, 1)).softmax() @ v)


def wrapped(table, count=5):
    return (table < 0).map("select", table + count, table)


@pytest.mark.parametrize("change", [wrapped, lambda table: wrapped(table.maximum(0))], ids=["wrapped", "clamped"])
def test_negative_entries_keep_their_meaning(change):
    f = Inputs()
    text = paged(f, change)
    found = only_attention(text)
    assert (found.extras, found.masks, found.heads) == ({"blockTable": (2, 3)}, {"P": True}, (4, 2, 2))
    check_values(text, f.inputs)


@pytest.mark.parametrize(("dtype", "far"), [("i32", 2**30), ("i64", 2**32)])
def test_a_clamped_table_has_no_absent_pages(dtype, far):
    f, entries = Inputs(), ((3, -1, far + 1), (2 - far, 5, 1))
    text = paged(f, lambda table: table.maximum(0).minimum(4).cast("i32"), entries, dtype=dtype)
    assert only_attention(text).extras == {"blockTable": (2, 3)}
    check_values(text, f.inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table + 1,
        lambda table: table.map("abs"),
        lambda table: table.maximum(1),
        lambda table: table.minimum(3),
        lambda table: wrapped(table, 4),
        lambda table: table.fill(table > 100, 0),
    ],
)
def test_other_work_on_a_table_stays_on_the_host(change):
    found = match(paged(Inputs(), change))
    assert (found.attentions[0].extras, found.host_ops.count("tosa.gather")) == ({}, 2)


def test_two_tables_stay_on_the_host():
    f = Inputs()
    found = match(paged(f, wrapped, v_table=f.argument(np.zeros((2, 3)), "i32")))
    assert (found.attentions[0].extras, found.host_ops.count("tosa.gather")) == ({}, 2)


def test_values_that_are_a_slice_of_paged_keys():
    f = Inputs()
    latent = f.data(5, 16, 24).take(f.argument([[3, 1], [0, 4]], "i32")).reshape(2, 1, 32, 24).tile(1, 4, 1, 1)
    text = f.text((f.data(2, 4, 1, 24) @ latent.mT).softmax() @ latent.slice(3, 0, 16))
    with dialect.create_context():
        module = ir.Module.parse(match(text).text)
        (op,) = (op for op in module.body.operations[0].body.blocks[0] if op.operation.name == "rock.attention")
        assert read_spec(op).values_in_keys
    check_values(text, f.inputs)


def sparse(f, hidden, value=-math.inf):
    rows, keys = hidden.shape[-2:]
    return f.text((f.data(1, 2, rows, 8) @ f.data(1, 2, 8, keys)).fill(hidden, value).softmax() @ f.data(1, 2, keys, 8))


@pytest.mark.parametrize("kind", ["kept", "hidden", "numbers"])
def test_run_time_block_mask(kind):
    f = Inputs()
    blocks = np.stack([BLOCKS, BLOCKS.T])
    given = f.argument(blocks * 2**32, "i64") if kind == "numbers" else f.argument(blocks, "i1")
    mask = given.repeat(16, 1).repeat(32, 2)
    text = sparse(f, mask.equals(0) if kind == "numbers" else ~mask if kind == "kept" else mask)
    found = only_attention(text)
    assert (found.extras, found.block_size, found.region) == ({"blockMask": (1, 2, 4, 4)}, (16, 32), [])
    check_values(text, f.inputs)


def stored(f, kept):
    return f.const(kept, "i8", resource=True).equals(0)


def test_stored_block_mask_under_a_ragged_triangle():
    f = Inputs()
    kept = np.kron(BLOCKS, np.ones((32, 32), bool))[:100, :100] & np.tri(100, dtype=bool)
    text = sparse(f, stored(f, kept), -1e9)
    found = only_attention(text)
    assert (found.masks, found.block_size, found.region) == ({"causal": True}, (32, 32), [])
    check_values(text, f.inputs)


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [("changed entry", "set of blocks"), ("small blocks", "set of blocks")],
)
def test_near_block_masks_stay(flaw, reason):
    f = Inputs()
    kept = np.kron(BLOCKS, np.ones((8, 8) if flaw == "small blocks" else (16, 16), bool))
    kept[20, 3] ^= flaw == "changed entry"
    found = only_attention(sparse(f, stored(f, kept), -1e9))
    assert not found.extras
    assert reason in found.unfolded[0]


@pytest.mark.parametrize(("first_row", "is_empty"), [([1, 0, 0, 1], False), ([0, 1, 0, 1], True)])
def test_finite_value_where_blocks_and_causal_may_share_no_key(first_row, is_empty):
    f = Inputs()
    blocks = f.const([first_row, *BLOCKS[1:]], "i1").repeat(16, 0).repeat(16, 1)
    text = sparse(f, ~blocks | (f.arange(64) > f.arange(64).reshape(-1, 1)), np.finfo(np.float32).min)
    found = only_attention(text)
    assert (found.masks, list(found.extras), found.unfolded) == ({"causal": True}, ["blockMask"], [])
    assert found.has_second_pass == is_empty
    check_values(text, f.inputs)
