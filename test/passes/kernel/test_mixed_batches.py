"""Packed batches whose sequences take different kinds of tile, and their own shares of the splits."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import rockgen
from rockgen.core.extents import evaluate, plain
from rockgen.passes.planning.tiling import PerfConfig
from rockgen.passes.targets import TARGETS
from support.gpu import ARCH
from support.serving import call_of, check, emulate, ints, random

PAGE = 16


def batch(sequences, heads=4, kv_heads=1, depth=32, padding=0):
    """Q, the pools and the keywords for these pairs of rows and keys. Sequences share pages, to stay small.

    Most tests keep the default sizes and a mean of 1 or of 5 to 16 rows, so that they share two programs.
    """
    rows, keys = np.int32(sequences).T
    pages = -(-int(keys.max()) // PAGE)
    q, k, v = random(0, (rows.sum() + padding, heads, depth), *[(pages, kv_heads, PAGE, depth)] * 2)
    table = np.int32([np.roll(np.arange(pages), number) for number in range(len(rows))])
    lengths = {"cu_seqlens_q": ints(0, *np.cumsum(rows)), "last_valid_kv_index": keys - 1}
    return (q, k, v), {"block_table": table, "causal": "bottom_right", "return_lse": True, **lengths}


def work_of(sequences, arch, **sizes):
    arrays, options = batch(sequences, **sizes)
    counters = emulate(*arrays, arch, **options)[1]
    return np.array([counters.bytes_read, counters.matrix_flops])


DECODES = [(1, 300 + 37 * number) for number in range(20)]


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.full)])
def test_a_mixed_batch_works_no_more_than_its_halves(arch, full):
    for count, prefill in [(20, (256, 1500)), *[(20, (40, 600)), (6, (640, 640))] * full]:
        decodes = DECODES[:count]
        halves = work_of(decodes, arch) + work_of([prefill], arch)
        assert (work_of([*decodes[:3], prefill, *decodes[3:]], arch) <= 1.1 * halves).all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "short", "long"),
    [
        (4, [*DECODES[:10], *[(0, 0)] * 300], [(200, 700)]),
        (4, [(16, 900)] * 3, [(600, 600)]),
        (8, [(4, 1500)] * 30, [(130, 1500)]),
        (8, [(20, 900)] * 3, [(16, 900)] * 9),
    ],
    ids=["empty sequences", "drafts beside a long prompt", "short drafts", "chunks"],
)
def test_no_sequence_pays_for_its_neighbours(heads, short, long):
    work = partial(work_of, arch="gfx942", heads=heads)
    assert (work(short + long) <= 1.1 * (work(short) + work(long))).all()


def planned_kinds(sequences, heads):
    # These need MLIR, without which this file's GPU tests must still run.
    from rockgen.passes.planning.choose import choose_plan
    from rockgen.passes.planning.tile_kinds import choose_kinds

    arrays, options = batch(sequences, heads=heads)
    attention = call_of(*arrays, **options).spec
    plan = choose_plan(attention.typical(), TARGETS["gfx942"], PerfConfig({}))
    tilings, limits = choose_kinds(replace(plan, attention=attention), PerfConfig({}))
    return [tiling.block_m for tiling in tilings], limits


@pytest.mark.parametrize(
    ("heads", "kinds"), [(4, ([16, 64, 256], [4, 128])), (8, ([16, 32, 128, 64, 256], [2, 4, 16, 128]))]
)
def test_the_kinds_do_not_follow_the_mean(heads, kinds):
    for rows in (2, 9, 40, 300):
        assert planned_kinds([(rows, 600)] * 2, heads) == kinds
    assert planned_kinds([(17, 600), *[(0, 0)] * 17], heads) == kinds
    assert planned_kinds([(1, 600)] * 18, heads) == ([16], [])


EVERY_KIND = [(1, 4500), (70, 2200), (0, 50), (3, 700), (1, 0), (140, 140), (16, 900), (5, 2), *[(1, 33)] * 30]


def test_every_kind_of_tile_split_or_not(arch):
    arrays, options = batch(EVERY_KIND, heads=6, kv_heads=2, padding=3)
    output, _ = check(*arrays, arch, sinks=random(1, (6,))[0], **options)
    assert not output[-3:].any()


@pytest.mark.full
def test_five_kinds():
    arrays, options = batch(EVERY_KIND, heads=8)
    check(*arrays, "gfx942", **options)


def test_more_sequences_than_the_listing_has_threads(arch):
    arrays, options = batch([(number % 2, 20 + number % 50) for number in range(530)] + [(30, 100)])
    check(*arrays, arch, **options)


def test_a_long_sequence_gets_most_of_the_splits():
    def busy_workgroups(long_keys):
        arrays, options = batch([(1, long_keys), *[(1, 100)] * 7])
        return emulate(*arrays, "gfx942", **options)[1].busy_workgroups

    assert busy_workgroups(8000) > busy_workgroups(100) + 50


@pytest.mark.parametrize(
    "starts", [(0, 2**31 - 1, -5, 20, 40), (30, 20, 10, 0, 9), (0, 40, 0, 40, 0), (0, 1, 0, 1, 0)], ids=str
)
def test_wild_starts_overrun_no_list(starts):
    arrays, options = batch([(10, 600)] * 4)
    assert emulate(*arrays, "gfx942", **options | {"cu_seqlens_q": ints(*starts)})[1].workgroups > 0


PROMPT_OF_MANY_SPLITS = [(2048, 2048), *[(1, 40)] * 16]


@pytest.mark.gpu
def test_the_list_holds_the_splits_of_a_causal_prompt_with_few_heads():
    arrays, options = batch(PROMPT_OF_MANY_SPLITS, depth=128)
    check(*arrays, ARCH, **options)


def test_hoppers_list_has_room_for_a_triangle():
    from rockgen.passes.planning.choose import choose_plan
    from rockgen.passes.planning.tile_kinds import TileKind

    arrays, options = batch(PROMPT_OF_MANY_SPLITS, depth=128)
    call = call_of(*arrays, **options)
    plan = replace(choose_plan(call.spec.typical(), TARGETS[ARCH], PerfConfig({})), attention=call.spec)
    kind = TileKind(plan, 4, call.spec.rows)
    # 64 query tiles of 8 key tiles on average, and 132 units: each is cut in four.
    assert (plan.tiling.block_m, plan.tiling.block_n) == (128, 128)
    assert all(evaluate(plain(room), call.scalars) >= 64 * 4 for room in (kind.items, kind.slots))


def kinds_of(sequences, **options):
    arrays, given = batch(sequences)
    program = rockgen.compile_attention(*arrays, arch="gfx942", **given, **options)
    return [kind["blockM"] for kind in program.report["attentions"][0].get("tileKinds", ())]


def test_fixed_splits_or_a_chosen_tile_take_all_sequences():
    sequences = [(10, 600)] * 4
    assert len(kinds_of(sequences)) == 3
    assert not kinds_of(sequences, split_kv=2)
    assert not kinds_of(sequences, perf_config="blockM=32")


@pytest.mark.parametrize(
    ("sequences", "is_listed"), [([(1, 9000)], False), ([(1, 1000)] * 4, False), ([(1, 100)] * 17, True)]
)
def test_a_light_batch_has_no_list_on_hopper(sequences, is_listed):
    arrays, options = batch(sequences)
    program = rockgen.compile_attention(*arrays, arch=ARCH, **options)
    assert any(kernel.name.endswith("_work") for kernel in program.kernels) == is_listed


@pytest.mark.parametrize("rows", [200, 256])
def test_a_lone_sequence_with_no_list_covers_its_padding(rows):
    arrays, options = batch([(rows, 300)], padding=70)
    output, _ = check(*arrays, "gfx942", perf_config="blockM=64", **options)
    assert not output[rows:].any()


def speculation(keys, depth):
    (q, k, v), options = batch([(16, count) for count in keys], heads=depth // 8, kv_heads=2, depth=depth)
    del options["cu_seqlens_q"]
    return (q.reshape(len(keys), 16, -1, depth).swapaxes(1, 2), k, v), options


def test_speculation_has_a_list_on_hopper_even_for_one_sequence():
    arrays, options = speculation([900], 128)
    program = rockgen.compile_attention(*arrays, arch=ARCH, **options)
    assert any(kernel.name.endswith("_work") for kernel in program.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keys", "config"),
    [([900, 20, 400], "splits=2,balanced=1"), ([900, 20, 400], None), ([9000, *range(16, 2000, 100)], None)],
    ids=["balanced", "few", "many"],
)
@pytest.mark.parametrize("depth", [64, 128])
def test_speculation_on_hopper(keys, config, depth):
    arrays, options = speculation(keys, depth)
    check(*arrays, ARCH, perf_config=config, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [[4000], [9000, *range(16, 2000, 100)]], ids=["alone", "many"])
def test_ragged_chunks_of_several_tiles_on_hopper(keys):
    (q, k, v), options = batch([(40, count) for count in keys], heads=16, kv_heads=2, depth=128)
    del options["cu_seqlens_q"]
    check(q.reshape(len(keys), 40, 16, 128).swapaxes(1, 2), k, v, ARCH, **options)


def test_the_default_spelt_out_keeps_the_kinds(full):
    if not full:
        pytest.skip("compiles the kernels once more")
    assert kinds_of([(10, 600)] * 4, perf_config="packedHeads=4") == kinds_of([(10, 600)] * 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sequences",
    [
        EVERY_KIND,
        [(1, 700)] * 150 + [(900, 1000)],  # The prefill leaves units to the decodes, and draws its tiles.
        [(300, 5000), (1, 9000), (260, 260)],
        [(200, 4200)],
        [(1, 300), (0, 5), (290, 300)],
        [(1, 9000), *[(1, 100)] * 7],
        [(1, 700), *[(0, 0)] * 300, (200, 900), (1, 30)],
    ],
    ids=["every kind", "overlapped", "long", "alone", "light", "decodes", "among empty ones"],
)
def test_on_hopper(sequences):
    arrays, options = batch(sequences, heads=16, kv_heads=4, depth=128)
    check(*arrays, ARCH, **options)
