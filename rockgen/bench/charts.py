"""The benchmark's two charts, as SVG that refers to nothing else. Their words stay text."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

from rockgen.bench.records import Pair, Record
from rockgen.bench.results import PEERS, Results
from rockgen.bench.tables import figure
from rockgen.errors import RockgenError

_BLUE, _ORANGE, _INK, _GREY = "#2f6fde", "#d9730d", "#24292f", "#57606a"
_STYLE = {
    **{"svg.fonttype": "none", "svg.hashsalt": "rockgen", "text.parse_math": False},
    **{"axes.axisbelow": True, "axes.spines.top": False, "axes.spines.right": False, "grid.color": "#d8dee4"},
    **{"xtick.major.size": 0, "ytick.major.size": 0},
}
_POINT_INCHES, _MOST_LABELS = 0.05, 40
_NEAR_DECADES = 0.1


def speed_chart(results: Results) -> str:
    """Our speed on each shape, against that shape's best peer."""
    rows = [row for row in results.rows if row.speed_up or row.is_unserved]
    if results.mean_speed_up is None:
        raise RockgenError("there is nothing to chart: no shape has a time of ours and of a peer")
    title = f"Speed against the best peer on {results.device}"
    with _axes(height=1.1 + 0.27 * len(rows)) as axes:
        for place, row in enumerate(rows):
            ratio, best = row.speed_up or 0, row.best_peer
            label = f"{ratio:.2f}x {PEERS[best[1]]}" if ratio and best else "does not run"
            axes.barh(place, ratio, height=0.6, color=_BLUE if ratio >= 1 else _ORANGE, gid=f"bar-{place}")
            axes.text(1.02, place, label, va="center", transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(rows)), [row.shape for row in rows])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"Longer is faster. Geometric mean {results.mean_speed_up:.2f}x.")
        axes.set_title(title, loc="left")
        axes.axvline(1, color=_INK, linewidth=1)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.grid(axis="x")
        return _svg(axes, title, {})


def roofline(pairs: Sequence[Pair]) -> str | None:
    """Each problem's rate against its operations per byte, under the card's ceilings. None if nothing was timed."""
    points = [point for pair in pairs for point in map(_point, pair) if point]
    if not points:
        return None
    card = next((pair.after for pair in pairs if pair.after and pair.after.read_terabytes), Record(None))
    reading, product = card.read_terabytes, card.matmul_tflops
    ridge = [(product / reading, product)] if reading and product else []
    across, up = map(_decades_around, zip(*points, *ridge, strict=True))
    with _axes(height=4.6) as axes:
        axes.set(xscale="log", yscale="log", xlim=across, ylim=up, xlabel="operations per byte", ylabel="TFlops")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid()
        if reading:
            corners = [max(across[0], up[0] / reading), min(across[1], (product or up[1]) / reading)]
            roof = [(x, x * reading) for x in corners] + [(across[1], product)] * bool(product)
            label = f"reading, {reading:.2f} TB/s" + f"; matrix product, {figure(product)} TFlops" * bool(product)
            axes.plot(*zip(*roof, strict=True), color=_INK, label=label, gid="roof")
            axes.legend(loc="lower right")
        return _svg(axes, "Roofline", _draw_points(axes, pairs))


def _point(record: Record | None) -> tuple[float, float] | None:
    if record and record.tflops and record.flops and record.bytes_moved:
        return record.flops / record.bytes_moved, record.tflops
    return None


def _decades_around(values: Sequence[float]) -> tuple[float, float]:
    return 10.0 ** math.floor(math.log10(min(values)) - 0.05), 10.0 ** math.ceil(math.log10(max(values)) + 0.05)


def _draw_points(axes: Any, pairs: Sequence[Pair]) -> dict[str, str]:
    """A point carries its pair's number, from 1. Returns the points' tooltips."""
    from matplotlib.patches import Circle
    from matplotlib.transforms import ScaledTranslation

    tooltips: dict[str, str] = {}
    labels: dict[tuple[float, float], list[str]] = {}  # Points too close for a label each share one.
    for number, pair in enumerate(pairs, 1):
        points = list(filter(None, map(_point, pair)))
        axes.plot([x for x, _ in points], [y for _, y in points], color=_GREY, linewidth=1)
        for when, record, fill in (("before", pair.before, "white"), ("after", pair.after, _BLUE)):
            if record and (point := _point(record)):
                tooltips[name := f"{when}-{number}"] = f"{number}. {record.name}: {figure(record.tflops)} TFlops"
                there = axes.figure.dpi_scale_trans + ScaledTranslation(*point, axes.transData)
                axes.add_artist(Circle((0, 0), _POINT_INCHES, transform=there, fc=fill, ec=_GREY, zorder=3, gid=name))
        if points and len(pairs) <= _MOST_LABELS:
            near = (other for other in labels if _decades_apart(other, points[-1]) < _NEAR_DECADES)
            labels.setdefault(next(near, points[-1]), []).append(str(number))
    for point, numbers in labels.items():
        axes.annotate(", ".join(numbers), point, (7, -11), textcoords="offset points", fontsize=8)
    return tooltips


def _decades_apart(first: Sequence[float], second: Sequence[float]) -> float:
    return math.dist(map(math.log10, first), map(math.log10, second))


@contextmanager
def _axes(height: float) -> Iterator[Any]:
    from matplotlib import style
    from matplotlib.figure import Figure

    # It warns of each character that its own font lacks, though the viewer's fonts draw the text.
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        yield Figure((8, height), layout="constrained").subplots()


def _svg(axes: Any, title: str, tooltips: Mapping[str, str]) -> str:
    for artist in axes.findobj():
        artist.set_clip_on(False)
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    attributes, _, body = file.getvalue().partition("<svg")[2].partition(">")
    for name, tooltip in tooltips.items():
        body = body.replace(f'<g id="{name}">', f'<g id="{name}"><title>{escape(tooltip)}</title>')
    return f'<svg{attributes} role="img"><title>{escape(title)}</title>{body}'
