"""A decode on Hopper tells L2 to drop its keys first."""

import re
import subprocess

import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.program.resources import find_ptxas
from support.gpu import ARCH

LLAMA = "-t bf16 -transK -g 4 -num_heads_q 32 -num_heads_kv 8 -head_dim_qk 128 -head_dim_v 128 -seq_len_k 4096"


def assembly(flags, arch=ARCH):
    return rockgen.compile(parse_problem(f"{LLAMA} {flags}"), arch=arch).kernels[0].assembly


@pytest.mark.parametrize(("arch", "rows"), [(ARCH, 512), ("sm_80", 1)])
def test_a_prefill_and_other_chips_give_no_hint(arch, rows):
    assert "cache_hint" not in assembly(f"-seq_len_q {rows}", arch)


@pytest.mark.parametrize("flags", ["-seq_len_q 1", "-seq_len_q 16 -page_size 1"])
def test_no_copy_has_both_a_policy_and_a_uniform_register_in_its_address(flags, tmp_path):
    """ptxas would give it UR0 and UR1, which hold neither, and the GPU would stop at an illegal instruction."""
    ptx = assembly(flags)
    assert re.search(r"cp\.async\.cg\S*L2::cache_hint", ptx)
    triton = pytest.importorskip("triton")
    (tmp_path / "a.ptx").write_text(ptx)
    subprocess.run([find_ptxas(), "-arch", ARCH, "a.ptx", "-o", "a.cubin"], cwd=tmp_path, check=True)
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "a.cubin"]
    sass = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    descriptors = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", sass)
    assert descriptors and all(int(register) % 2 == 0 for register in descriptors)
