"""The header of an embedded program, for C99 and C++11."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rockgen.aot.c_syntax import block, braced
from rockgen.aot.interface import WORKSPACE_ALIGNMENT, Interface, Parameter
from rockgen.errors import require


def header_text(interface: Interface) -> str:
    name, macro, driver, plan = interface.name, interface.macro, interface.driver, interface.plan
    arrays = "\n".join(_array(interface, parameter) for parameter in interface.parameters)
    parts = [_sized(interface)] if interface.is_dynamic else []
    if interface.fixed:
        parts.insert(
            0,
            f"""/* Scratch memory for one launch at a time. It need not be cleared. Aligned to {WORKSPACE_ALIGNMENT}. */
#define {macro}_WORKSPACE_BYTES ((size_t){interface.fixed.workspace_bytes}u)""",
        )
    launches = [interface.launch_signature(False)] * bool(interface.fixed)
    launches += [interface.launch_signature(True)] * interface.is_dynamic
    sizes, declared = "\n\n".join(parts), ";\n".join(launches)
    constants = f"\n  void *constants[{len(plan.constants)}];" if plan.constants else ""
    return f"""{interface.banner}
#ifndef ROCKGEN_{name}_H
#define ROCKGEN_{name}_H

#include <stddef.h>
#include <stdint.h>
{driver.include}

#ifdef __cplusplus
extern "C" {{
#endif

#define {macro}_ARCH "{plan.arch}"

{arrays}

{sizes}

/* The kernels and their constants on one GPU. The fields are private. */
typedef struct {name}_program {{
  {driver.module} modules[{len(interface.binaries)}];
  {driver.function} kernels[{len(plan.launches)}];{constants}
}} {name}_program;

/* Loads them for the current {driver.context}. After a failure nothing stays loaded. */
{interface.signature("load")};

/* Queues the kernels on `stream`, with the same {driver.context} current. It neither allocates nor waits, so it can be
 * captured in a graph. The arrays are in GPU memory, and a result overlaps no other array, unless it
 * updates an argument and has the same address. A null or misaligned pointer gives
 * {driver.invalid}, but an array of 0 bytes may be null. */
{declared};

/* Call it once the launches have finished. A second call does nothing. */
{interface.signature("unload")};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _array(interface: Interface, parameter: Parameter) -> str:
    """A comment with its shape, and its size in bytes where that is fixed."""
    binding, index = interface.sizes.binding, parameter.buffer
    buffer = interface.plan.buffers[index]
    layout = "row-major" if buffer.strides is None else f"strides {_listed(binding.strides[index])}"
    shape = f"{buffer.dtype}{_listed(binding.shapes[index])}"
    comment = f"/* {parameter.name}: {shape}, {layout}, aligned to {buffer.alignment} */"
    if not interface.fixed:
        return comment
    macro = f"{interface.macro}_{parameter.name.upper()}_BYTES"
    return f"{comment}\n#define {macro} ((size_t){interface.fixed.nbytes[index]}u)"


def _listed(extents: Iterable[object]) -> str:
    return f"[{', '.join(map(str, extents))}]"


def _sized(interface: Interface) -> str:
    name, sizes = interface.name, interface.sizes
    text = f"""/* The sizes of one launch. Strides count elements. */
{block(f"typedef struct {name}_sizes", sizes.members())} {name}_sizes;

/* Null if the program takes these sizes, and otherwise a sentence that says why not. */
{interface.check_signature};

/* The scratch memory that one launch of these sizes needs. It need not be cleared. Aligned to {WORKSPACE_ALIGNMENT}. */
{interface.workspace_signature};"""
    if not interface.fixed:
        return text
    values = [interface.fixed.scalars[scalar.name] for scalar in sizes.scalars]
    require(all(map(math.isfinite, values)), "a number among the flags is not finite")
    return f"""{text}

/* Initialises a {name}_sizes to the sizes of the flags. The macros above and {name}_launch are for those. */
#define {interface.macro}_SIZES {braced(f"{value!r}f" if isinstance(value, float) else value for value in values)}

/* Sets the strides from the other sizes: the arrays have no gaps, and their axes are in the order of the flags. */
{interface.strides_signature};"""
