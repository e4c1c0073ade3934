"""Dropout, as a factor of the weights. Its generator is a hash of the seed and a score's indices.

So any tiling, any target and the backward pass all drop the same weights. A row and a key are each hashed to an odd
word, and a score takes their product: one multiplication, whichever way a tile lies in the registers.
"""

from __future__ import annotations

from typing import Any

from rockgen.core.dtypes import F32, I32, I64, DType
from rockgen.core.expr import BATCH_INDEX, HEAD_INDEX, KEY_INDEX, ROW_INDEX, Expr, constant, load
from rockgen.core.spec import Score
from rockgen.errors import RockgenError, require
from rockgen.frontends.call import Call
from rockgen.frontends.keyword_values import Keywords, checked_number, is_integer

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def dropout_factor(rate: float, seed: Any) -> Score:
    """0 for a dropped weight, and 1 / (1 - rate) for any other. `seed` is one i64, which broadcasts to the scores."""
    start = _split_mix(load(0, I64)) + BATCH_INDEX.to(I64).apply("arith.shli", 32) * _signed(_GOLDEN_RATIO, I64)
    rows = _split_mix(start + (HEAD_INDEX.to(I64) + 1) * _signed(_GOLDEN_RATIO, I64))
    word = _odd_hash(ROW_INDEX, rows) * _odd_hash(KEY_INDEX, _split_mix(start))
    is_kept = word.compare("sge", min(round(rate * 2**32), 2**32 - 1) - 2**31)
    return Score(constant(1, F32).where(is_kept, 0) * (1 / (1 - rate) if rate < 1 else 0), (seed,))


def checked_dropout(given: Keywords, call: Call) -> Score | None:
    """What the keywords `dropout_p` and `dropout_seed` ask for."""
    rate = 0.0 if given.get("dropout_p") is None else checked_number("dropout_p", given.get("dropout_p"))
    require(0 <= rate <= 1, f"dropout_p must be from 0 to 1, got {rate}")
    if rate == 0:
        return None
    seed: Any = given.get("dropout_seed")
    require(seed is not None, "dropout_p needs dropout_seed, which chooses the weights")
    require(given.get("key_indices") is None, "key_indices cannot be combined with dropout_p")
    if is_integer(seed):
        import numpy as np  # A command checks its flags without it.

        require(-(2**63) <= seed < 2**64, f"dropout_seed must fit in 64 bits, got {seed}")
        array = given.read("dropout_seed", np.int64(_signed(int(seed), I64)), (I64,), False)._replace(device=None)
    else:
        if not hasattr(seed, "shape"):  # Printing a tensor would wait for the GPU, which no captured graph may do.
            raise RockgenError(f"dropout_seed must be an integer or an int64 array, got {seed!r}")
        array = given.read("dropout_seed", seed, (I64,), False)
    require(array.shape in ((), (1,)), f"dropout_seed must be one integer, got the shape {list(array.shape)}")
    return dropout_factor(rate, call.view(array.broadcast((1,) * 4, "[1]"), (1,) * 4))


def _signed(bits: int, dtype: DType) -> int:
    half = 1 << dtype.bits - 1
    return (bits + half) % (2 * half) - half


def _folded(word: Expr, shift: int) -> Expr:
    return word.apply("arith.xori", word.apply("arith.shrui", shift))


def _split_mix(word: Expr) -> Expr:
    """The output function of SplitMix64."""
    word = _folded(word, 30) * _signed(0xBF58476D1CE4E5B9, I64)
    return _folded(_folded(word, 27) * _signed(0x94D049BB133111EB, I64), 31)


def _odd_hash(index: Expr, key: Expr) -> Expr:
    """Of an i32, under a key of 64 bits."""
    word = _folded(index * _signed(_GOLDEN_RATIO >> 32, I32) + key.to(I32), 16)
    word = word.apply("arith.xori", key.apply("arith.shrui", 32).to(I32)) * 0x7FEB352D
    return _folded(word, 15).apply("arith.ori", 1)
