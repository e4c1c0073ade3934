"""The wgmma pipeline and Hopper's other paths, on the GPU."""

import re
import shutil
import subprocess

import pytest

import rockgen
from rockgen.bench.shapes import SHAPES
from rockgen.frontends.flags import parse_problem
from rockgen.verify.harness import run_problem
from rockgen.verify.problems import check_problem
from support.gpu import ARCH

HEADS = "-num_heads_q 6 -num_heads_kv 2"
WINDOW = "-g 3 -last_valid_kv_index 500,0,129 -sliding_window_look_back 203"
COPIED_CACHES = ("-page_size 1", "-kv_type e4m3 -kv_scale head", "-kv_type e4m3 -kv_scale token -page_size 4")


def problem(flags, rows=200, keys=520, depth=128, value_depth=None):
    sizes = f"-seq_len_q {rows} -seq_len_k {keys} -head_dim_qk {depth} -head_dim_v {value_depth or depth}"
    return parse_problem(f"{sizes} {flags}")


def verify(problem, *, warpgroups, **options):
    program = rockgen.compile(problem, arch=ARCH, **options)
    assert program.report["attentions"][0]["tiling"].get("warpgroups", False) == warpgroups
    outcome = check_problem(problem, lambda inputs: run_problem(problem, program, inputs))
    assert outcome.passed, outcome.reasons


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depth", "value_depth"),
    [(8, 8), (32, 32), (64, 64), (72, 40), (80, 80), (96, 96), (192, 128), (256, 256), (64, 520)],
)
@pytest.mark.parametrize("layout", ["-transK", "-transV"])
def test_head_dims(depth, value_depth, layout):
    verify(problem(f"{layout} {HEADS} {WINDOW} -return_lse", depth=depth, value_depth=value_depth), warpgroups=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        "-t bf16 -transK -causal",
        "-transQ -transO -causal_look_back 77",
        f"-t bf16 {WINDOW} -prefix_offset 400,-50,0 -return_lse",
        "-transK -g 2 -prefix_offset=-150,320 -causal_look_back 130 -return_lse",
        "-transK -with-attn-scale -with-attn-bias -causal",
        f"-with-attn-bias -transBias {WINDOW}",
        f"-transK {WINDOW} -split_kv 3 -return_lse",
    ],
)
@pytest.mark.parametrize("num_cu", [None, 2], ids=["one-round", "many-rounds"])
def test_features(flags, num_cu):
    verify(problem(f"{HEADS} {flags}"), warpgroups=True, num_cu=num_cu)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "depth"), [(60, 64), (60, 128), (77, 64), (197, 64), (197, 128)])
