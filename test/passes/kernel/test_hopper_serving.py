"""rockgen.attention's features in the wgmma pipeline."""

import numpy as np
import pytest

import rockgen
from support.gpu import ARCH
from support.serving import check, ints, paged, qkv, random

pytestmark = pytest.mark.gpu


def check_on_warpgroups(q, k, v, **options):
    check(q, k, v, ARCH, **options)
    program = rockgen.compile_attention(q, k, v, arch=ARCH, return_lse=True, **options)
    assert program.report["attentions"][0]["tiling"]["warpgroups"]


@pytest.mark.parametrize(("page", "depth"), [(8, 128), (16, 128), (48, 64), (96, 80)])
def test_pages(page, depth):
    q, k, v = qkv(3, 4, 2, 150, 576, depth)
    last, look_back = ints(575, 160, 301), 270
    for array in (k, v):
        for sequence, end in enumerate(last):
            array[sequence, :, end + 1 :] = array[sequence, :, : max(end - look_back, 0)] = np.nan
    k, v, table = paged((k, v), page)
    table[1, 160 // page + 1 :] = table[0, : (575 - look_back) // page] = -1
    masks = {"last_valid_kv_index": last, "sliding_window_look_back": look_back, "causal": "bottom_right"}
    check_on_warpgroups(q, k, v, block_table=table, **masks)


def test_packed_rows_on_pages_with_sinks():
    _, k, v = qkv(3, 4, 2, 1, 512, 128)
    q, sinks = random(0, (700, 4, 128), (4,))
    k, v, table = paged((k, v), 16)
    lengths = {"cu_seqlens_q": ints(0, 400, 401, 700), "last_valid_kv_index": ints(511, 77, 298)}
    check_on_warpgroups(q, k, v, block_table=table, causal="bottom_right", sinks=sinks, softcap=30.0, **lengths)
