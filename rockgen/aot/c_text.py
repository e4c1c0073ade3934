"""The C of an embedded program.

The header is for C99 and C++11. The source holds the code and constants as arrays, and makes the runtime's launches.
"""

from __future__ import annotations

import re
import struct
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rockgen.aot.drivers import DRIVERS
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.runtime.binding import Binding, LaunchNumbers, bind
from rockgen.runtime.plan import SCALAR_FORMATS, Copy, HostStep, Launch, Plan
from rockgen.version import __version__

_WORDS_PER_LINE = 5
WORKSPACE_ALIGNMENT = 16


class Parameter(NamedTuple):
    """An argument or a result, and its buffer in the plan."""

    name: str
    buffer: int
    is_result: bool


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise RockgenError(f"the name must be a C identifier of at most 200 characters, got {name!r}")


class Interface:
    """What the header and the source agree on: names, sizes and signatures."""

    def __init__(self, plan: Plan, name: str, call: Call | None) -> None:
        check_name(name)
        _check_plan(plan)
        self.plan, self.name, self.macro = plan, name, name.upper()
        self.driver = DRIVERS[plan.vendor]
        self.binding = _bound(plan, call)
        self.binaries = list(dict.fromkeys(launch.kernel.binary for launch in plan.launches))
        self.parameters = _parameters(plan)
        self.banner = f"/* Written by rockgen {__version__} for {plan.arch}. Do not edit. */"

    @property
    def launch_signature(self) -> str:
        pointers = [f"{'' if item.is_result else 'const '}void *{item.name}" for item in self.parameters]
        parameters = [f"const {self.name}_program *program", *pointers, "void *workspace"]
        listed = ",\n    ".join([*parameters, f"{self.driver.stream} stream"])
        return f"{self.driver.status} {self.name}_launch(\n    {listed})"

    def signature(self, verb: str) -> str:
        return f"{self.driver.status} {self.name}_{verb}({self.name}_program *program)"


def _check_plan(plan: Plan) -> None:
    if any(isinstance(step, HostStep) for step in plan.steps):
        ops = ", ".join(dict.fromkeys(map(str, plan.report.get("host_ops", ()))))
        raise RockgenError(
            f"{plan.name} has ops outside its kernels ({ops}), which only Python can run; "
            "cut the graph down to its attentions"
        )
    if not plan.launches:
        raise RockgenError(f"{plan.name} holds no attention, so there is no kernel to embed")


def _bound(plan: Plan, call: Call | None) -> Binding:
    if call is not None:
        return bind(plan, call.inputs + call.outputs, call.scalars)
    if plan.scalars:
        names = ", ".join(scalar.name for scalar in plan.scalars)
        raise RockgenError(f"{plan.name} has sizes that are known only at run time ({names}); give its flags instead")
    return bind(plan, [], {})


def _parameters(plan: Plan) -> list[Parameter]:
    """A saved program may name its buffers anything, so only plain, distinct names are kept."""
    indices = plan.parameters
    names = [plan.buffers[index].name for index in indices]
    taken = {"program", "workspace", "stream", "at", "grid", "block", "parameters", "maps", "words", "values"}
    if len(set(names) - taken) < len(names) or not all(re.fullmatch("[a-z][a-z0-9_]*", name) for name in names):
        names = [f"arg{place}" for place in range(len(plan.arguments))]
        names += [f"result{place}" for place in range(len(plan.results))]
    return [Parameter(name, index, index in plan.results) for name, index in zip(names, indices, strict=True)]