@pytest.mark.parametrize("flags", ["-dynamic", "-dynamic -causal -last_valid_kv_index 59,0,30,7"])
def test_short_sequences(length, depth, flags):
    heads = "-g 4 -num_heads_q 6 -num_heads_kv 6 -transK -return_lse"
    verify(problem(f"{heads} {flags}", length, length, depth), warpgroups=True, num_cu=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "rows", "keys"),
    [
        ("-g 5 -causal", 100, 100),
        ("-g 5 -causal", 250, 250),
        ("-g 2 -causal -bottom_right", 150, 9000),
        ("-g 24 -cu_seqlens " + ",".join(str(number * number) for number in range(25)) + " -causal", 576, 576),
    ],
    ids=["brief", "brief-two-tiles", "thin-split", "brief-packed"],
)
def test_classes_that_do_not_fill_a_tall_tile_or_the_chip(flags, rows, keys):
    verify(problem(f"-dynamic {HEADS} -transK -return_lse {flags}", rows, keys), warpgroups=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        "waves=4,blockM=64",
        "waves=4,blockM=64,blockN=64",
        "waves=12,blockM=192,blockN=64",
        "blockN=176",
        "blockN=48,stages=5",
        "splits=3",
        "packedHeads=2",
    ],
)
def test_configurations(config):
    flags = f"-transK -num_heads_q 8 -num_heads_kv 2 {WINDOW} -prefix_offset 400,-50,0"
    verify(problem(flags), warpgroups=True, perf_config=f"warpgroups=1,{config}", num_cu=3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f32", "bool"])
@pytest.mark.parametrize(
    ("form", "keys"),
    [("batch", 528), ("batch", 516), ("batch", 517), ("head,row", 517), ("row", 528)],
    ids=lambda value: str(value),
)
def test_staged_biases(dtype, form, keys):
    flags = f"-t bf16 -transK {HEADS} {WINDOW} -bias_broadcast {form} -bias_type {dtype}"
    verify(problem(flags, keys=keys, depth=64), warpgroups=True, num_cu=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "keys", "depth"),
    [
        (f"{HEADS} {WINDOW} -bias_broadcast batch -bias_type f32", 528, 128),
        (f"{HEADS} {WINDOW} -bias_broadcast head,row -bias_type f32", 528, 128),
        (f"-num_heads_q 2 -num_heads_kv 2 {WINDOW} -bias_broadcast head,row -bias_type f32", 528, 128),
        (f"{HEADS} {WINDOW} -bias_broadcast head -softcap 20", 530, 64),
        (f"{HEADS} {WINDOW} -with-attn-bias", 530, 64),
        ("-g 3 -num_heads_q 2 -num_heads_kv 2 -bias_broadcast head -bias_type bool", 528, 64),
        ("-g 3 -num_heads_q 2 -num_heads_kv 2 -bias_broadcast head,row -bias_type bool", 517, 128),
    ],
    ids=["rows-f32", "keys-f32-packed", "keys-f32", "unaligned-cap", "rows-by-words", "rows-bool", "keys-bool"],
)
def test_staged_inputs_leave_the_dynamic_scheduler_its_shared_memory(flags, keys, depth):
    verify(problem(f"-transK {flags}", keys=keys, depth=depth), warpgroups=True, num_cu=2)


@pytest.mark.parametrize(
    ("flags", "sizes", "reads"),
    [
        ("-with-attn-bias", {}, 0),
        ("-bias_broadcast batch -bias_type f32", {"keys": 517}, 0),
        ("-bias_broadcast head,row", {"keys": 517}, 3 * 4),
        ("-with-attn-bias", {"keys": 517}, 0),
        ("-with-attn-bias -transBias", {}, 2 * 64),
    ],
    ids=["copied", "copied-by-words", "keys-alone", "unaligned", "transposed"],
)
def test_a_lane_loads_a_bias_score_by_score_only_where_it_cannot_be_staged(flags, sizes, reads):
    """In the first key tile and in the loop, of which a kernel for any length has two."""
    program = rockgen.compile(
        problem(f"-transK {flags}", **sizes), arch=ARCH, perf_config="waves=8,blockN=128,splits=1"
    )
    assert program.kernels[0].assembly.count("ld.global") == reads


def test_a_bias_that_shared_memory_has_no_room_for_keeps_the_pipeline():
    program = rockgen.compile(problem("-transK -with-attn-bias -bias_type f32", depth=256), arch=ARCH)
    assert "wgmma.mma_async" in program.kernels[0].assembly


@pytest.mark.gpu
@pytest.mark.parametrize("flags", COPIED_CACHES)
def test_a_producer_with_no_tma_takes_many_rounds(flags):
    verify(problem(f"{HEADS} {WINDOW} -transK -prefix_offset 400,-150,0 {flags}"), warpgroups=True, num_cu=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-transK", {"depth": 31}),
        ("", {"keys": 521}),
        ("-t f32", {"depth": 64}),
        ("-t i8 -transK", {}),
        ("-t bf16 -transK", {"depth": 512, "rows": 40}),
        ("-t f32", {"depth": 512, "rows": 40}),
        ("-t i8", {"depth": 512, "rows": 40}),
        ("-transK", {"rows": 1}),
        ("-t bf16 -transK", {"rows": 1, "depth": 576, "value_depth": 512}),
        ("-transV", {"rows": 9, "depth": 300}),
        ("-t f32 -transK", {"rows": 1, "depth": 512}),
        ("-transK", {"rows": 7, "depth": 64}),
        ("-transK -t bf16", {"rows": 2, "depth": 256}),
    ],
)
def test_what_the_pipeline_cannot_take(flags, sizes):
    verify(problem(f"{HEADS} {WINDOW} {flags} -return_lse", **sizes), warpgroups=False)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("waves=2,blockM=32", "waves must be 4, 8 or 12"),
        ("blockN=256", "registers|shared memory"),
        ("stages=1", "stages"),
        ("packedHeads=8", "packedHeads must divide 1"),
    ],
)
def test_a_configuration_that_cannot_fit_is_refused(config, reason):
    with pytest.raises(rockgen.RockgenError, match=reason):
        rockgen.compile(problem("-transK"), arch=ARCH, perf_config=f"warpgroups=1,{config}")


