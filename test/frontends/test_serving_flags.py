"""The serving flags: their errors and what they emit."""

import json
import re
import shlex
from pathlib import Path

import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.tools.rockgen_main import main
from support.processes import run_python

HEADS = "-num_heads_q 4 -num_heads_kv 2 -head_dim_qk 32 -head_dim_v 32"
SIZES = f"{HEADS} -g 2 -seq_len_q 2 -seq_len_k 96"


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda flags: (main(shlex.split(flags)), *capsys.readouterr())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dynamic --emit=tosa", "--emit=tosa needs a TOSA graph"),
        ("-linear --emit=tiles", "linear attention has no tiling"),
        ("-linear --emit-tuning-key", "linear attention has no tiling"),
        ("-sinks -dynamic=false", "-sinks needs a dynamic kernel"),
        ("-sinks model.mlir", "cannot go with the input file"),
        ("-page_size 0", "page_size must be from 1"),
        ("-pool_layout nhd", "-pool_layout requires -page_size"),
        ("-page_size 16 -cu_seqlens_k 0,5,9", "-page_size cannot be combined with -cu_seqlens_k"),
        ("-page_size 16 -last_valid_kv_index 96,0", "0 <= P < seq_len_k"),
        ("-latent_v -head_dim_v 64", "head_dim_v must not exceed head_dim_qk"),
        ("-latent_v -transK=false", "-latent_v cannot be combined with"),
        ("-kv_type e2m1", "-kv_type takes one of e4m3, e4m3fnuz, e5m2, i8"),
        ("-t e4m3 -dynamic=false", "-t e4m3 needs a dynamic kernel"),
        ("-kv_scale_group 16", "-kv_scale_group requires -kv_type"),
        ("-kv_type i8 -kv_scale_group 7", "kv_scale_group must divide both head dims"),
        ("-cu_seqlens_q 0,2", "expected 3, got 2"),
        ("-cu_seqlens_q 0,2,1", "cu_seqlens_q must rise from 0 to at most seq_len_q (2)"),
        ("-cu_seqlens_k 0,2,97", "cu_seqlens_k must rise from 0 to at most seq_len_k (96)"),
        ("-cu_seqlens 0,1,2 -cu_seqlens_q 0,1,2", "not both"),
        ("-first_valid_kv_index 1", "expected 2, got 1"),
        ("-bottom_right -prefix_offset 1,1", "-bottom_right cannot be combined with -prefix_offset"),
        ("-bias_broadcast heads", "some of batch,head,row,key"),
        ("-softcap 0", "softcap must be a positive"),
        ("-block_density 1.5", "block_density must be from 0 to 1"),
        ("-block_density 0.5 -block_size 24", "block_size must be a multiple of 16"),
        ("-block_density 0.5 -top_k 4", "-top_k cannot be combined with -block_density"),
        ("-block_lists", "-block_lists requires -block_density"),
        ("-dynamic -split_kv 5000", "split_kv must be from 1 to 4096"),
        ("-linear -causal", "needs seq_len_q equal to seq_len_k"),
        ("-linear -with-attn-bias", "-linear cannot be combined with -with-attn-bias"),
        ("-linear -sinks", "-linear cannot be combined with -sinks"),
        ("-dynamic -seq_len_k 1000000000 -pv", "too large to run"),
    ],
)
def test_errors_name_their_cause(command, flags, message):
    status, output, errors = command(f"{SIZES} {flags}")
    assert (status, output) == (1, "") and message in errors


def test_an_error_loads_neither_numpy_nor_mlir():
    code = f"""
        import sys
        from rockgen.tools.rockgen_main import main
        print(main("{SIZES} -page_size 16 -block_lists".split()), {{"numpy", "torch_mlir"}} & set(sys.modules))
    """
    assert run_python(code).endswith("1 set()")


def test_flags_that_are_off_leave_the_kernel_static():
    assert isinstance(parse_problem(f"{SIZES} -dynamic=false -sinks false"), rockgen.Problem)
    assert parse_problem(f"{SIZES} -block_density 0").block_density == 0


def test_the_report_has_the_features_of_a_cache_larger_than_memory(command):
    sizes = f"-arch gfx942 {HEADS} -g 4096 -seq_len_q 1 -seq_len_k 4800000 -split_kv 1"
    flags = f"{sizes} -page_size 48 -kv_type e4m3fnuz -kv_scale head -latent_v -alibi -softcap 9 -sinks -bottom_right"
    (attention,) = json.loads(command(f"{flags} --emit=report")[1])["attentions"]
    assert (attention["pageSize"], attention["typeK"], attention["batch"]) == (48, "f8E4M3FNUZ", None)
    assert all(attention[name] for name in ("latent", "keyScale", "alibi", "softcap", "sinks", "bottomRight"))
    assert command(f"{flags} -o call.mlir")[0] == 0
    assert "rock.gridwise_attention" in command("call.mlir -arch gfx942 --emit=gridwise")[1]


def test_the_manuals_example_passes(command):
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text().partition("### Serving flags")[2]
    flags, printed = re.search(r"\$ rockgen (.*?-pv)\n(.*?)```", manual, re.DOTALL).groups()
    assert command(flags.replace("\\\n", "") + " -kernel-repeats 2 -o decode.hsaco")[:2] == (0, printed)
    assert Path("decode.hsaco").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-backward -page_size 16", "an attention with -page_size has no backward pass"),
        ("-backward -t i8", "an attention with -t i8 has no backward pass"),
        ("-backward -kv_type e4m3", "an attention with -kv_type has no backward pass"),
        ("-backward -linear", "an attention with -linear has no backward pass"),
        ("-backward -head_dim_v 512", "head dims to 256"),
        ("-backward -split_kv 2", "for the forward pass alone"),
        ("-backward -gradients_of sinks", "-gradients_of sinks requires -sinks"),
        ("-backward -bias_type bool -gradients_of bias", "bool has no gradient"),
        ("-backward --emit=tiles", "only a forward pass is tuned or drawn"),
        ("-deterministic", "-deterministic requires -backward"),
        ("-dropout 1.5", "dropout must be from 0 to 1"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name(flags, message, capfd):
    assert main(f"-p {flags}".split()) == 1
    assert message in capfd.readouterr().err
