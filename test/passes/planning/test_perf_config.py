"""Reading -perf_config."""

import pytest

from rockgen.errors import Unsupported
from rockgen.passes.planning.tiling import PerfConfig, Tiling


@pytest.mark.parametrize(
    "text",
    [
        "attn:v1:64,32,128,16,32,32,4,1",
        "attn:v2:64,32,128,16,32,32,4,1,1,2,1",
        "attn:v3:64,32,128,8,32,32,16,4,1,1,2,0,1",
        "attn:v1:128,64,32,2,1,2,16,1,1,0,1",
        "attn:v2:128,64,32,2,1,2,16,1,1,0,1,-1,-1,-1,-1,-1,-1",
        "attn:v3:128,64,32,2,1,2,16,1,1,0,1,-1,-1,-1,-1,-1",
        "attn:v4:128,64,32,1,1,4,16,1,1,0,0,-1,-1,-1,-1,-1,-1",
        "attn:v5:128,64,32,1,1,4,16,1,1,0,0,-1,-1,-1,-1,-1,-1,-1",
        "attn:v6:128,64,0,16,1,1,4,0,1,1,0,0,-1,-1,-1,-1,-1,-1,-1",
        "attn:nPerBlockG0=64, mPerBlockG0=128,numWaves=4,useAsyncCopy=-1",
    ],
)
def test_rocmlir_strings_of_both_generators_give_rows_and_keys(text):
    assert PerfConfig.parse(text) == PerfConfig({"block_m": 128, "block_n": 64}, is_hint=True)


def test_a_tiling_reads_back():
    tiling = Tiling(96, 48, 80, 32, 2, 1, "16x16x16", 3, 4, splits=5, direct_to_lds=True)
    assert Tiling(**PerfConfig.parse(tiling.to_perf_config()).choices) == tiling


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("attn:v1:64,64", "three or more integers"),
        ("attn:mPerBlockG0=many", "a rocMLIR perf_config is"),
        ("blockM=64,blockM=64", "each choice once"),
        ("blockm=64", "did you mean blockM"),
        ("blockM=0", "must be a positive integer"),
        ("directToLds=2", "must be 0 or 1"),
    ],
)
def test_malformed_strings(text, reason):
    with pytest.raises(Unsupported, match=reason):
        PerfConfig.parse(text)
