"""The guards of a call of a Program: the checks of `bind`, made on symbols."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rockgen.core.arrays import Array
from rockgen.core.extents import Symbolic
from rockgen.errors import RockgenError
from rockgen.runtime.binding import Binding, given_scalars, measure, missing_results, range_of
from rockgen.runtime.loaded import LoadedPlan
from rockgen.runtime.replays import Arguments, Guards, Number, Replay


def replay_of(
    arguments: Arguments, arrays: Sequence[Array], loaded: LoadedPlan, binding: Binding, varying: Collection[Number]
) -> Replay:
    """`arguments` holds the tensors of `arrays` by their positions, and then the scalars."""
    plan = loaded.plan
    pairs = zip(arrays, plan.parameters, strict=False)
    # An empty array, a reshaped one and an axis of one entry have rules of their own.
    if any(0 in array.shape or array.shape != binding.shapes[index] for array, index in pairs):
        varying = ()
    integers = {scalar.name for scalar in plan.scalars if scalar.dtype != "f32"}

    def may_change(name: int | str, part: str, axis: int) -> bool:
        if isinstance(name, str):
            return name in integers
        return axis < len(shape := arrays[name].shape) and (part == "stride" or shape[axis] > 1)

    try:
        free = sorted((number for number in varying if may_change(*number)), key=repr)
        return _PlanGuards(arguments, free).replay(arrays, loaded, binding)
    except (RockgenError, ZeroDivisionError):  # The ranges do not rule out a division by zero.
        return _PlanGuards(arguments, ()).replay(arrays, loaded, binding)


class _PlanGuards(Guards):
    def replay(self, arrays: Sequence[Array], loaded: LoadedPlan, binding: Binding) -> Replay:
        plan, places = loaded.plan, range(len(arrays))
        self._keep_alignments({place: plan.buffers[plan.parameters[place]].alignment for place in places})
        if self._free:
            binding = self._bind(arrays, loaded, binding)
        return self._replay(loaded, binding, places, missing_results(plan, binding, len(arrays)))

    def _bind(self, arrays: Sequence[Array], loaded: LoadedPlan, first: Binding) -> Binding:
        plan, sizes, scalars = loaded.plan, self._sizes, {}
        for number, extent in self._free.items():
            if number[1] == "shape":
                self._free[number] = sizes.narrowed(extent, 2, extent.high)
        arrays = [self._symbolic(place, array) for place, array in enumerate(arrays)]
        keywords = {
            name: self._free.get((name, "value", 0), first.scalars[name])
            for name in self._arguments
            if isinstance(name, str)
        }
        for scalar, value in given_scalars(plan, arrays, keywords):
            is_free = isinstance(value, Symbolic)
            scalars[scalar.name] = sizes.narrowed(value, *range_of(scalar)) if is_free else first.scalars[scalar.name]
        binding = measure(plan, scalars)
        for array, index in zip(arrays, plan.parameters, strict=False):
            axes = zip(array.shape, array.strides, binding.shapes[index], binding.strides[index], strict=True)
            for size, stride, wanted_size, wanted_stride in axes:
                sizes.require_equal(size, wanted_size)
                if size != 1:
                    sizes.require_equal(stride, wanted_stride)
        return binding

    def _symbolic(self, place: int, array: Array) -> Array:
        axes = range(len(array.shape))
        shape, strides = (tuple(self._number((place, part, axis)) for axis in axes) for part in ("shape", "stride"))
        return array._replace(shape=shape, strides=strides)
