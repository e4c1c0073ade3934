"""The results of a run, as JSON stores them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any

from rockgen.errors import RockgenError

FORMAT = 1
OURS = "rockgen"
WRONG_OUTPUT, OUT_OF_TIME = "wrong output", "out of time"
DISAGREES = "differs from rockgen"
FLASHINFER = {"flashinfer-fa2": "FlashInfer fa2", "flashinfer-fa3": "FlashInfer fa3"}
PEERS = {
    "cudnn": "cuDNN",
    "cudnn-graph": "cuDNN graph",
    "flash2": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    **FLASHINFER,
    "flex": "FlexAttention",
    "matmuls": "matmuls",
}
# By a key that only its JSON has.
_OTHER_MODES = {"counts_format": "--count", "modules": "--modules or --model"}
# XML allows none of these, and a terminal would obey some.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Measurement:
    """Has a time only if the output was right, and otherwise says what went wrong."""

    contender: str
    perf_config: str | None = None
    microseconds: float | None = None
    host_microseconds: float | None = None
    error: float | None = None
    failure: str | None = None
    tiling: dict[str, Any] | None = None
    note: str | None = None
    """How a peer's data differ from ours."""


def by_contender(measurements: Collection[Measurement]) -> dict[str, dict[str, Any]]:
    """Their times, errors and failures, as a row of a report has them."""
    columns = (("microseconds", "microseconds"), ("errors", "error"), ("failures", "failure"))
    return {
        key: {item.contender: value for item in measurements if (value := getattr(item, field)) is not None}
        for key, field in columns
    }


@dataclass
class Row:
    shape: str
    is_decode: bool
    flops: int
    cache_bytes: int
    measurements: list[Measurement] = field(default_factory=list)
    baseline: str | None = None
    """The shape of the row that our time is also given against."""

    def of(self, contender: str) -> Measurement | None:
        """For rockgen, with its default configuration."""
        return next((item for item in self.measurements if item.contender == contender and not item.perf_config), None)

    def time_of(self, contender: str) -> float | None:
        return item.microseconds if (item := self.of(contender)) else None

    @property
    def best_peer(self) -> tuple[float, str] | None:
        return min(((time, peer) for peer in PEERS if (time := self.time_of(peer))), default=None)

    @property
    def speed_up(self) -> float | None:
        ours, best = self.time_of(OURS), self.best_peer
        return best[0] / ours if ours and best else None

    @property
    def is_unserved(self) -> bool:
        """Whether we were tried and have no time, which is a loss."""
        ours = self.of(OURS)
        return ours is not None and ours.failure not in (None, OUT_OF_TIME)


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    repeats: int
    read_bandwidth: float
    """In bytes per second."""
    rows: list[Row] = field(default_factory=list)
    matmul_rate: float | None = None
    """In operations per second."""
    arch: str = ""
    compute_units: int | None = None
    chiplets: int | None = None

    @property
    def mean_speed_up(self) -> float | None:
        ratios = [row.speed_up for row in self.rows if row.speed_up]
        return geometric_mean(ratios) if ratios else None

    def to_json(self, **more: Any) -> str:
        return json.dumps({"format": FORMAT, **asdict(self), **more}, indent=1) + "\n"

    @classmethod
    def parse(cls, text: str, name: str) -> Results:
        """`name` is the file's, for errors."""
        try:
            data = json.loads(text, object_pairs_hook=lambda pairs: dict(map(_printable, pairs)))
            for key in _OTHER_MODES.keys() & data.keys():
                raise ValueError(f"it is from {_OTHER_MODES[key]}, and only a run of the shapes is read back")
            if data.pop("format") > FORMAT:
                raise ValueError("a later rockgen wrote it")
            results = cls(**data | {"rows": [_read_row(row) for row in data["rows"]]})
            results.versions = {name: str(version) for name, version in results.versions.items()}
            _require_positive(results.read_bandwidth, results.matmul_rate or 1)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise RockgenError(f"{name} holds no results of rockgen-bench that can be shown: {reason}") from None
        return results


def _printable(pair: tuple[str, Any]) -> tuple[str, Any]:
    key, value = pair
    return _UNPRINTABLE.sub(" ", key), _UNPRINTABLE.sub(" ", value) if isinstance(value, str) else value


def _read_row(data: dict[str, Any]) -> Row:
    row = Row(**data)
    row.shape, row.measurements = str(row.shape), [Measurement(**item) for item in data["measurements"]]
    row.baseline = row.baseline and str(row.baseline)
    if not all(isinstance(item.perf_config, str | None) for item in row.measurements):
        raise ValueError("a configuration is not text")
    times = [time for item in row.measurements for time in (item.microseconds, item.host_microseconds)]
    _require_positive(row.flops, row.cache_bytes, *(time for time in times if time is not None))
    return row


def _require_positive(*numbers: float) -> None:
    # Within these bounds, every rate and ratio is finite.
    if not all(1e-30 < number < 1e30 for number in numbers):
        raise ValueError("a time or an amount of work is not a number between 1e-30 and 1e30")
