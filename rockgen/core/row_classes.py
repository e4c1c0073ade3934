"""The classes of query lengths, for each of which a dynamic kernel has its own tile."""

from __future__ import annotations

# The most query rows of each class, and the batch size that its tiles are chosen for.
ROW_CLASSES = ((1, 4), (4, 4), (16, 4), (128, 1))
LONG_PREFILL = (4096, 64)  # Takes any number of rows.
# The rows and the most keys of the classes of short sequences, whose tiles fit both. The first that holds a call
# takes it. From 129 to 192 rows there is none: they fit one tile of a long prefill.
SHORT_CLASSES = (
    (range(17, 65), 64),
    (range(17, 129), 80),
    (range(17, 129), 128),
    (range(193, 257), 208),
    (range(193, 257), 256),
)
FEW_KEYS = 128  # A long prefill in fp8 has tiles of twice as many, so it has a class for up to these.
FEW_SEQUENCES = 16  # The most in the class of light batches: packed, with one sequence, or little work.


def row_class(rows: int) -> tuple[int, int]:
    return next((sizes for sizes in ROW_CLASSES if rows <= sizes[0]), LONG_PREFILL)


def short_class(rows: int, keys: int) -> tuple[int, int] | None:
    """Its most rows and keys. A decode has none, so its cache grows with no compile."""
    return next(((span[-1], most) for span, most in SHORT_CLASSES if rows in span and 0 < keys <= most), None)