def test_a_narrow_tile_count_is_compared_in_32_bits():
    flags = f"-transK -num_heads_q 8 -num_heads_kv 2 {WINDOW} -prefix_offset 400,-50,0"
    ptx = rockgen.compile(problem(flags), arch=ARCH, perf_config="warpgroups=1,blockN=176,waves=4").kernels[0].assembly
    assert "max.u32 a, a, b;" in ptx
    assert not re.search(r"(min|max)\.[us]16", ptx)


def test_a_tile_copied_in_place_completes_its_barrier_itself():
    ptx = rockgen.compile(problem("-transK -page_size 1"), arch=ARCH).kernels[0].assembly
    assert "cp.async.wait_group 1;" not in ptx and "cp.async.bulk.tensor" not in ptx
    # Both stages of K and of V count each copying thread, and each of their warps.
    assert len(re.findall(r"mbarrier\.init\S+ \S+, 132;", ptx)) == 4


def reachable(lines, starts, barrier="exit;"):
    """The numbers of the lines of PTX on any path from these, up to one that has `barrier`."""
    found, waiting = set(), list(starts)
    while waiting:
        if (at := waiting.pop()) in found:
            continue
        found.add(at)
        if jump := re.search(r"bra\S*\s+(\$L\w+);", lines[at]):
            waiting.append(lines.index(f"{jump[1]}:"))
        if not (barrier in lines[at] or lines[at].startswith(("bra", "exit;", "ret;"))):
            waiting.append(at + 1)
    return found


@pytest.mark.parametrize("flags", COPIED_CACHES[1:], ids=["tma", "cp.async"])
def test_every_widened_tile_is_fenced_before_wgmma_may_read_it(flags):
    """On each path from a producer's store to its arrival, all lanes fence, and then they meet."""
    program = rockgen.compile(problem(f"-transK {flags}"), arch=ARCH)
    lines = [line.strip() for line in max((kernel.assembly for kernel in program.kernels), key=len).splitlines()]

    def having(text, numbers):
        return {at for at in numbers if text in lines[at]}

    producer = reachable(lines, having("setmaxnreg.dec", range(len(lines))))
    stores, arrivals = (having(text, producer) for text in ("st.shared.v4", "mbarrier.arrive.shared"))
    unfenced = reachable(lines, stores, "fence.proxy.async")
    unmet = reachable(lines, having("fence.proxy.async", unfenced), "bar.warp.sync")
    assert not arrivals & (unfenced | unmet)
    assert len(arrivals & reachable(lines, stores, "mbarrier.arrive.shared")) == 2  # K's and V's.


@pytest.mark.parametrize(
    ("flags", "config", "reason"),
    [
        ("-transK -page_size 1", "blockN=144", "at most 128"),
        ("-transK -kv_type e4m3", "blockN=80", "multiple of 32"),
        ("-kv_type e4m3", "", "aligned runs of 4 bytes"),
    ],
)
def test_what_the_copying_producer_cannot_take_is_refused(flags, config, reason):
    with pytest.raises(rockgen.RockgenError, match=reason):
        rockgen.compile(problem(flags), arch=ARCH, perf_config=f"warpgroups=1,{config}")


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's ptxas")
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if not shape.problem.dynamic], ids=lambda s: s.name)
def test_ptxas_neither_spills_nor_serialises(shape, tmp_path):
    (tmp_path / "a.ptx").write_text(rockgen.compile(shape.problem, arch=ARCH).kernels[0].assembly)
    command = ["ptxas", "-v", "-arch", ARCH, "a.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == log.count("bytes spill stores") > 0
    assert "serialized" not in log
    assert "Performance Loss" not in log
