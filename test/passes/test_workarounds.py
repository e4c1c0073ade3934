"""What keeps AMD kernels clear of their chips' faults, and of what HIP may refuse to load."""

import re

import numpy as np
import pytest
from torch_mlir import ir

import rockgen
from rockgen.emulator import decode
from rockgen.frontends.flags import parse_problem
from rockgen.passes import codegen
from rockgen.passes.workarounds import (
    break_unreplayable_clauses,
    pad_coexecution,
    pad_shorter_paths,
    split_same_parity_pairs,
    wait_for_lds_at_barriers,
)
from support import handwritten

FLAGS = "-g 2 -seq_len_q 256 -seq_len_k 512 -head_dim_qk 64 -head_dim_v 64 -transK"
DECODE = "-seq_len_q 1 -seq_len_k 2048 -head_dim_qk 64 -head_dim_v 64 -transK -t bf16"
FLOATS = "\n".join(
    f"v_cvt_f32_u32 v{number}, v0\nv_add_f32 v{number}, {number}.25, v{number}" for number in range(2, 10)
)


@pytest.fixture(scope="module")
def assemble():
    broadcast_of_a_high_half("gfx942")  # LLVM registers its targets when it first compiles.
    return lambda text: codegen._assemble(text, '#rocdl.target<chip = "gfx1100">')


@pytest.mark.parametrize(
    ("pair", "is_split"),
    [
        ("v_dual_mul_f32 v2, v4, v6 :: v_dual_add_f32 v3, v6, v7", True),
        ("v_dual_mul_f32 v2, v4, v5 :: v_dual_sub_f32 v3, v5, v7", True),
        ("v_dual_mov_b32 v2, v3 :: v_dual_mov_b32 v3, v5", True),
        ("v_dual_mov_b32 v3, v4 :: v_dual_add_f32 v2, v6, v3", True),
        ("v_dual_fmac_f32 v2, v4, v5 :: v_dual_cndmask_b32 v3, v6, v8", True),
        ("v_dual_fmamk_f32 v2, v4, 0x40400000, v5 :: v_dual_mul_f32 v3, v5, v7", True),
        ("v_dual_fmaak_f32 v2, v4, v5, 0x40400000 :: v_dual_mul_f32 v3, 0x40400000, v7", True),
        ("v_dual_dot2acc_f32_f16 v2, v4, v5 :: v_dual_dot2acc_f32_bf16 v3, 0x3f803f80, v7", True),
        ("v_dual_mul_f32 v2, v4, v6 :: v_dual_add_f32 v3, v5, v7", False),
        ("v_dual_mov_b32 v2, v4 :: v_dual_add_f32 v3, 1.0, v6", False),
        ("v_dual_mov_b32 v2, s2 :: v_dual_mov_b32 v3, 4", False),
    ],
)
def test_a_split_pair_assembles_and_computes_the_same(assemble, pair, is_split):
    split = split_same_parity_pairs(f"\t{pair}")
    assert len(split.splitlines()) == 1 + is_split and ("v_dual" in split) != is_split
    assemble(split)
    for result in ("v2", "v3"):
        start, end = f"{FLOATS}\ns_mov_b32 vcc_lo, 0xf0f0\n", f"\nv_mov_b32 v2, {result}"
        before, _ = handwritten.run(start + pair + end, "gfx1100", sanitize=False)
        after, _ = handwritten.run(start + split + end, "gfx1100")
        np.testing.assert_array_equal(after, before)


def same_parity_pairs(assembly):
    pairs = [[half.split(", ")[1:] for half in line.split(" :: ")] for line in assembly.splitlines() if "::" in line]
    return [
        (x, y)
        for pair in pairs
        for x, y in zip(*pair, strict=False)
        if x[0] == y[0] == "v" and int(x[1:]) % 2 == int(y[1:]) % 2
    ]


@pytest.mark.parametrize(("arch", "has_some"), [("gfx1100", False), ("gfx1151", False), ("gfx1201", True)])
def test_only_gfx11_gives_up_pairs_of_one_parity(arch, has_some):
    assembly = rockgen.compile(parse_problem(DECODE), arch=arch).kernels[0].assembly
    assert " :: " in assembly and bool(same_parity_pairs(assembly)) == has_some


LOADS = "".join(f"global_load_dword v{20 + number}, v{10 + number}, s[4:5]\n" for number in range(8))


