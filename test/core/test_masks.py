"""VisibleKeys and its counts, against the rules of docs/masks.md applied to one key at a time."""

import random

import numpy as np
import pytest

from rockgen.core.dtypes import INT32_MAX, INT32_MIN
from rockgen.core.masks import RULES, Bound, Integers, Masks, VisibleKeys, attribute_name

P, OFFSET, F = "last_valid_kv_index", "prefix_offset", "first_valid_kv_index"


def draw(seed):
    """Masks, the values of their bounds, and the numbers of rows and keys."""
    dice = random.Random(seed)
    rows, keys = dice.randint(0, 9), dice.randint(0, 12)

    def number(least):
        return dice.choice([INT32_MAX, least]) if dice.random() < 0.15 else dice.randint(max(least, -12), 14)

    values = {name: number(INT32_MIN) for name in (P, OFFSET, F) if dice.random() < 0.5}
    causal = OFFSET in values or dice.random() < 0.6
    masks = Masks(
        **{name: Bound(value) for name, value in values.items()},
        sliding_window_look_back=number(1) if P in values and dice.random() < 0.5 else None,
        causal=causal,
        bottom_right=causal and OFFSET not in values and dice.random() < 0.5,
        causal_look_back=number(0) if causal and dice.random() < 0.5 else None,
    )
    return masks, values, rows, keys


def kept_keys(masks, values, rows, keys):
    row, key = np.indices((rows, keys))
    kept = (key <= values.get(P, keys)) & (key >= values.get(F, 0))
    if masks.sliding_window_look_back is not None:
        kept &= key >= values[P] - masks.sliding_window_look_back
    length = min(max(values.get(P, keys) + 1, 0), keys)
    diagonal = row + (length - rows if masks.bottom_right else values.get(OFFSET, 0))
    if masks.causal:
        kept &= key <= diagonal
    if masks.causal_look_back is not None:
        kept &= key >= diagonal - masks.causal_look_back
    return kept


def ranges_of(visible, rows, first_row=0):
    return [list(range(visible.row_begin(first_row + row), visible.row_end(first_row + row))) for row in range(rows)]


def listed(kept, first_key=0):
    return [list(first_key + np.flatnonzero(row)) for row in kept]


@pytest.mark.parametrize("starts", [(0, 0), (5, 40), (40, 5)])
@pytest.mark.parametrize("within", [None, (0, 4), (3, 9), (8, 2**40)])
def test_ranges_and_counts_are_those_of_the_rules(starts, within):
    partly_kept = 0
    for seed in range(600):
        masks, values, rows, keys = case = draw(seed)
        kept = kept_keys(*case)
        if within:
            kept &= (np.arange(keys) >= within[0]) & (np.arange(keys) < within[1])
        visible = VisibleKeys(masks, values.get, rows, keys, within=within, starts=starts)
        assert ranges_of(visible, rows, starts[0]) == listed(kept, starts[1]), case
        assert visible.score_count() == kept.sum(), case
        assert visible.key_count() == kept.any(axis=0).sum(), case
        partly_kept += 0 < kept.sum() < kept.size
    assert partly_kept > 30


def test_no_sum_of_32_bit_values_overflows():
    integers = Integers(np.minimum, np.maximum, np.int64, np.int32, np.int32(0))
    for seed in range(2000):
        masks, values, rows, keys = case = draw(seed)
        narrow = {name: np.int32(value) for name, value in values.items()}
        with np.errstate(over="ignore"):  # So that they wrap around, as a kernel's do.
            visible = VisibleKeys(masks, narrow.get, np.int32(rows), np.int32(keys), integers)
            assert ranges_of(visible, rows) == listed(kept_keys(*case)), case


@pytest.mark.parametrize("tile_rows", [1, 4])
def test_no_tile_spans_more_than_most_keys(tile_rows):
    for seed in range(1000):
        masks, _, rows, keys = case = draw(seed)
        kept = kept_keys(*case)
        for first in range(rows):
            assert kept[first : first + tile_rows].any(axis=0).sum() <= masks.most_keys(keys, rows, tile_rows), case


def test_counts_take_no_time_per_row():
    rows = 2**30
    assert VisibleKeys(Masks(causal=True), {}.get, rows, rows).score_count() == rows * (rows + 1) // 2


def test_a_graphs_own_window_start_replaces_the_look_back():
    masks = Masks(last_valid_kv_index=Bound(7), sliding_window_look_back=1, window_start=Bound(3))
    assert ranges_of(VisibleKeys(masks, {P: 7, "window_start": 3}.get, 1, 10), 1) == [[3, 4, 5, 6, 7]]


def test_rules_have_their_names_in_ir():
    assert {"lastValidKVIndex", "slidingWindowLookBack", "causalLookBack"} < set(map(attribute_name, RULES))


@pytest.mark.parametrize("owns_keys", [False, True])
@pytest.mark.parametrize("starts", [(0, 0), (5, 40), (40, 5)])
def test_a_tile_walks_just_the_tiles_that_it_meets_and_knows_the_whole_ones(starts, owns_keys):
    """In 32 bits that wrap around, as a kernel's do."""
    integers, kinds = Integers(np.minimum, np.maximum, np.int64, np.int32, np.int32(0)), set()
    for seed in range(700):
        masks, values, rows, keys = case = draw(seed)
        narrow, (owned, walked) = {name: np.int32(x) for name, x in values.items()}, (1 + seed % 4, 1 + seed // 4 % 3)
        visible = VisibleKeys(masks, narrow.get, np.int32(rows), np.int32(keys), integers, starts=starts)
        kept = kept_keys(*case).T if owns_keys else kept_keys(*case)
        own_start, other_start = starts[::-1] if owns_keys else starts
        for first in range(0, len(kept), owned):
            reach = (visible.rows_of if owns_keys else visible.keys_of)(np.int32(own_start + first), owned)
            begin, end, whole_begin, whole_end = reach.in_tiles(other_start, walked, integers)
            counts = [kept[first : first + owned, at : at + walked].sum() for at in range(0, kept.shape[1], walked)]
            assert list(range(begin, end)) == list(np.flatnonzero(counts)), case
            assert list(range(whole_begin, whole_end)) == list(np.flatnonzero(np.equal(counts, owned * walked))), case
            kinds.add((begin < whole_begin, whole_begin < whole_end, whole_end < end))
    assert len(kinds) >= 7
