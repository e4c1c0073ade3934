"""Turns a function at the gpu stage into a plan: buffers, launches, and the host steps between them.

A value gets a buffer only when a launch or the return needs it. A reshape shares its operand's buffer, a value that
depends on no argument becomes a constant, and any other is computed in a host step just before it is needed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from torch_mlir import ir

from rockgen.core.dtypes import DTYPES, dtype_named
from rockgen.core.extents import frozen
from rockgen.dialect import signature
from rockgen.dialect.operations import BUNDLE
from rockgen.driver import modules
from rockgen.driver.host_ops import evaluate, outline, used_values
from rockgen.driver.lifetimes import with_shared_workspaces
from rockgen.driver.report import plain_value
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.passes.codegen import GeneratedKernel
from rockgen.passes.match.constants import MAX_FOLDED_ELEMENTS
from rockgen.passes.parameters import RESHAPES, literal_bytes
from rockgen.program.resources import amd_resources, ptx_static_shared_bytes
from rockgen.runtime.plan import Buffer, Copy, HostStep, Kernel, Launch, Plan, Scalar, Step, TensorMap

_CONSTANTS = {"tosa.const", "tosa.const_shape", "arith.constant", "tensor.empty"}


def schedule(
    function: Any, kernels: Sequence[GeneratedKernel], arch: str, problem: Problem | None
) -> tuple[Plan, list[str]]:
    """The plan, and the names of the ops that it runs on the host."""
    scheduler = _Scheduler(function, {kernel.name: kernel for kernel in kernels})
    plan = with_shared_workspaces(scheduler.plan(arch))
    if problem is not None:
        buffers = list(plan.buffers)
        for index, named in zip(plan.arguments + plan.results, problem.arguments + problem.results, strict=True):
            buffers[index] = replace(buffers[index], name=named.name, shape=named.shape)
        plan = replace(plan, buffers=tuple(buffers))
    return plan, [op.name for op in scheduler.ops if op in scheduler.ran and op.name not in RESHAPES | _CONSTANTS]


def _scalar(argument: ir.Value) -> Scalar:
    given = signature.scalar(argument)
    limits = None if given.dtype.is_float else (given.low, given.high, given.factor)
    return Scalar(given.value.name, str(argument.type), limits=limits)


class _Scheduler:
    def __init__(self, function: Any, kernels: dict[str, GeneratedKernel]) -> None:
        self.function, self.kernels = function, kernels
        self.ops = [op.operation for op in modules.body_ops(function)]
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.producer = {result: op for op in self.ops for result in op.results}
        self.uses = {op: used_values(op) for op in self.ops}
        self.users: dict[ir.Value, list[ir.Operation]] = {}
        self.varying = set(function.arguments)
        for op in self.ops:
            for value in self.uses[op]:
                self.users.setdefault(value, []).append(op)
            if op.name == "rock.launch" or any(value in self.varying for value in self.uses[op]):
                self.varying.update(op.results)
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[ir.Value, int] = {}
        self.constants: dict[int, bytes] = {}
        self.steps: list[Step] = []
        self.ran: set[ir.Operation] = set()

    def plan(self, arch: str) -> Plan:
        tensors = [value for value in self.function.arguments if isinstance(value.type, ir.RankedTensorType)]
        others = [value for value in self.function.arguments if not isinstance(value.type, ir.RankedTensorType)]
        scalars = list(map(_scalar, others))
        scalars += [Scalar(name, "i64", value) for name, value in signature.derived(self.function).items()]
        arguments = tuple(self._add(value, f"arg{index}") for index, value in enumerate(tensors))
        for op in self.ops:
            if op.name == "rock.launch":
                self.steps.append(read_launch(op, self.kernels, *self._launch_buffers(op)))
        returned = list(self.ops[-1].operands)
        results: list[int] = []
        for value, index in zip(returned, self._materialise(returned), strict=True):
            if index in arguments or index in self.constants or index in results:
                self.buffers.append(self.buffers[index])
                self.steps.append(Copy(index, len(self.buffers) - 1))
                index = len(self.buffers) - 1
            self.buffers[index] = _buffer(value, f"result{len(results)}")
            results.append(index)
        for kind, indices in (("arg", arguments), ("res", results)):
            for number, index in enumerate(indices):
                self._mark_unsigned(index, signature.entry(self.function, kind, number))
        return Plan(
            name=self.function.name.value,
            arch=arch,
            buffers=tuple(self.buffers),
            arguments=arguments,
            results=tuple(results),
            steps=tuple(self.steps),
            constants=tuple(self.constants.items()),
            scalars=tuple(scalars),
            requirements=signature.requirements(self.function),
        )

    def _mark_unsigned(self, index: int, entry: dict[str, Any]) -> None:
        """TOSA's integers are signless, so the signature says which of them a caller holds in unsigned arrays."""
        buffer = self.buffers[index]
        if "unsigned" in entry and f"u{buffer.dtype}" in DTYPES:
            self.buffers[index] = replace(buffer, dtype=f"u{buffer.dtype}")

    def _launch_buffers(self, op: ir.Operation) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The inputs and the outputs."""
        inputs = self._materialise(op.opview.inputs)
        updates = op.attributes["updates"].value if "updates" in op.attributes else 0
        results, read, fresh = op.opview.outputs, len(inputs) - updates, len(op.opview.outputs) - updates
        inputs = inputs[:read] + tuple(self._writable(op, value) for value in op.opview.inputs[read:])
        self.buffer_of.update(zip(results[fresh:], inputs[read:], strict=True))
        outputs = tuple(self._add(value, "workspace") for value in results[:fresh])
        for index, size in zip(outputs, op.attributes.get("workspaceSizes", ()), strict=False):
            self.buffers[index] = replace(self.buffers[index], shape=(signature.plain(size),))
        return inputs[:read], outputs + inputs[read:]

    def _writable(self, op: ir.Operation, value: ir.Value) -> int:
        """The buffer of a value that a launch updates, or a copy if anyone else needs the old contents."""
        root = self._root(value)
        index = self.buffer_of[root]
        later = [
            user
            for user in self._readers(root)
            if user.name != "rock.launch" or self.position[user] >= self.position[op]
        ]
        if later == [op] and root in self.producer and index not in self.constants:
            return index
        self.buffers.append(replace(self.buffers[index], name=f"workspace{len(self.buffers)}"))
        self.steps.append(Copy(index, len(self.buffers) - 1))
        return len(self.buffers) - 1

    def _readers(self, value: ir.Value) -> Iterator[ir.Operation]:
        """Once for each use."""
        for user in self.users.get(value, ()):
            if user.name in RESHAPES or user.name == BUNDLE:
                yield from (reader for result in user.results for reader in self._readers(result))
            else:
                yield user

    def _add(self, value: ir.Value, name: str) -> int:
        self.buffer_of[value] = len(self.buffers)
        self.buffers.append(_buffer(value, name if name.startswith("arg") else f"{name}{len(self.buffers)}"))
        return self.buffer_of[value]

    def _root(self, value: ir.Value) -> ir.Value:
        """The value whose memory this one shares."""
        while value not in self.buffer_of and self.producer[value].name in RESHAPES:
            value = self.producer[value].operands[0]
        return value

    def _materialise(self, values: list[ir.Value]) -> tuple[int, ...]:
        roots = [self._root(value) for value in values]
        missing = [root for root in dict.fromkeys(roots) if root not in self.buffer_of]
        if foldable := [value for value in missing if self._is_foldable(value)]:
            self._fold(foldable)
        if missing := [value for value in missing if value not in self.buffer_of]:
            self._run_on_host(missing)
        return tuple(self.buffer_of[root] for root in roots)

    def _is_foldable(self, value: ir.Value) -> bool:
        modules.require_buffer_type(value.type, f"{modules.describe_location(value.location)}a value")
        is_small = prod(value.type.shape) <= MAX_FOLDED_ELEMENTS
        return value not in self.varying and (is_small or self.producer[value].name in _CONSTANTS)

    def _slice(self, wanted: list[ir.Value]) -> tuple[list[ir.Operation], list[ir.Value]]:
        """The ops that compute `wanted`, in order, and the buffers that they start from."""
        ops: set[ir.Operation] = set()
        inputs: dict[ir.Value, None] = {}
        pending = list(wanted)
        while pending:
            value = pending.pop()
            if value in self.buffer_of and value in self.varying:
                inputs[value] = None
            elif (op := self.producer[value]) not in ops:
                ops.add(op)
                pending += self.uses[op]
        return sorted(ops, key=self.position.__getitem__), list(inputs)

    def _fold(self, values: list[ir.Value]) -> None:
        contents = {value: literal_bytes(value) for value in values}
        if computed := [value for value in values if contents[value] is None]:
            contents |= zip(
                computed, (own.tobytes() for own in evaluate(self._slice(computed)[0], computed)), strict=True
            )
        self.constants |= {self._add(value, "constant"): data or b"" for value, data in contents.items()}

    def _run_on_host(self, wanted: list[ir.Value]) -> None:
        ops, inputs = self._slice(wanted)
        self.ran.update(ops)
        # What later steps use is kept too, or each layer of a model would compute all the layers before it again.
        shared = [
            value
            for op in ops
            for value in op.results
            if value in self.varying
            and value not in self.buffer_of
            and op.name not in RESHAPES
            and self._is_needed_later(value)
            and isinstance(value.type, ir.RankedTensorType)
            and value.type.has_static_shape
        ]
        outputs = list(dict.fromkeys(wanted + shared))
        module = outline(ops, inputs, outputs)
        sources = tuple(self.buffer_of[value] for value in inputs)
        self.steps.append(HostStep(str(module), sources, tuple(self._add(value, "host") for value in outputs)))

    def _is_needed_later(self, value: ir.Value) -> bool:
        return any(
            user not in self.ran or (user.name in RESHAPES and self._is_needed_later(user.result))
            for user in self.users.get(value, ())
        )


def read_launch(
    op: ir.Operation, kernels: dict[str, GeneratedKernel], inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> Launch:
    """A rock.launch as plain data. `inputs` and `outputs` number its buffers."""
    name = op.attributes["kernel"].value
    name = name if isinstance(name, str) else name[-1]
    if (generated := kernels.get(name)) is None:
        raise RockgenError(f"{modules.describe_location(op.location)}there is no kernel @{name} to launch")
    given = {attribute: plain_value(op.attributes[attribute]) for attribute in op.attributes}
    if generated.binary.startswith(b"\x7fELF"):
        static_lds = amd_resources(generated.assembly, name)["lds_bytes"]
    else:
        static_lds = ptx_static_shared_bytes(generated.assembly)
    dynamic_lds = given.get("dynamicLdsBytes", 0)
    grid, block = frozen(given["grid"]), tuple(given["block"])
    return Launch(
        Kernel(name, generated.binary, generated.assembly, grid, block, static_lds + dynamic_lds),
        inputs,
        outputs,
        scalars=frozen(given.get("scalars", ())),
        tensor_maps=tuple(_tensor_map(op, fields, inputs + outputs) for fields in given.get("tensorMaps", ())),
        dynamic_lds_bytes=dynamic_lds,
        overlaps_previous="overlapsPrevious" in given,
    )


def _buffer(value: ir.Value, name: str) -> Buffer:
    dtype, entry = dtype_named(str(value.type.element_type)).name, signature.description(value)
    if "shape" in entry:
        layout = entry.get("strides"), entry.get("alignment", 16)
        return Buffer(entry.get("name", name), entry["shape"], dtype, *layout, is_updated="updated" in entry)
    # Kernels read indices one at a time, so a slice of a tensor of lengths will do.
    alignment = {"i32": 4, "i64": 8}.get(dtype, 16)
    return Buffer(name, tuple(value.type.shape), dtype, alignment=alignment, is_updated="updated" in entry)


def _tensor_map(op: ir.Operation, fields: Any, parameters: tuple[int, ...]) -> TensorMap:
    try:
        return TensorMap(
            buffer=parameters[fields["parameter"]],
            offset=frozen(fields.get("offset", 0)),
            dtype=fields["type"],
            sizes=frozen(fields["sizes"]),
            strides=frozen(fields["strides"]),
            box=tuple(fields["box"]),
            swizzle=fields.get("swizzle", 0),
        )
    except (LookupError, TypeError) as error:
        raise RockgenError(f"{modules.describe_location(op.location)}a tensor map is malformed: {error}") from None
