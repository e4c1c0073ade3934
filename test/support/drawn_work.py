"""Random work before and after an attention, as a TOSA graph."""

from math import prod
from random import Random

from support.fused_work import rotated
from support.tosa_text import Inputs


class DrawnWork:
    """Every step keeps the tensor's shape, and its values near 1, so that one tolerance serves all graphs."""

    def __init__(self, seed):
        self.random, self.f = Random(seed), Inputs()
        self.dtype = self.random.choice(["f32", "f32", "f16", "bf16"])
        batch, heads, rows, keys = (self.random.choice(sizes) for sizes in ([1, 2], [1, 3], [1, 5, 16], [7, 24]))
        depth, self.seen = self.random.choice([8, 12, 32]), []
        q, k, v = (self.worked(self.data(batch, heads, length, depth)) for length in (rows, keys, keys))
        output = self.worked((q @ k.mT * 0.25).softmax() @ v, least=1)
        also = self.random.sample(self.seen, min(self.random.randrange(3), len(self.seen)))
        self.text, self.inputs = self.f.text(output, *also), self.f.inputs

    def data(self, *shape):
        return self.f.data(*shape, dtype=self.dtype)

    def other(self, x):
        """A new tensor that broadcasts to it, or an earlier one."""
        if (earlier := [own for own in self.seen if own.shape == x.shape]) and self.random.random() < 0.4:
            return self.random.choice(earlier)
        return self.data(*(self.random.choice([1, size, size]) for size in x.shape))

    def worked(self, x, least=0):
        steps = [getattr(self, name) for name in sorted(vars(DrawnWork)) if name.startswith("_with_")]
        for step in self.random.choices(steps, k=self.random.randint(least, 3)):
            self.seen.append(x := step(x, self.random.choice([axis for axis in range(4) if x.shape[axis] > 1])))
        return x

    def _with_function(self, x, axis):
        return x.map(self.random.choice(["tanh", "erf", "sigmoid", "sin", "cos", "abs"]))

    def _with_operand(self, x, axis):
        return x.map(self.random.choice(["add", "sub", "mul", "maximum", "minimum"]), self.other(x)) * 0.75

    def _with_choice(self, x, axis):
        return (self.data(*x.shape[axis:]) > 0).map("select", x, self.other(x))

    def _with_dequantised(self, x, axis):
        stored = self.f.argument(self.f.random.integers(-128, 128, x.shape), "i8")
        return x * 0.5 + stored.cast(self.dtype) * (self.other(x) * 2**-8)

    def _with_rope(self, x, axis):
        return rotated(x, self.data(*x.shape[2:]), self.data(*x.shape[2:]))

    def _with_roll(self, x, axis):
        cut = self.random.randrange(1, x.shape[axis])
        return x.slice(axis, cut, x.shape[axis] - cut).concat(x.slice(axis, 0, cut), axis=axis)

    def _with_new_end(self, x, axis):
        new = self.data(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return x.slice(axis, 1, x.shape[axis] - 1).concat(new, axis=axis)

    def _with_shift(self, x, axis):
        sides = [self.random.randrange(3) for _ in range(8)]
        padded = x.pad(*sides, value=0.5)
        for at, size in enumerate(x.shape):
            padded = padded.slice(at, self.random.randint(0, padded.shape[at] - size), size)
        return padded

    def _with_reversal(self, x, axis):
        return x.reverse(axis)

    def _with_shuffle(self, x, axis):
        return x.permute(*self.random.sample(range(4), 4)).reshape(*x.shape)

    def _with_repeats(self, x, axis):
        return x.tile(*(1 + (at == axis) for at in range(4))).slice(axis, 1, x.shape[axis])

    def _with_gather(self, x, axis):
        count = prod(x.shape[: axis + 1])
        rows = self.f.argument(self.f.random.integers(0, count, count), self.random.choice(["i32", "i64"]))
        return x.reshape(count, -1).take(rows).reshape(*x.shape)

    def _with_scatter(self, x, axis):
        rows = x.reshape(prod(x.shape[:axis]), x.shape[axis], -1)
        slots = self.f.argument([self.f.random.permutation(x.shape[axis])[:2] for _ in range(rows.shape[0])], "i32")
        return rows.scatter(slots, rows.slice(1, 0, 2) * -1).reshape(*x.shape)

    def _with_norm(self, x, axis):
        return x * ((x * x).reduce("sum", axis) * (1 / x.shape[axis]) + 0.5).map("rsqrt")

    def _with_softmax(self, x, axis):
        return x.softmax(axis)

    def _with_extreme(self, x, axis):
        name = self.random.choice(["max", "min"])
        return (x - x.reduce(name, axis).reduce(name, self.random.randrange(4))) * 0.5
