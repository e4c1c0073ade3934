"""Reads positions back from a chart."""

import re


def points_of(chart, name):
    """The points of the path in the group with this id."""
    path = chart.find(f".//*[@id='{name}']/{{*}}path")
    return [(float(x), float(y)) for x, y in re.findall(r"(-?[\d.]+) (-?[\d.]+)", path.get("d"))]
