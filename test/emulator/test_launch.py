"""Memory, counters, and the errors for bad assembly and bad launches."""

import contextlib
import mmap
import random
import re
import struct

import numpy as np
import pytest

from rockgen.emulator import EmulatorError, Memory, decode
from support.handwritten import kernel_text, run
from support.triton_runs import flash_attention, run_attention

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
COPY = "global_load_dword v2, v1, s[4:5]\ns_waitcnt vmcnt(0)\nglobal_store_dword v1, v2, s[6:7]"


def copy(memory, source, destination, threads=64, **options):
    launch = {"grid": (1, 1, 1), "block": (threads, 1, 1), "arguments": struct.pack("<2Q", source, destination)}
    return decode(kernel_text(COPY)).launch(memory, **launch | options)


def test_counters_of_an_attention():
    _, _, counters = run_attention("gfx942", "f16", warps=2, stages=2)
    row, query_tiles, key_tiles = 64 * 2, 4 * 2, 5
    keys = query_tiles * 150 * row
    assert counters.bytes_read_by_argument == {"q": 4 * 100 * row, "k": keys, "v": keys}
    assert counters.bytes_written_by_argument == {"o": 4 * 100 * row}
    assert counters.load_widths["k"] == {16: keys}
    assert counters.matrix_flops == query_tiles * key_tiles * 2 * (2 * 64 * 32 * 64)
    assert counters.instructions["matrix"] == counters.matrix_flops // (2 * 32 * 32 * 8)
    assert counters.instructions.total() == counters.executions_by_line.total()
    twice = sum([counters, counters])
    assert (twice.bytes_read, twice.busy_workgroups) == (2 * counters.bytes_read, 2 * query_tiles)
    assert twice.load_widths["k"] == {16: 2 * keys}


@pytest.mark.parametrize("work", ["v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0", "v_fmac_f32 v4, v0, v0"])
def test_busy_workgroups_are_those_that_multiply_in_the_loop(work):
    loop = f".Lloop:\ns_cmp_lt_i32 s2, 3\ns_cbranch_scc1 .Ldone\n{work}\ns_sub_i32 s2, s2, 1\ns_branch .Lloop\n.Ldone:"
    _, counters = run(f"v_fma_f32 v2, v0, v0, v0\n{loop}", groups=10)
    assert (counters.workgroups, counters.busy_workgroups, counters.executions_by_line[10]) == (10, 7, 28)


def test_a_partial_wave_leaves_its_other_lanes_idle():
    memory, source, out = Memory(), np.arange(70, dtype=np.uint32), np.zeros(70, np.uint32)
    assert copy(memory, memory.map("in", source), memory.map("out", out, True), 70).bytes_read == 280
    np.testing.assert_array_equal(out, source)


def test_offsets_past_4_gb_touch_only_their_pages():
    pages = mmap.mmap(-1, 2**32 + 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    rows = np.ndarray((2, 64), np.uint32, pages, strides=(2**32, 4))
    rows[1] = np.arange(64)
    memory = Memory()
    address = memory.map("rows", rows, writable=True)
    copy(memory, address + 2**32, address)
    np.testing.assert_array_equal(rows[0], np.arange(64))


def test_interleaved_views_are_counted_apart():
    fused, memory = np.zeros((3, 2, 64), np.uint32), Memory()
    k = memory.map("k", fused[:, 0])
    memory.map("v", fused[:, 1])
    out = memory.map_range("out", fused[2].ctypes.data, 256, writable=True)
    assert copy(memory, k + 512, out).bytes_read_by_argument == {"k": 256}
    assert copy(memory, k + 256, out).bytes_read_by_argument == {"v": 256}


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros(4)[::-1], "negative stride"), (np.broadcast_to(np.zeros(1), 4), "read-only"), ([1], "NumPy array")],
)
def test_arrays_that_cannot_be_mapped(array, message):
    with pytest.raises(EmulatorError, match=message):
        Memory().map("x", array, writable=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": (1, 1)}, "three integers"),
        ({"block": (0, 1, 1)}, "from 1"),
        ({"block": (64, 32, 1)}, "2048 threads"),
        ({"dynamic_lds": 65536}, "bytes of LDS"),
        ({"arguments": bytes(8)}, "takes 16 bytes of arguments"),
    ],
)
def test_bad_launches(options, message):
    with pytest.raises(EmulatorError, match=message):
        copy(Memory(), 0, 0, **options)