def source_text(interface: Interface) -> str:
    driver = interface.driver
    functions = [_unload(interface), _load(interface), _launch(interface)]
    helpers = [text for name, text in driver.helpers.items() if any(f"{name}(" in body for body in functions)]
    arrays = [_array(f"code{number}", binary) for number, binary in enumerate(interface.binaries)]
    arrays += [_array(f"constant{number}", data) for number, (_, data) in enumerate(interface.plan.constants)]
    prologue = f"""{interface.banner}
#include "{interface.name}.h"

#include <stdint.h>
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


def _array(name: str, data: bytes) -> str:
    """Words compile faster than bytes and are aligned. The padding ends PTX with a zero."""
    words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", data + bytes(8 - len(data) % 8))]
    lines = (",".join(words[start : start + _WORDS_PER_LINE]) for start in range(0, len(words), _WORDS_PER_LINE))
    return f"static const uint64_t {name}[] = {{\n" + ",\n".join(lines) + "};"


def _string(text: str) -> str:
    plain = (chr(byte) if chr(byte) == "_" or bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _block(opening: str, statements: Iterable[str]) -> str:
    return f"{opening} {{\n".lstrip() + textwrap.indent("\n".join(statements), "  ") + "\n}"


def _unload(interface: Interface) -> str:
    driver = interface.driver
    held = [("unloadModule", f"program->modules[{number}]") for number in range(len(interface.binaries))]
    held += [("freeBytes", f"program->constants[{number}]") for number in range(len(interface.plan.constants))]
    return _block(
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
        steps.append(f"findKernel(&program->kernels[{number}], {module}, {_string(launch.kernel.name)}{shared})")
    for number, (_, data) in enumerate(plan.constants):
        steps.append(f"uploadBytes(&program->constants[{number}], constant{number}, {max(len(data), 1)}u)")
    return _block(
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


def _launch(interface: Interface) -> str:
    plan, binding, driver = interface.plan, interface.binding, interface.driver
    addresses = {item.buffer: f"(uintptr_t){item.name}" for item in interface.parameters}
    addresses |= {index: f"(uintptr_t)program->constants[{number}]" for number, (index, _) in enumerate(plan.constants)}
    for index, offset in zip(plan.workspaces, binding.workspace_offsets, strict=True):
        addresses[index] = f"(uintptr_t)workspace + {offset}u"
    needed = [
        (item.name, plan.buffers[item.buffer].alignment, binding.nbytes[item.buffer]) for item in interface.parameters
    ]
    needed.append(("workspace", WORKSPACE_ALIGNMENT, binding.workspace_bytes))
    statements = [
        f"uint64_t at[{len(plan.buffers)}];",
        f"if (!program || !program->modules[0]) return {driver.invalid};",
    ]
    for name, alignment, nbytes in needed:
        check = f"if (!{name} || (uintptr_t){name} % {alignment}) return {driver.invalid};"
        statements.append(check if nbytes else f"(void){name};")
    statements += [f"at[{index}] = {address};" for index, address in sorted(addresses.items())]
    kernels = iter(range(len(plan.launches)))
    for step, numbers in zip(plan.steps, binding.launches, strict=True):
        if isinstance(step, Copy):
            sides = f"at[{step.destination}], at[{step.source}]"
            statements.append(f"TRY(copyBytes({sides}, {binding.nbytes[step.source]}u, stream));")
        elif isinstance(step, Launch):
            kernel = f"program->kernels[{next(kernels)}]"
            if numbers is not None and 0 not in numbers.grid:
                statements.append(_block("", _kernel_launch(plan.vendor, kernel, step, numbers)))
    return _block(interface.launch_signature, [*statements, f"return {driver.success};"])


def _kernel_launch(vendor: str, kernel: str, launch: Launch, numbers: LaunchNumbers) -> Iterator[str]:
    yield f"static const unsigned grid[] = {_braced(numbers.grid)}, block[] = {_braced(launch.kernel.block)};"
    pointers = [f"at[{index}]" for index in launch.inputs + launch.outputs]
    formats = [SCALAR_FORMATS[dtype] for dtype, _ in launch.scalars]
    call = f"{kernel}, grid, block, {launch.dynamic_lds_bytes}"
    if vendor == "amd":
        packed = struct.pack("".join(formats), *numbers.scalars)
        words = [f"{word:#x}" for (word,) in struct.iter_unpack("<Q", packed + bytes(-len(packed) % 8))]
        yield f"uint64_t words[] = {_braced(pointers + words)};"
        yield f"TRY(launchKernel({call}, words, {8 * len(pointers) + len(packed)}, stream));"
        return
    scalars = [struct.pack(*pair) for pair in zip(formats, numbers.scalars, strict=True)]
    values = pointers + [f"{int.from_bytes(scalar, 'little'):#x}" for scalar in scalars]
    yield f"uint64_t words[] = {_braced(values)};"
    if count := len(launch.tensor_maps):
        # cuda.h asks for a map's alignment only from C11 on.
        yield f"unsigned char values[{count + 1} * sizeof(CUtensorMap)];"
        yield "CUtensorMap *maps = (CUtensorMap *)(((uintptr_t)values + 127) / 128 * 128);"
    parameters = [f"&words[{place}]" for place in range(len(values))] + [f"&maps[{place}]" for place in range(count)]
    yield f"void *parameters[] = {_braced(parameters)};"
    for place, (spec, (offset, sizes, strides)) in enumerate(zip(launch.tensor_maps, numbers.tensor_maps, strict=True)):
        address = f"at[{spec.buffer}] + {offset}u"
        yield _block(
            "",
            [
                f"static const cuuint64_t sizes[] = {_braced(sizes)}, strides[] = {_braced(strides or [0])};",
                f"static const cuuint32_t box[] = {_braced(spec.box)};",
                f"TRY(encodeMap(&maps[{place}], {spec.cuda_type}, {len(sizes)}, {address}, sizes, strides,",
                f"              box, {spec.cuda_swizzle}));",
            ],
        )
    yield f"TRY(launchKernel({call}, {launch.overlaps_previous:d}, parameters, stream));"


def header_text(interface: Interface) -> str:
    name, macro, driver, plan = interface.name, interface.macro, interface.driver, interface.plan
    sizes = "\n".join(_size(interface, parameter) for parameter in interface.parameters)
    constants = f"\n  void *constants[{len(plan.constants)}];" if plan.constants else ""
    return f"""{interface.banner}
