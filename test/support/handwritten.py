"""Runs a few lines of AMDGPU assembly as a kernel."""

import struct

import numpy as np

from rockgen.emulator import Memory, decode

TEMPLATE = """\
	.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
{name}:
	s_load_{four} s[4:7], s[0:1], 0x0
	{wait}
	v_lshlrev_b32_e32 v1, 2, v0
{body}
	s_endpgm
.Lfunc_end0:
	.amdhsa_kernel {name}
		.amdhsa_group_segment_fixed_size {lds}
		.amdhsa_kernarg_size 32
		.amdhsa_user_sgpr_kernarg_segment_ptr 1
		.amdhsa_next_free_vgpr 64
		.amdhsa_accum_offset 48
	.end_amdhsa_kernel
	.amdgpu_metadata
amdhsa.kernels:
  - .args:
      - .offset: 0
        .size: 8
        .value_kind: global_buffer
      - .offset: 8
        .size: 8
        .value_kind: global_buffer
      - .offset: 16
        .size: 4
        .value_kind: hidden_block_count_x
      - .offset: 20
        .size: 2
        .value_kind: hidden_group_size_x
    .name: {name}
	.end_amdgpu_metadata
"""


def kernel_text(body, arch="gfx942", lds=4096, name="sample"):
    """On entry s[4:5] is the input, s[6:7] the output, v0 the thread, v1 four times that, and s2 the workgroup."""
    four = "dwordx4" if arch.startswith(("gfx9", "gfx10")) else "b128"
    wait = "s_wait_kmcnt 0x0" if arch.startswith("gfx12") else "s_waitcnt lgkmcnt(0)"
    return TEMPLATE.format(arch=arch, name=name, body=body.strip("\n"), four=four, wait=wait, lds=lds)


def run(body, arch="gfx942", *, data=None, waves=1, groups=1, lds=4096, **options):
    """Returns each thread's v2 at the end, and the counters. The input is 0, 1, 2... unless given."""
    threads = waves * (64 if arch.startswith("gfx9") else 32)
    store = f"\nglobal_store_{'dword' if arch.startswith(('gfx9', 'gfx10')) else 'b32'} v1, v2, s[6:7]"
    memory, out = Memory(), np.zeros(threads, np.uint32)
    source = memory.map("in", np.arange(1024, dtype=np.uint32) if data is None else data)
    arguments = struct.pack("<2Q", source, memory.map("out", out, writable=True))
    kernel = decode(kernel_text(body + store, arch, lds))
    return out, kernel.launch(memory, arguments, (groups, 1, 1), (threads, 1, 1), **options)
