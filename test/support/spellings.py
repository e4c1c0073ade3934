"""Draws attention graphs in many spellings, true ones and near misses, each with what must fold."""

import math
from functools import reduce
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

from support.tosa_text import Function

LOWEST = {"f16": -65504.0, "f32": float(np.finfo(np.float32).min)}
NEAR_MISSES = ("off by one", "other P", "changed entry", "weak fill", "mask before tanh", "disjunction")
NOT_ATTENTIONS = ("max over rows", "sum over rows", "other numerator")


class Speller:
    def __init__(self, draw, flaw):
        self.pick = lambda *options: draw(st.sampled_from(options))
        self.flaw, self.f = flaw, Function()
        self.random = np.random.default_rng(self.pick(*range(8)))
        self.batch, self.kv_heads, self.group = self.pick(2, 1, 3), self.pick(2, 1), self.pick(2, 1, 3)
        self.heads = self.kv_heads * self.group
        self.rows, self.keys = self.pick(4, 1, 2, 7), self.pick(8, 5, 6, 19)
        if flaw in NOT_ATTENTIONS:
            self.rows = max(self.rows, 2)
        self.depth, self.dtype, self.integer = self.pick(4, 1, 8), self.pick("f32", "f16"), self.pick("i32", "i64")
        self.masks, self.may_be_empty = {}, False

    def data(self, *shape):
        return self.f.argument(self.random.uniform(-1, 1, shape), self.dtype)

    def operand(self, heads, length):
        shape = (self.batch, heads, length, self.depth)
        match self.pick("plain", "flat", "rows first", "transposed", "packed"):
            case "flat":
                return self.data(math.prod(shape)).reshape(*shape)
            case "rows first":
                return (
                    self.data(self.batch, length, heads * self.depth)
                    .reshape(self.batch, length, heads, -1)
                    .permute(0, 2, 1, 3)
                )
            case "transposed":
                return self.data(self.batch, heads, self.depth, length).mT
            case "packed":
                return self.data(self.batch, length, heads + 3, self.depth).permute(0, 2, 1, 3).slice(1, 2, heads)
        return self.data(*shape)

    def repeated(self, x):
        batch, heads, length, depth = x.shape
        match self.pick("tile", "ones", "cyclic"):
            case "tile":
                x = x.reshape(batch, heads, 1, length, depth).tile(1, 1, self.group, 1, 1)
            case "ones":
                x = x.reshape(batch, heads, 1, length, depth).times_ones(batch, heads, self.group, length, depth)
            case "cyclic":
                x = x.tile(1, self.group, 1, 1).reshape(batch, self.group, heads, length, depth).permute(0, 2, 1, 3, 4)
        return x.reshape(batch, self.heads, length, depth)

    def per_batch(self, low, high):
        return self.f.argument(self.random.integers(low, high, self.batch), self.integer).reshape(-1, 1, 1, 1)

    def at_most(self, left, right):
        if self.flaw == "off by one":
            left = left + self.pick(1, -1, 0)
        match self.pick(*range(7)):
            case 0:
                kept = left <= right
            case 1:
                kept = ~(left > right)
            case 2:
                kept = left < right + 1
            case 3:
                kept = right - left >= 0
            case 4:
                kept = ~(left - right >= 1)
            case 5:
                kept = (left > right).cast("i32").equals(0)
            case _:
                kept = (
                    (left <= right)
                    .cast("i32")
                    .cast("i8")
                    .times_ones(self.batch, self.heads, self.rows, self.keys)
                    .cast("i1")
                )
        return kept

    def conditions(self):
        key, row = (
            self.f.arange(self.keys, self.integer).reshape(1, 1, 1, -1),
            self.f.arange(self.rows, self.integer).reshape(1, 1, -1, 1),
        )
        if self.pick(True, False):
            self.masks["P"] = True
            match self.pick("index", "length", "clipped"):
                case "index":
                    last = self.per_batch(0, self.keys)
                case "length":
                    last = self.per_batch(1, self.keys + 1) - 1
                case _:
                    last = self.per_batch(-3, self.keys + 3).maximum(1).minimum(self.keys - 2)
            yield self.at_most(key, last)
            if self.pick(True, False):
                self.masks["L"] = self.pick(*range(1, self.keys))
                start = (self.per_batch(0, self.keys) if self.flaw == "other P" else last) - self.masks["L"]
                yield self.at_most(start.maximum(0) if self.pick(False, True) else start, key)
        elif self.pick(False, False, True):
            self.masks["F"] = self.may_be_empty = True
            yield key >= self.per_batch(0, self.keys)
        kind = self.pick("ranges", None, "offset", "table")
        if kind is None:
            return
        self.masks["causal"] = True
        look_back = self.pick(None, 0, 1, 2) if self.rows > 3 else None
        if look_back is not None:
            self.masks["C"] = look_back
        self.may_be_empty |= kind == "offset" or "L" in self.masks
        self.may_be_empty |= look_back is not None and ("P" in self.masks or self.rows - look_back > self.keys)
        if kind == "table":
            table = np.tri(self.rows, self.keys, dtype=bool)
            if look_back is not None:
                table &= ~np.tri(self.rows, self.keys, -look_back - 1, dtype=bool)
            if self.flaw == "changed entry":
                table.flat[self.random.integers(table.size)] ^= True
            dtype = self.pick("i1", "i8", "f32", "i32")
            yield self.f.const(table[None, None], dtype, resource=dtype != "i1" and self.pick(False, True)).cast("i1")
            return
        if kind == "offset":
            self.masks["offset"] = True
            row = row + self.per_batch(-2, self.keys)
        yield self.at_most(key, row)
        if look_back is not None:
            yield self.at_most(row - look_back, key)

    def masked(self, scores):
        conditions = list(self.conditions())
        self.random.shuffle(conditions)
        if conditions and (self.flaw == "disjunction" or self.pick(False, True)):
            conditions = [reduce(lambda a, b: a | b if self.flaw == "disjunction" else a & b, conditions)]
        is_finite = self.pick(False, True)
        # Where rows may be empty, only a select leaves them a value that rounding does not decide.
        styles = ("select",) if is_finite and (self.flaw or self.may_be_empty) else ("select", "add", "arithmetic")
        for kept in conditions:
            fill = -3.0 if self.flaw == "weak fill" else self.pick(-1e4, LOWEST[self.dtype]) if is_finite else -math.inf
            # In f32, -1e4 hides a key only as a fill to which nothing is added.
            fill = -1e9 if (fill, self.dtype) == (-1e4, "f32") and not self.flaw else fill
            match self.pick(*styles):
                case "select":
                    scores = (
                        scores.fill(~kept, fill)
                        if self.pick(True, False)
                        else kept.map("select", scores, scores.like(fill))
                    )
                case "add":
                    scores = scores + kept.map("select", scores.like(0), scores.like(fill))
                case _:
                    weight = kept.cast(self.dtype)
                    scores = scores + (weight.map("log") if fill == -math.inf else (1 - weight) * fill)
        return scores

    def scores(self):
        q, k = self.operand(self.heads, self.rows), self.operand(self.kv_heads, self.keys)
        place = self.pick("scores", "q", "k", "none")
        q, k = q * 0.5 if place == "q" else q, k * 0.5 if place == "k" else k
        match self.pick("repeat", "swapped", "grouped"):
            case "repeat":
                scores = q @ self.repeated(k).mT
            case "swapped":
                scores = (self.repeated(k) @ q.mT).mT
            case _:
                scores = q.reshape(self.batch, self.kv_heads, -1, self.depth) @ k.mT
        scores = scores.reshape(self.batch, self.heads, self.rows, self.keys)
        scores = scores * 0.5 if place == "scores" else scores
        if self.pick(False, True):
            scores = scores + self.data(
                self.pick(1, self.batch), self.pick(1, self.heads), self.pick(1, self.rows), self.keys
            )
        scores = self.masked(scores)
        return scores.map("tanh") if self.flaw == "mask before tanh" else scores

    def results(self):
        scores = self.scores().cast(self.pick("f32", self.dtype))
        v, shape = self.operand(self.kv_heads, self.keys), scores.shape
        largest = scores.reduce("max", 2 if self.flaw == "max over rows" else 3)
        weights = (scores - (largest.times_ones(*shape) if self.pick(False, True) else largest)).map("exp")
        total = weights.reduce("sum", 2 if self.flaw == "sum over rows" else 3)
        lse = total.map("log") + largest
        style = self.pick("plain", "guarded", "from lse", "late") if self.flaw not in NOT_ATTENTIONS else "plain"
        if self.flaw == "other numerator":
            weights = ((scores - largest) * 0.5).map("exp")
        probabilities = {"late": lambda: weights, "from lse": lambda: (scores - lse).map("exp")}.get(
            style, lambda: weights / total
        )()
        if style == "guarded":
            probabilities = probabilities.fill(scores.equals(-math.inf).reduce("all"), 0.0)
        probabilities = probabilities.cast(self.dtype)
        match self.pick("repeat", "swapped", "grouped"):
            case "repeat":
                output = probabilities @ self.repeated(v)
            case "swapped":
                output = (self.repeated(v).mT @ probabilities.mT).mT
            case _:
                output = probabilities.reshape(self.batch, self.kv_heads, -1, self.keys) @ v
        output = output.reshape(*shape[:3], self.depth)
        if style == "late":
            output = output / total.cast(self.dtype)
        if self.pick(False, True):
            output = output.permute(0, 2, 1, 3).reshape(-1)
        return [output, lse.reshape(-1)] if self.flaw not in NOT_ATTENTIONS and self.pick(False, True) else [output]


@st.composite
def attention_graphs(draw, flaws=(None,)):
    """With a flaw, `masks` is not what folds."""
    speller = Speller(draw, draw(st.sampled_from(flaws)))
    results = speller.results()
    return SimpleNamespace(
        text=speller.f.text(*results),
        inputs=speller.f.inputs,
        masks=speller.masks,
        extents=(speller.batch, (speller.heads, speller.kv_heads, speller.kv_heads), speller.rows, speller.keys),
        has_lse=len(results) > 1,
        precision="float16" if speller.dtype == "f16" else "float32",
    )