#ifndef ROCKGEN_{name}_H
#define ROCKGEN_{name}_H

#include <stddef.h>
{driver.include}

#ifdef __cplusplus
extern "C" {{
#endif

#define {macro}_ARCH "{plan.arch}"

{sizes}
/* Scratch memory for one launch at a time. It need not be cleared. Aligned to {WORKSPACE_ALIGNMENT}. */
#define {macro}_WORKSPACE_BYTES ((size_t){interface.binding.workspace_bytes}u)

/* The kernels and their constants on one GPU. The fields are private. */
typedef struct {name}_program {{
  {driver.module} modules[{len(interface.binaries)}];
  {driver.function} kernels[{len(plan.launches)}];{constants}
}} {name}_program;

/* Loads them for the current {driver.context}. After a failure nothing stays loaded. */
{interface.signature("load")};

/* Queues the kernels on `stream`, with the same {driver.context} current. It neither allocates nor waits, so it can be
 * captured in a graph. The arrays are in GPU memory, and a result overlaps no other array, unless it
 * updates an argument and has the same address. A null or misaligned
 * pointer gives {driver.invalid}, but an array of 0 bytes may be null. */
{interface.launch_signature};

/* Call it once the launches have finished. A second call does nothing. */
{interface.signature("unload")};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _size(interface: Interface, parameter: Parameter) -> str:
    binding, buffer = interface.binding, interface.plan.buffers[parameter.buffer]
    layout = "row-major" if buffer.strides is None else f"strides {list(binding.strides[parameter.buffer])}"
    return (
        f"/* {buffer.dtype}{list(binding.shapes[parameter.buffer])}, {layout}, aligned to {buffer.alignment} */\n"
        f"#define {interface.macro}_{parameter.name.upper()}_BYTES ((size_t){binding.nbytes[parameter.buffer]}u)"
    )
