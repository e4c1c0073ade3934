"""The classes of query lengths, for each of which a dynamic kernel has its own tile."""

from __future__ import annotations

# The most query rows of each class, and the batch size that its tiles are chosen for.
ROW_CLASSES = ((1, 4), (4, 4), (16, 4), (128, 1))
LONG_PREFILL = (4096, 64)  # Takes any number of rows.


def row_class(rows: int) -> tuple[int, int]:
    return next((sizes for sizes in ROW_CLASSES if rows <= sizes[0]), LONG_PREFILL)
