"""Compares one result with its reference, in rocmlir-gen's three ways."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rockgen.verify.floats import half_ulp


@dataclass(frozen=True)
class Thresholds:
    """Each that is given replaces the default rule of its own check. `atol` and `rtol` replace that rule for all."""

    rms: float | None = None
    absolute: float | None = None
    relative: float | None = None
    atol: float | None = None
    rtol: float | None = None


@dataclass(frozen=True)
class Expected:
    """A reference in float64. `magnitude` divides the relative error. `allowance` is what rounding can explain."""

    values: np.ndarray
    dtype: Any
    magnitude: np.ndarray | float
    allowance: np.ndarray | float
    must_be_nan: np.ndarray | bool = False


@dataclass(frozen=True)
class Verdict:
    rms: bool = True
    absolute: bool = True
    relative: bool = True
    reasons: tuple[str, ...] = ()

    @classmethod
    def failure(cls, reason: str) -> Verdict:
        return cls(False, False, False, (reason,))

    @property
    def passed(self) -> bool:
        return self.rms and self.absolute and self.relative

    def __and__(self, other: Verdict) -> Verdict:
        checks = self.rms and other.rms, self.absolute and other.absolute, self.relative and other.relative
        return Verdict(*checks, self.reasons + other.reasons)

    def __str__(self) -> str:
        return f"[{self.rms:d} {self.absolute:d} {self.relative:d}]"


@dataclass(frozen=True)
class Outcome:
    """A checked run. Results and references are by name, in the order in which they are printed."""

    inputs: Sequence[np.ndarray]
    results: dict[str, np.ndarray]
    references: dict[str, np.ndarray] = field(default_factory=dict)
    verdicts: Sequence[Verdict] = ()

    @property
    def passed(self) -> bool:
        return bool(self.verdicts) and all(verdict.passed for verdict in self.verdicts)

    @property
    def reasons(self) -> list[str]:
        return [reason for verdict in self.verdicts for reason in verdict.reasons]


def compare(name: str, result: np.ndarray, expected: Expected, thresholds: Thresholds | None = None) -> Verdict:
    """Only a required NaN passes, an infinity must match exactly, and the stored value's rounding is no error."""
    thresholds = thresholds or Thresholds()
    wanted = expected.values
    found = np.asarray(result).astype(np.float64).reshape(wanted.shape)
    numbers = ~np.broadcast_to(expected.must_be_nan, wanted.shape)
    if (hidden := ~numbers & ~np.isnan(found)).any():
        return Verdict.failure(f"{name}: no NaN in {_count(hidden)}; {_at(hidden, found, wanted)}")
    if (undefined := numbers & np.isnan(wanted)).any():
        return Verdict.failure(f"{name}: the reference is NaN in {_count(undefined)}; try other input data")
    if (missing := numbers & np.isnan(found)).any():
        return Verdict.failure(f"{name}: NaN or never written in {_count(missing)}; {_at(missing, found, wanted)}")
    finite = np.isfinite(wanted) & np.isfinite(found)
    if (unequal := numbers & ~finite & (found != wanted)).any():
        return Verdict.failure(f"{name}: a wrong infinity in {_count(unequal)}; {_at(unequal, found, wanted)}")
    if not finite.any():
        return Verdict()

    values = wanted[finite]
    errors = np.maximum(np.abs(found[finite] - values) - half_ulp(values, expected.dtype), 0)
    magnitude, allowance = (np.broadcast_to(x, wanted.shape)[finite] for x in (expected.magnitude, expected.allowance))
    if thresholds.atol is not None or thresholds.rtol is not None:
        allowance = (thresholds.atol or 0) + (thresholds.rtol or 0) * np.abs(values)
    peak = np.abs(values).max()
    absolute_limit = allowance.max() if thresholds.absolute is None else thresholds.absolute
    relative_limit = allowance if thresholds.relative is None else thresholds.relative * magnitude
    checks = (
        bool(_rms(errors) <= (_rms(allowance) if thresholds.rms is None else thresholds.rms * peak)),
        bool((errors <= absolute_limit).all()),
        bool((errors <= relative_limit).all()),
    )
    if all(checks):
        return Verdict()
    excess = np.full(wanted.shape, -np.inf)
    excess[finite] = errors if checks[1:] == (True, True) else errors - np.minimum(absolute_limit, relative_limit)
    relative = np.divide(errors, magnitude, out=np.where(errors > 0, np.inf, 0), where=magnitude > 0)
    figures = f"RMS {_rms(errors) / (peak or 1):.3g}, absDiff {errors.max():.3g}, relDiff {relative.max():.3g}"
    return Verdict(*checks, (f"{name}: {figures}; {_at(excess, found, wanted)}",))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _count(marked: np.ndarray) -> str:
    return f"{np.count_nonzero(marked)} of {marked.size} elements"


def _at(badness: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> str:
    index = np.unravel_index(np.argmax(badness), badness.shape)
    return f"at {list(map(int, index))} got {found[index]:.6g}, expected {wanted[index]:.6g}"