def test_an_empty_grid_does_nothing():
    assert copy(Memory(), 0, 0, grid=(0, 1, 1)).instructions.total() == 0


def test_kernels_are_chosen_by_name():
    text = kernel_text("s_nop 0", name="first") + kernel_text("s_nop 0", name="second")
    assert decode(text, "first").name == "first"
    for name in (None, "third"):
        with pytest.raises(EmulatorError, match="first, second"):
            decode(text, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no .amdgcn_target"),
        (kernel_text("s_nop 0", "gfx803"), "does not know gfx803; it knows gfx908"),
        (kernel_text("v_frobnicate_b32 v2, v0"), r"`v_frobnicate_b32 v2, v0` \(line 6\): unknown instruction"),
        (kernel_text("v_wmma_f32_16x16x16_f16 v[0:7], v[0:7], v[0:7], 0"), "unknown instruction for gfx942"),
        (kernel_text("v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0 blgp:1"), "unknown modifier 'blgp'"),
        (kernel_text("v_add_f32 v2, v0"), "expected 3 operands"),
        (kernel_text("v_mov_b32 v64, v0"), "past .amdhsa_next_free_vgpr"),
        (kernel_text("s_wait_loadcnt 0x0"), "no such wait"),
        (kernel_text("s_branch .Lnowhere"), "no instruction has this label"),
        (kernel_text(".long 0xbf800000"), "unknown instruction"),
        (kernel_text("s_nop 0").replace("s_endpgm", ""), "runs past its last instruction"),
        (kernel_text("s_nop 0").replace("s_endpgm", "s_barrier"), "runs past its last instruction"),
    ],
)
def test_bad_assembly(text, message):
    with pytest.raises(EmulatorError, match=message):
        decode(text)


def damaged_lines(arch, count):
    """Triton's instructions, each with one word dropped, doubled or taken from another."""
    text = flash_attention(arch, "bf16", batch=1, heads_q=2, heads_kv=1, seq_q=70, seq_k=70, head_dim=32).assembly
    lines = {line.split()[0]: line.split(";")[0] for line in text.split("\n") if re.match(r"\t[a-z]", line)}
    lines = [re.sub(r"\bv(\d+)", lambda m: f"v{int(m[1]) % 48}", line).split() for line in lines.values()]
    words = [word for line in lines for word in line] + ["-1,", "null,", "1.0,", "a0,", "exec,", "-v1,", "clamp"]
    choose = random.Random(count)
    for _ in range(count):
        line = list(choose.choice(lines))
        place = choose.randrange(len(line))
        line[place : place + 1] = choose.choice([[], [line[place]] * 2, *[[choose.choice(words)]] * 4])
        yield " ".join(line)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_damaged_instructions_run_or_give_an_emulator_error(arch):
    refused = 0
    for line in damaged_lines(arch, 1500):
        try:
            run(line, arch, waves=2, max_instructions=100)
        except EmulatorError:
            refused += 1
    assert 500 < refused < 1500


def test_damaged_directives_run_or_give_an_emulator_error():
    text, out = kernel_text(COPY), np.zeros(64, np.uint32)
    for word in re.finditer(r"[\w.]+", text):
        for other in ("", "0", "-1", "4000000000", "x" * 5000):
            memory = Memory()
            arguments = struct.pack("<2Q", *[memory.map("out", out, True)] * 2)
            with contextlib.suppress(EmulatorError):
                kernel = decode(text[: word.start()] + other + text[word.end() :])
                assert kernel.launch(memory, arguments, (1, 1, 1), (64, 1, 1)).workgroups == 1
