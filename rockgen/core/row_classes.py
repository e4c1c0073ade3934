"""The classes of query lengths, for each of which a dynamic kernel has its own tile."""

from __future__ import annotations

# The most query rows of each class, and the batch size that its tiles are chosen for.
ROW_CLASSES = ((1, 4), (4, 4), (16, 4), (128, 1))
LONG_PREFILL = (4096, 64)  # Takes any number of rows.
# The most rows and keys of the classes of short sequences, whose tiles fit both. The first that holds a call takes it.
SHORT_CLASSES = ((64, 64), (128, 80), (128, 128), (256, 208), (256, 256))
SHORT_ABOVE_ROWS = 16
FEW_SEQUENCES = 16  # The most in the class of light batches: those with one sequence, or little work.


def row_class(rows: int) -> tuple[int, int]:
    return next((sizes for sizes in ROW_CLASSES if rows <= sizes[0]), LONG_PREFILL)


def short_class(rows: int, keys: int) -> tuple[int, int] | None:
    """A decode has none, so its cache grows with no compile."""
    holding = (sizes for sizes in SHORT_CLASSES if SHORT_ABOVE_ROWS < rows <= sizes[0] and 0 < keys <= sizes[1])
    return next(holding, None)
