"""The source of an embedded program. It holds the code and constants as arrays, and makes the runtime's launches."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from rockgen.aot.c_syntax import SCALAR_TYPES, array, block, braced, string
from rockgen.aot.interface import WORKSPACE_ALIGNMENT, Interface
from rockgen.core.extents import highest, lowest
from rockgen.runtime.binding import LaunchNumbers
from rockgen.runtime.plan import Copy, Launch


def source_text(interface: Interface) -> str:
    driver = interface.driver
    functions = [_unload(interface), _load(interface), *_launching(interface)]
    helpers = [text for name, text in driver.helpers.items() if any(f"{name}(" in body for body in functions)]
    arrays = [array(f"code{number}", binary) for number, binary in enumerate(interface.binaries)]
    arrays += [array(f"constant{number}", data) for number, (_, data) in enumerate(interface.plan.constants)]
    prologue = f"""{interface.banner}
#include "{interface.name}.h"

#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the arrays below are for a little-endian host"
#endif

#define TRY(call)                   \\
  do {{                              \\
    {driver.status} tried = (call); \\
    if (tried) return tried;        \\
  }} while (0)"""
    return "\n\n".join([prologue, *arrays, *helpers, *functions]) + "\n"


def _unload(interface: Interface) -> str:
    driver = interface.driver
    held = [("unloadModule", f"program->modules[{number}]") for number in range(len(interface.binaries))]
    held += [("freeBytes", f"program->constants[{number}]") for number in range(len(interface.plan.constants))]
    return block(
        interface.signature("unload"),
        [
            f"{driver.status} status = {driver.success}, last;",
            f"if (!program) return {driver.invalid};",
            *(f"if ({field} && (last = {release}({field}))) status = last;" for release, field in held),
            "memset(program, 0, sizeof *program);",
            "return status;",
        ],
    )


def _load(interface: Interface) -> str:
    name, driver, plan = interface.name, interface.driver, interface.plan
    steps = [f"loadModule(&program->modules[{number}], code{number})" for number in range(len(interface.binaries))]
    for number, launch in enumerate(plan.launches):
        module = f"program->modules[{interface.binaries.index(launch.kernel.binary)}]"
        shared = f", {launch.dynamic_lds_bytes}" if plan.vendor == "nvidia" else ""
        steps.append(f"findKernel(&program->kernels[{number}], {module}, {string(launch.kernel.name)}{shared})")
    for number, (_, data) in enumerate(plan.constants):
        steps.append(f"uploadBytes(&program->constants[{number}], constant{number}, {max(len(data), 1)}u)")
    return block(
        interface.signature("load"),
        [
            f"{driver.status} status = {driver.success};",
            f"if (!program) return {driver.invalid};",
            "memset(program, 0, sizeof *program);",
            *(f"if (!status) status = {step};" for step in steps),
            f"if (status) (void){name}_unload(program);",
            "return status;",
        ],
    )


def _launching(interface: Interface) -> list[str]:
    """The functions that launch and that take sizes."""
    name, driver, sizes = interface.name, interface.driver, interface.sizes
    statements = list(_launches(interface))
    if not interface.is_dynamic:
        return [block(interface.launch_signature(False), statements)]
    workspace_bytes = sizes.spell(sizes.binding.workspace_bytes)
    numbers, refusal = f"int64_t n[{sizes.count}];", f"return {driver.invalid};"
    functions = [
        block(f"static const char *measure({interface.sizes_parameter}, int64_t *n)", sizes.measuring()),
        block(interface.check_signature, [numbers, "return measure(sizes, n);"]),
        block(
            interface.workspace_signature,
            [
                numbers,
                f"if (!bytes || measure(sizes, n)) {refusal}",
                f"*bytes = (size_t){workspace_bytes};",
                f"return {driver.success};",
            ],
        ),
        block(interface.launch_signature(True), [numbers, f"if (measure(sizes, n)) {refusal}", *statements]),
    ]
    if interface.call is None:
        return functions
    arguments = ", ".join(item.name for item in interface.parameters)
    at_fixed_sizes = [
        f"static const {name}_sizes sizes = {interface.macro}_SIZES;",
        f"return {name}_launch_sized(program, &sizes, {arguments}, workspace, stream);",
    ]
    strides = block(interface.strides_signature, ["if (!sizes) return;", *sizes.dense_strides(interface.call)])
    return [*functions, strides, block(interface.launch_signature(False), at_fixed_sizes)]


def _launches(interface: Interface) -> Iterator[str]:
    plan, driver, binding, spell = interface.plan, interface.driver, interface.sizes.binding, interface.sizes.spell
    addresses = {item.buffer: f"(uintptr_t){item.name}" for item in interface.parameters}
    addresses |= {index: f"(uintptr_t)program->constants[{number}]" for number, (index, _) in enumerate(plan.constants)}
    for index, offset in zip(plan.workspaces, binding.workspace_offsets, strict=True):
        addresses[index] = f"(uintptr_t)workspace + (uint64_t){spell(offset)}"
    needed = [
        (item.name, plan.buffers[item.buffer].alignment, binding.nbytes[item.buffer]) for item in interface.parameters
    ]
    needed.append(("workspace", WORKSPACE_ALIGNMENT, binding.workspace_bytes))
    yield f"uint64_t at[{len(plan.buffers)}];"
    yield f"if (!program || !program->modules[0]) return {driver.invalid};"
    for name, alignment, nbytes in needed:
        is_wrong = f"!{name} || (uintptr_t){name} % {alignment}"
        is_wrong = is_wrong if lowest(nbytes) > 0 else f"{spell(nbytes)} > 0 && ({is_wrong})"
        yield f"if ({is_wrong}) return {driver.invalid};" if highest(nbytes) else f"(void){name};"
    yield from (f"at[{index}] = {address};" for index, address in sorted(addresses.items()))
    kernels = iter(range(len(plan.launches)))
    for step, numbers in zip(plan.steps, binding.launches, strict=True):
        if isinstance(step, Copy):
            sides = f"at[{step.destination}], at[{step.source}]"
            yield f"TRY(copyBytes({sides}, (size_t){spell(binding.nbytes[step.source])}, stream));"
        elif isinstance(step, Launch):
            kernel = f"program->kernels[{next(kernels)}]"
            if numbers is not None and 0 not in numbers.grid:
                is_needed = " && ".join(f"{spell(count)} > 0" for count in numbers.grid if lowest(count) <= 0)
                yield block(is_needed and f"if ({is_needed})", _kernel_launch(interface, kernel, step, numbers))
    yield f"return {driver.success};"


def _kernel_launch(interface: Interface, kernel: str, launch: Launch, numbers: LaunchNumbers) -> Iterator[str]:
    def cast(type_: str, *values: object) -> list[str]:
        return [f"({type_}){interface.sizes.spell(value)}" for value in values]

    yield f"const unsigned grid[] = {braced(cast('unsigned', *numbers.grid))}, block[] = {braced(launch.kernel.block)};"
    values = [f"at[{index}]" for index in launch.inputs + launch.outputs]
    types = ["uint64_t"] * len(values)
    for (dtype, _), value in zip(launch.scalars, numbers.scalars, strict=True):
        types.append(SCALAR_TYPES[dtype])
        values += cast(types[-1], value)
    members = " ".join(f"{type_} p{place};" for place, type_ in enumerate(types))
    yield f"struct {{ {members} }} arguments = {braced(values)};"
    call = f"{kernel}, grid, block, {launch.dynamic_lds_bytes}"
    if interface.plan.vendor == "amd":
        yield f"TRY(launchKernel({call}, &arguments, {struct.calcsize(''.join(launch.parameter_formats))}, stream));"
        return
    if count := len(launch.tensor_maps):
        # cuda.h asks for a map's alignment only from C11 on.
        yield f"unsigned char values[{count + 1} * sizeof(CUtensorMap)];"
        yield "CUtensorMap *maps = (CUtensorMap *)(((uintptr_t)values + 127) / 128 * 128);"
    parameters = [f"&arguments.p{place}" for place in range(len(values))] + [f"&maps[{at}]" for at in range(count)]
    yield f"void *parameters[] = {braced(parameters)};"
    for place, (spec, (offset, sizes, strides)) in enumerate(zip(launch.tensor_maps, numbers.tensor_maps, strict=True)):
        address = f"at[{spec.buffer}] + {cast('uint64_t', offset)[0]}"
        yield block(
            "",
            [
                f"const cuuint64_t extents[] = {braced(cast('cuuint64_t', *sizes))};",
                f"const cuuint64_t strides[] = {braced(cast('cuuint64_t', *strides or [0]))};",
                f"static const cuuint32_t box[] = {braced(spec.box)};",
                f"TRY(encodeMap(&maps[{place}], {spec.cuda_type}, {len(sizes)}, {address}, extents, strides,",
                f"              box, {spec.cuda_swizzle}));",
            ],
        )
    yield f"TRY(launchKernel({call}, {launch.overlaps_previous:d}, parameters, stream));"
