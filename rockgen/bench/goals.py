"""What rockgen.attention is held to: each goal compares one way to compute a shape with another, or with a limit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from rockgen.bench.results import Measurement, Results
from rockgen.bench.shapes import RAGGED, SHAPES, Shape
from rockgen.bench.tables import document, failures, heading, markdown_table
from rockgen.bench.trials import Trial

Measure = Literal["time", "speed", "bandwidth", "host"]
_SPELLINGS = {
    "time": ("{:.2f}x the time", "at most {:g}x"),
    "speed": ("{:.2f}x as fast", "at least {:g}x"),
    "bandwidth": ("{:.0%} of the read bandwidth", "at least {:.0%}"),
    "host": ("{:.1f} µs on the host", "at most {:g} µs"),
}


@dataclass(frozen=True)
class Goal:
    """`time` is ours over theirs and `host` is microseconds, each at most `limit`. The others are at least that."""

    name: str
    measure: Measure
    limit: float
    ours: Trial
    theirs: Trial | None = None

    def times(self, results: Results) -> list[float | None]:
        found = (_measurement(results, trial) for trial in (self.ours, self.theirs))
        field = "host_microseconds" if self.measure == "host" else "microseconds"
        return [getattr(item, field) if item else None for item in found]

    def figure(self, results: Results) -> float | None:
        """None where a side has no time."""
        ours, theirs = self.times(results)
        if ours is None or self.measure == "host":
            return ours
        if self.measure == "bandwidth":
            return self.ours.shape.cache_bytes / ours * 1e6 / results.read_bandwidth
        return theirs and (ours / theirs if self.measure == "time" else theirs / ours)

    def is_met(self, results: Results) -> bool:
        if (figure := self.figure(results)) is None:
            return False
        return figure <= self.limit if self.measure in ("time", "host") else figure >= self.limit


def all_goals() -> Iterator[Goal]:
    named = {shape.name: shape for shape in SHAPES}
    dense = {name: shape.changed("dynamic", dynamic=True, latent_v=False) for name, shape in named.items()}
    dense_or_latent = dense | {"decode-mla": named["decode-mla"].changed("latent")}
    yield Goal("latent", "bandwidth", 0.8, Trial(dense_or_latent["decode-mla"]))
    for name, shape in named.items():
        static = shape.changed("static", dynamic=False, latent_v=False)
        yield Goal(f"dynamic-{name}", "time", 1.05, Trial(dense[name]), Trial(static))
    for name in ("decode-llama", "decode-ragged", "decode-window", "prefill-llama", "decode-mla"):
        paged = named[name].changed("pages", page_size=16, pool_layout="nhd")
        yield Goal(f"pages-{name}", "time", 1.1, Trial(paged), Trial(dense_or_latent[name]))
    for goal, name, scales in (
        ("fp8-decode-llama", "decode-llama", "tensor"),
        ("fp8-decode-ragged", "decode-ragged", "tensor"),
        ("fp8-per-token", "decode-llama", "token"),
    ):
        fp8 = named[name].changed(f"fp8 per {scales}", kv_type="e4m3", kv_scale=scales)
        yield Goal(goal, "speed", 1.6, Trial(fp8), Trial(dense[name]))
    for depth in (64, 128):
        whole = Shape.of(f"prefill-4k-d{depth}", (4, 16, 16, 4096, 4096, depth), "-dynamic")
        sparse = whole.changed("sparse", block_density=0.25)
        yield Goal(f"sparse-d{depth}", "speed", 3, Trial(sparse), Trial(whole))
        yield Goal(f"sparse-d{depth}-flex", "speed", 1, Trial(sparse), Trial(sparse, "flex"))
    window = "-dynamic -sliding_window_look_back 4095"
    long, short = (Shape.of(f"window-of-{keys}", (16, 32, 8, 1, keys, 128), window) for keys in (81920, 8192))
    yield Goal("window-ten-times", "time", 1.1, Trial(long), Trial(short))
    decode = Shape.of("decode-small", (1, 32, 8, 1, 4096, 128), "-dynamic")
    for name, shape in {
        "prefill": Shape.of("prefill-small", (4, 32, 8, 512, 512, 128), "-dynamic -causal"),
        "decode": decode,
        "paged": Shape.of("decode-small pages", (4, 32, 8, 1, 4096, 128), f"{RAGGED} -page_size 16 -pool_layout nhd"),
        "growing": replace(decode.changed("growing"), grows=True),
    }.items():
        yield Goal(f"host-{name}", "host", 25, Trial(shape))


def trials_of(goals: Sequence[Goal]) -> list[Trial]:
    """FlexAttention compiles for many seconds, so it comes last, where a budget cuts it first."""
    trials = dict.fromkeys(trial for goal in goals for trial in (goal.theirs, goal.ours) if trial)
    return sorted(trials, key=lambda trial: not trial.is_ours)


def describe(goals: Sequence[Goal], results: Results) -> str:
    lines = [["goal", "timed", "µs", "against", "µs", "result", "limit", "met"]]
    for goal in goals:
        cells = [goal.name]
        for trial, time in zip((goal.ours, goal.theirs), goal.times(results), strict=True):
            cells += [str(trial or ""), f"{time:.1f}" if time else ""]
        figure, (result, limit) = goal.figure(results), _SPELLINGS[goal.measure]
        verdict = "not measured" if figure is None else "yes" if goal.is_met(results) else "no"
        lines.append([*cells, "" if figure is None else result.format(figure), limit.format(goal.limit), verdict])
    summary = f"{sum(goal.is_met(results) for goal in goals)} of {len(goals)} goals are met."
    return document(heading(results), markdown_table(lines), summary, failures(results))


def to_json(goals: Sequence[Goal], results: Results) -> str:
    def entry(goal: Goal) -> dict[str, object]:
        ours, theirs = (_measurement(results, trial) for trial in (goal.ours, goal.theirs))
        verdict = {"limit": goal.limit, "figure": goal.figure(results), "met": goal.is_met(results)}
        sides = {"ours": ours and asdict(ours), "theirs": theirs and asdict(theirs)}
        return {"name": goal.name, "measure": goal.measure, **verdict, **sides}

    return results.to_json(goals=list(map(entry, goals)))


def _measurement(results: Results, trial: Trial | None) -> Measurement | None:
    return next((row.of(trial.contender) for row in results.rows if trial and row.shape == trial.shape.name), None)