@pytest.mark.parametrize(
    ("body", "breaks"),
    [
        (LOADS + "global_load_dwordx2 v[8:9], v30, s[4:5]", 0),
        (LOADS + "global_load_dwordx2 v[10:11], v30, s[4:5]", 1),
        (LOADS + ".Lnext:\n; note\nbuffer_load_dword v10, v30, s[8:11], 0 offen", 1),
        (LOADS + "global_atomic_add v10, v30, v31, s[4:5] sc0", 1),
        (LOADS + "s_mov_b32 s8, 0\nglobal_load_dword v10, v30, s[4:5]", 0),
        (LOADS + "buffer_load_dword v10, s[8:11], 0 offen lds", 0),
        ("global_load_dword v2, v2, s[4:5]", 0),
        ("global_load_dword v2, v2, s[4:5]\n" + LOADS, 1),
        ("s_load_dword s8, s[4:5], 0\ns_load_dwordx2 s[4:5], s[0:1], 0", 1),
    ],
)
def test_a_clause_ends_before_it_overwrites_an_address(body, breaks):
    text = handwritten.kernel_text(body)
    mended = break_unreplayable_clauses(text)
    assert mended.count("s_nop 0") == breaks and mended.replace("\ts_nop 0\n", "") == text
    assert bool(decode(text).hazards) == bool(breaks) and not decode(mended).hazards


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_long_clauses_of_a_kernel_can_be_replayed(arch):
    flags = "-g 5 -num_heads_q 16 -num_heads_kv 2 -seq_len_q 32 -seq_len_k 273 -head_dim_qk 96 -head_dim_v 96 -transV"
    flags += " -last_valid_kv_index 141,81,136,9,257 -sliding_window_look_back 1 -causal -causal_look_back 32"
    config = "matrix=16x16x16,directToLds=0,blockDv=16,packedHeads=8,splits=40,blockD=32,blockN=48"
    kernel = rockgen.compile(parse_problem(flags), arch=arch, perf_config=config).kernels[0]
    assert decode(kernel.assembly, kernel.name).hazards == []


@pytest.mark.parametrize(
    ("first", "second", "skipped", "is_padded"),
    [
        ("v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], 0", "v_mov_b32 v2, v9", 6, True),
        ("v_mfma_f32_32x32x8_f16 v[8:23], v[4:5], v[6:7], 0", "v_mov_b32 v2, v9", 10, True),
        ("v_readfirstlane_b32 s9, v0", "buffer_load_dword v2, v1, s[12:15], s9 offen", 4, True),
        ("v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], 0", "v_mov_b32 v2, v12", 6, False),
        (*["v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], v[8:11]"] * 2, 6, False),
    ],
)
def test_the_shorter_of_two_paths_gets_its_wait_states(first, second, skipped, is_padded):
    """Enough lies between the two only where the branch is not taken."""
    filler = "v_mov_b32 v3, 0\n" * skipped
    text = handwritten.kernel_text(f"{first}\ns_cbranch_scc0 .LBB0_1\n{filler}.LBB0_1:\n{second}")
    mended = pad_shorter_paths(text)
    assert (mended != text) == is_padded and re.sub(r"\ts_nop \d\n", "", mended) == text
    assert bool(decode(text).hazards) == is_padded and not decode(mended).hazards


@pytest.mark.parametrize(
    ("barrier", "wait", "added"),
    [
        ("s_barrier", "s_waitcnt vmcnt(0) lgkmcnt(1)", "s_waitcnt lgkmcnt(0)"),
        ("s_barrier", "s_waitcnt vmcnt(2) lgkmcnt(0)", None),
        ("s_barrier_signal -1", "s_wait_loadcnt_dscnt 0x1", "s_wait_dscnt 0x0"),
        ("s_barrier_signal -1", "s_wait_loadcnt_dscnt 0x100", None),
    ],
)
def test_a_barrier_at_the_head_of_a_loop_waits_for_the_write_at_its_end(barrier, wait, added):
    text = f".LBB0_1:\n\t{barrier}\n\tds_write_b32 v0, v1\n\t{wait}\n\ts_cbranch_scc0 .LBB0_1\n\ts_endpgm"
    assert wait_for_lds_at_barriers(text) == (text.replace(barrier, f"{added}\n\t{barrier}") if added else text)


def far_jump(label, arch="gfx942", number=0):
    """What LLVM writes for a branch of over 128 KiB."""
    here = f".Lpost_getpc{number}"
    if arch == "gfx1250":
        return f"s_get_pc_i64 s[8:9]\n{here}:\ns_add_nc_u64 s[8:9], s[8:9], {label}-{here}\ns_set_pc_i64 s[8:9]"
    sums = f"s_add_u32 s8, s8, ({label}-{here})&4294967295\ns_addc_u32 s9, s9, ({label}-{here})>>32"
    return f"s_getpc_b64 s[8:9]\n{here}:\n{sums}\ns_setpc_b64 s[8:9]"


