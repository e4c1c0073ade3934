"""Partial results of -split_kv: what each must satisfy, and their merge."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rockgen.verify.compare import Verdict
from rockgen.verify.floats import half_ulp
from rockgen.verify.reference import Reference


@dataclass(frozen=True)
class Merged:
    """O and LSE over all keys, each with the error that the rounding of the partial results can have added."""

    output: np.ndarray
    lse: np.ndarray
    output_error: np.ndarray | float = 0.0
    lse_error: np.ndarray | float = 0.0


def merge(outputs: np.ndarray, lses: np.ndarray, dtype: str) -> Merged:
    """Takes float64 arrays of shape [B,Hq,S,Sq,Dv] and [B,Hq,S,Sq], whose values were stored in `dtype`."""
    with np.errstate(all="ignore"):
        largest = lses.max(axis=2, keepdims=True)
        largest[largest == -np.inf] = 0
        weights = np.exp(lses - largest)
        total = weights.sum(axis=2, keepdims=True)
        shares = (weights / np.where(total == 0, 1, total))[..., None]
        output = (shares * outputs).sum(axis=2, keepdims=True)
        lse_error = 2 * half_ulp(lses, dtype).max(axis=2)
        share_error = np.expm1(lse_error)[:, :, None, :, None]
        output_error = shares * (share_error * np.abs(outputs - output) + 2 * half_ulp(outputs, dtype))
        return Merged(output[:, :, 0], (np.log(total) + largest)[:, :, 0], output_error.sum(axis=2), lse_error)


def check_partials(outputs: np.ndarray, lses: np.ndarray, reference: Reference) -> Verdict:
    """What the merge would hide: an idle split must hold O = 0 and LSE = -inf, and nothing merely close to that."""
    idle = lses == -np.inf
    lowest = -(1.1 * reference.score_bound[:, :, None] + 1)
    rules = (
        (np.isnan(lses) | np.isnan(outputs).any(axis=4), "is NaN or was never written"),
        (idle & (outputs != 0).any(axis=4), "has LSE = -inf but O is not 0"),
        (~idle & (lses < lowest), "has a finite LSE below every score"),
        (~idle & (np.cumsum(~idle, axis=2) > reference.kept_keys[:, :, None]), "has no key left, but a finite LSE"),
    )
    for broken, fault in rules:
        if broken.any():
            batch, head, split, row = np.argwhere(broken)[0]
            return Verdict.failure(f"split {split} of batch entry {batch}, head {head}, row {row} {fault}")
    return Verdict()
