"""What the compiler concludes about a run-time extent holds for each of its values."""

import pytest

from rockgen.core.extents import (
    ceil_div,
    common_factor,
    evaluate,
    highest,
    largest,
    lowest,
    one_if_below,
    plain,
    symbol,
)

ROWS = symbol("rows", typical=8, low=4, high=40, factor=4)


@pytest.mark.parametrize(
    "formula",
    [
        lambda rows: ceil_div(rows * 3, 16),
        lambda rows: ceil_div(100, rows),
        lambda rows: ceil_div(rows, 64),
        lambda rows: rows + 1 - 1,
        lambda rows: (7 - rows) * rows % 8,
        lambda rows: largest(rows // 3, 6) * one_if_below(rows, 20) + 2 * rows,
    ],
)
def test_value_range_and_factor(formula):
    result = formula(ROWS)
    for rows in range(4, 41, 4):
        value = evaluate(plain(result), {"rows": rows})
        assert value == formula(rows)
        assert lowest(result) <= value <= highest(result) and value % common_factor(result) == 0


def test_an_undecided_comparison_raises():
    assert 3 < ROWS <= 40 and ROWS % 4 == 0 and ROWS % 8 != 0
    with pytest.raises(TypeError, match="known only at launch"):
        min(ROWS, 16)