@pytest.mark.parametrize(
    "jump", [far_jump(".Lhead"), far_jump(".Lhead", "gfx1250"), "s_add_pc_i64 .Lhead-.Lpost_addpc0\n.Lpost_addpc0:"]
)
def test_a_write_is_followed_over_a_far_jump_and_not_past_it(jump):
    text = f".Lhead:\n\ts_barrier\n\tds_write_b32 v0, v1\n{jump}\n.Lother:\n\ts_barrier\n\ts_endpgm"
    assert wait_for_lds_at_barriers(text) == text.replace("s_barrier", "s_waitcnt lgkmcnt(0)\n\ts_barrier", 1)


def test_a_product_is_waited_for_over_a_far_jump():
    paths = f"s_cbranch_scc0 .Lslow\n{far_jump('.Luse')}\n.Lslow:\ns_nop 7\n{far_jump('.Luse', number=1)}"
    product = "v_mfma_f32_32x32x8_f16 v[8:23], v[4:5], v[6:7], 0"
    text = handwritten.kernel_text(f"{product}\n{paths}\n.Luse:\nv_mov_b32 v2, v9")
    assert decode(text).hazards and not decode(pad_shorter_paths(text)).hazards


def test_a_wmma_has_ended_after_a_far_jump():
    product = "v_wmma_f32_16x16x32_f16 v[8:15], v[16:23], v[24:31], v[8:15]"
    text = handwritten.kernel_text(
        f"{product}\n{far_jump('.Luse', 'gfx1250')}\n.Luse:\nv_mov_b32_e32 v16, 0", "gfx1250"
    )
    assert decode(text).hazards and not decode(pad_coexecution(text)).hazards


def exchange_in_a_loop(arch):
    """Each turn begins with a barrier and a read, and ends with the write that another wave reads next."""
    text = f"""gpu.module @kernels [#rocdl.target<O = 3, chip = "{arch}">] {{
      llvm.func @turns(%lds: !llvm.ptr<3>, %turns: i32) attributes {{gpu.kernel, rocdl.kernel}} {{
        %one = llvm.mlir.constant(1 : i32) : i32
        %thread = rocdl.workitem.id.x : i32
        %own = llvm.getelementptr %lds[%thread] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i32
        llvm.br ^head(%turns : i32)
      ^head(%left: i32):
        llvm.fence syncscope("workgroup") release
        rocdl.s.barrier
        llvm.fence syncscope("workgroup") acquire
        %other = llvm.getelementptr %own[%left] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i32
        %word = llvm.load %other : !llvm.ptr<3> -> i32
        llvm.store %word, %own : i32, !llvm.ptr<3>
        %next = llvm.ashr %left, %one : i32
        %more = llvm.icmp "sgt" %next, %one : i32
        llvm.cond_br %more, ^head(%next : i32), ^end
      ^end:
        llvm.return
      }}
    }}"""
    with ir.Context():
        return codegen.generate(ir.Module.parse(text))[0].assembly


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "gfx1250"])
def test_a_compiled_loop_waits_for_its_write_before_its_barrier(arch):
    head = exchange_in_a_loop(arch).partition(".LBB0_1:")[2].partition("s_barrier")[0]
    assert re.search(r"lgkmcnt\(0\)|dscnt 0x0", head)


def test_a_branch_that_is_jumped_over_is_no_wait_state():
    product = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], v[8:11]\ns_nop 4"
    branches = "s_cbranch_scc0 .LBB0_1\ns_branch .LBB0_2\n.LBB0_1:\nv_mov_b32 v3, v8\n.LBB0_2:"
    text = handwritten.kernel_text(f"{product}\n{branches}")
    assert decode(text).hazards and not decode(pad_shorter_paths(text)).hazards


def test_a_kernel_whose_last_tile_may_be_skipped_waits_for_its_product():
    flags = "-g 2 -num_heads_q 4 -num_heads_kv 2 -seq_len_q 5 -seq_len_k 96 -head_dim_qk 16 -head_dim_v 64 -transK"
    config = "blockM=96,blockN=64,blockDv=16,keyWaves=2,packedHeads=2"
    kernel = rockgen.compile(parse_problem(f"{flags} -with-attn-bias"), arch="gfx90a", perf_config=config).kernels[0]
    assert decode(kernel.assembly, kernel.name).hazards == []


