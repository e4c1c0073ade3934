"""Random constant masks: what folds keeps every key that the graph keeps, and no other if all of it folds."""

import math
import operator

import numpy as np
import pytest
from torch_mlir import ir

from rockgen import dialect
from support.matching import match
from support.tosa_text import Function

COMPARISONS = (operator.gt, operator.ge, operator.lt, operator.le)


def random_mask(random, f, rows, keys, kind, depth):
    """As a value of the graph and as an array."""
    if depth:
        (left, known_left), (right, known_right) = (random_mask(random, f, rows, keys, kind, depth - 1) for _ in "ab")
        return [
            (left & right, known_left & known_right),
            (left | right, known_left | known_right),
            (left.map("logical_xor", right), known_left ^ known_right),
            (left & ~right, known_left & ~known_right),
        ][random.integers(4)]
    kind = random.choice(["diagonal", "keys", "blocks"]) if kind == "mixed" else kind
    step = 16 if kind == "blocks" else 1
    row, key = f.arange(rows).reshape(-1, 1).map("intdiv", step), f.arange(keys).reshape(1, -1).map("intdiv", step)
    follows = int(kind == "diagonal" or (kind == "blocks" and random.random() < 0.7))
    shift = int(random.choice([0, 1, -1, 16, random.integers(-rows, keys) // step]))
    compare = COMPARISONS[random.integers(4)]
    known = compare(np.arange(keys) // step, np.arange(rows)[:, None] // step * follows + shift)
    return compare(key, row * follows + shift), known


def kept_by(op, rows, keys):
    def stored(value):
        return np.array(value.owner.attributes["value"])[0, 0]

    row, key = np.indices((rows, keys))
    kept = np.ones((rows, keys), bool)
    if op.lastValidKVIndex is not None:
        last = stored(op.lastValidKVIndex)
        kept &= (key <= last) & (key >= last - op.option("slidingWindowLookBack", keys))
    if op.causal:
        edge = row + (0 if op.prefixOffset is None else stored(op.prefixOffset))
        kept &= (key <= edge) & (key >= edge - op.option("causalLookBack", 2**20))
    if "blockMask" in op.optional_operands:
        blocks, (height, width) = stored(op.optional_operands["blockMask"]), op.attributes["blockSize"]
        kept &= blocks[row // height % blocks.shape[0], key // width % blocks.shape[1]]
    return kept


@pytest.mark.parametrize("kind", ["diagonal", "blocks", "mixed"])
def test_what_folds_is_the_mask(kind):
    folded = 0
    for seed in range(30):
        random, f = np.random.default_rng(seed), Function()
        rows, keys = int(random.choice([1, 5, 32, 50])), int(random.choice([1, 7, 48, 70]))
        mask, wanted = random_mask(random, f, rows, keys, kind, random.integers(3))
        mask = f.const(wanted, "i8", resource=True).cast("i1") if random.random() < 0.3 else mask
        q, k = f.argument(None, "f32", (1, 1, rows, 8)), f.argument(None, "f32", (1, 1, keys, 8))
        fill = random.choice([-math.inf, -1e9])
        found = match(f.text((q @ k.mT).fill(~mask, fill).softmax() @ k))
        if not found.attentions:  # The scores are not used.
            assert not wanted.any(), seed
            continue
        with dialect.create_context():
            body = ir.Module.parse(found.text)
            (op,) = (op for op in body.body.operations[0].body.blocks[0] if op.operation.name == "rock.attention")
            if op.queries.type.shape[2] != rows:  # Rows that one key cannot tell from heads.
                continue
            kept = kept_by(op, rows, keys)
        (attention,) = found.attentions
        assert (kept >= wanted).all(), seed
        assert attention.unfolded or (np.array_equal(kept, wanted) and not attention.region), seed
        assert math.isinf(fill) or attention.has_second_pass or wanted.any(axis=1).all() or kept.all(), seed
        folded += not attention.unfolded
    assert folded >= 10
