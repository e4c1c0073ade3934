"""A written function gives what its extents evaluate to, whatever it remembers."""

import random

import pytest

from rockgen.core.extents import OPERATORS, evaluate, lowest, plain, symbol
from rockgen.runtime.script import Script


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_with_a_requirement(seed):
    dice, script = random.Random(seed), Script("n0", "n1")
    given = [script.narrowed(symbol(name), 1, 40) for name in ("n0", "n1")]
    extents = [*given, given[0] // 8 + 1, -(-given[1] // 16)]
    while len(extents) < 20:
        name, left, right = dice.choice(list(OPERATORS)), dice.choice(extents[-4:]), dice.choice([*extents, 3, 7])
        if lowest(right) > 0 or not name.endswith("div"):
            extents.append(OPERATORS[name](left, right))
    script.require(bounded := extents[2] * 3, 4, 14, 2)
    results = script.value((*extents, script.applied(max, extents[2], extents[3], 2)))
    script.remember_quotients(results)
    script.add(f"return {results}")
    function = script.function()
    for _ in range(200):
        scalars = {"n0": dice.randint(0, 42), "n1": dice.randint(0, 42)}
        wanted = None
        if all(1 <= value <= 40 for value in scalars.values()) and evaluate(plain(bounded), scalars) in (6, 12):
            values = [evaluate(plain(extent), scalars) for extent in extents]
            wanted = (*values, max(values[2], values[3], 2))
        assert function(*scalars.values()) == wanted


def test_what_follows_from_a_quotient_is_computed_once():
    script, seen = Script("n0"), []
    script.applied(seen.append, symbol("n0") // 64)
    script.remember_quotients("()")
    function = script.function()
    for length in range(200):
        function(length)
    assert seen == [0, 1, 2, 3]