def broadcast_of_a_high_half(arch):
    pair = "vector<2xf32>"
    text = f"""gpu.module @kernels [#rocdl.target<O = 3, chip = "{arch}">] {{
      llvm.func @sum(%a: !llvm.ptr<1>) attributes {{gpu.kernel, rocdl.kernel}} {{
        %thread = rocdl.workitem.id.x : i32
        %at = llvm.getelementptr %a[%thread] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, {pair}
        %x = llvm.load volatile %at : !llvm.ptr<1> -> {pair}
        %y = llvm.load volatile %at : !llvm.ptr<1> -> {pair}
        %z = llvm.load volatile %at : !llvm.ptr<1> -> {pair}
        %high = llvm.shufflevector %y, %y [1, 1] : {pair}
        %sum = llvm.intr.fma(%x, %high, %z) : ({pair}, {pair}, {pair}) -> {pair}
        llvm.store %sum, %at : {pair}, !llvm.ptr<1>
        llvm.return
      }}
    }}"""
    with ir.Context():
        return codegen.generate(ir.Module.parse(text))[0].assembly


def test_gfx950_unpacks_a_multiply_add_that_it_would_get_wrong():
    assert re.search(r"v_pk_fma_f32 .* op_sel:\[0,1,0\]", broadcast_of_a_high_half("gfx942"))
    unpacked = broadcast_of_a_high_half("gfx950")
    assert "v_pk_" not in unpacked and len(re.findall(r"v_fmac?_f32", unpacked)) == 2


def test_gfx950_keeps_packed_arithmetic_where_it_sums_in_f32():
    program = rockgen.compile(parse_problem(f"{FLAGS} -return_lse"), arch="gfx950", perf_config="pingPong=0")
    assert "v_pk_add_f32" in program.kernels[0].assembly


@pytest.mark.parametrize(
    ("arch", "flags", "perf_config"),
    [("gfx950", FLAGS, "blockM=256,waves=8"), ("gfx950", FLAGS, "blockM=32,waves=1"), ("gfx1100", DECODE, None)],
)
def test_kernels_take_no_hidden_arguments_and_are_of_version_5(arch, flags, perf_config):
    for kernel in rockgen.compile(parse_problem(flags), arch=arch, perf_config=perf_config).kernels:
        assert (" offen lds" in kernel.assembly) == (arch == "gfx950")
        assert not re.search(r"hidden_|_(queue_ptr|dispatch_ptr) 1", kernel.assembly)
        assert kernel.binary[7:9] == bytes([64, 3])  # ELFOSABI_AMDGPU_HSA, ELFABIVERSION_AMDGPU_HSA_V5


@pytest.mark.parametrize(("result", "is_padded"), [("v3", True), ("v5", False)])
def test_a_pair_waits_before_it_overwrites_a_transcendentals_source(result, is_padded):
    body = f"v_exp_f32_e32 v2, v3\ns_nop 0\nv_dual_mov_b32 v4, v6 :: v_dual_mov_b32 {result}, v7"
    text = handwritten.kernel_text(body, "gfx1250")
    assert bool(decode(text).hazards) == (pad_coexecution(text) != text) == is_padded
    assert decode(pad_coexecution(text)).hazards == []


@pytest.mark.parametrize(
    ("second", "nops"),
    [
        ("v_mov_b32_e32 v16, 0", 3),
        ("v_add_f32_e32 v40, v8, v40", 3),
        ("v_wmma_f32_16x16x32_f16 v[40:47], v[8:15], v[24:31], v[40:47]", 4),
        ("v_wmma_f32_16x16x32_f16 v[8:15], v[16:23], v[24:31], v[8:15]", 0),
        ("v_add_f32_e32 v40, v16, v40", 0),
    ],
)
def test_a_wmma_has_ended_by_the_shorter_path_too(second, nops):
    first = "v_wmma_f32_16x16x32_f16 v[8:15], v[16:23], v[24:31], v[8:15]\nv_mov_b32_e32 v50, 0\n"
    text = handwritten.kernel_text(
        first + "s_cbranch_scc1 on\n" + "v_mov_b32_e32 v51, 0\n" * 4 + f"on:\n{second}", "gfx1250"
    )
    padded = pad_coexecution(text)
    assert (bool(decode(text).hazards), padded.count("v_nop"), decode(padded).hazards) == (nops > 0, nops, [])
