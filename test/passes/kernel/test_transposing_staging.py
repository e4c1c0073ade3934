"""The transposition of an fp8 V tile, run on a model of ldmatrix, prmt and stmatrix as the PTX manual defines them."""

import numpy as np
import pytest

from rockgen.passes.kernel.ir.values import constant
from rockgen.passes.kernel.schedules import transposing_staging
from rockgen.passes.kernel.schedules.prepared_cache import OUTPUT_ORDER

SOURCE, DESTINATION = 1024, 65536


def swizzled(line, byte):
    return line * 128 + (byte ^ line % 8 * 16)


def slab_bytes(columns):
    return (columns + 8) * 16


def trace(monkeypatch, first_key, lane, columns):
    """One lane's accesses. A loaded word is (access, register), and a stored one (low word, high word, picks)."""
    accesses = []

    def ptx(template, address, *words, results=()):
        accesses.append((address.known, words))
        return [(len(accesses) - 1, register) for register in range(len(results))]

    monkeypatch.setattr(transposing_staging, "ptx", ptx)
    monkeypatch.setattr(transposing_staging, "call", lambda name, dtype, low, high, picks: (low, high, picks.known))
    transposing_staging._transpose(
        *map(constant, (SOURCE, DESTINATION, first_key, lane)), (128, columns), slab_bytes(columns)
    )
    return accesses


def run_warp(memory, lanes):
    loaded = {}
    for number, accesses in enumerate(zip(*lanes, strict=True)):
        lines = np.array([address for address, _ in accesses]).reshape(4, 8, 1) + np.arange(16)
        assert all(len(set(matrix[:, 0] % 128)) == 8 for matrix in lines), "a bank conflict"
        if not accesses[0][1]:
            loaded[number] = memory[lines].reshape(4, 8, 8, 2).swapaxes(1, 2).reshape(4, 32, 4)
        for lane, (_, words) in enumerate(accesses):
            for matrix, (*sources, picks) in enumerate(words):
                both = np.concatenate([loaded[access][register, lane] for access, register in sources])
                memory[lines[matrix].reshape(32, 4)[lane]] = both[[picks >> 4 * at & 7 for at in range(4)]]


@pytest.mark.parametrize("columns", [32, 160])
def test_each_lane_meets_the_keys_whose_scores_it_holds(monkeypatch, columns):
    memory, (key, column) = np.full(2 * DESTINATION, -1), np.indices((128, columns))
    memory[SOURCE + column // 128 * 128**2 + swizzled(key, column % 128)] = key * 1000 + column
    for first_key in range(0, 128, 32):
        run_warp(memory, [trace(monkeypatch, first_key, lane, columns) for lane in range(32)])
    # Lane t of a quad has the scores of keys 2t and 2t + 1 of every 8, and supplies bytes 4t to 4t + 3 of every 16.
    byte = key // 16 * 16 + key % 8 // 2 * 4 + key % 16 // 8 * 2 + key % 2
    line = np.vectorize(OUTPUT_ORDER.position)(column)
    np.testing.assert_array_equal(
        memory[DESTINATION + byte // 16 * slab_bytes(columns) + line * 16 + byte % 16], key * 1000 + column
    )
    assert np.count_nonzero(memory[DESTINATION:] >= 0) == key.size
