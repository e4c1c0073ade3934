"""What a graph itself asks of the compiler, in rocMLIR's attributes: a chip, its size, and a perf_config.

    func.func @f(...) attributes {arch = "amdgcn-amd-amdhsa:gfx942:xnack-", num_cu = 228} {
      %o = tosa.matmul %probabilities, %v {perf_config = "attn:v2:..."}

The nearest function or module that has an attribute decides.
"""

from __future__ import annotations

import logging
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from rockgen.dialect.operations import BUNDLE, producer
from rockgen.errors import Unsupported
from rockgen.passes.targets import DEFAULT_TARGET, Target, UnknownTarget, lookup

ARCH = ("rock.arch", "arch", "mhal.arch")
NUM_CU = ("rock.num_cu", "num_cu", "numCU")
NUM_CHIPLETS = ("rock.num_chiplets", "num_chiplets")
_PLACEHOLDER = re.compile(r"^\s*$|[#%]")  # As in ##TOKEN_ARCH## and %arch, which a test runner fills in.
_GEMM_CONFIG = re.compile(r"\s*(gemm:|v\d+:|\d+,)")


def target_for(op: Any, arch: str | None, num_cu: int | None = None, num_chiplets: int | None = None) -> Target:
    """The chip to plan `op` for: the caller's choices, then the graph's, then the usual gfx942."""
    try:
        target = lookup(arch or named_arch(op) or DEFAULT_TARGET.name)
    except UnknownTarget as unknown:
        raise Unsupported(str(unknown) + ("" if arch else "; -arch or arch= overrides the graph's choice")) from None
    if is_written_for(op, target):
        num_cu, num_chiplets = num_cu or _count(op, NUM_CU), num_chiplets or _count(op, NUM_CHIPLETS)
    return replace(target, compute_units=num_cu or target.compute_units, chiplets=num_chiplets or target.chiplets)


def target_attributes(target: Target) -> dict[str, Any]:
    return {"arch": target.name, "numChiplets": target.chiplets, "numCU": target.compute_units}


def planned_target(op: Any) -> Target:
    """The one that `target_attributes` recorded on the op."""
    try:
        target = lookup(op.attributes["arch"].value)
    except UnknownTarget as unknown:
        raise Unsupported(str(unknown)) from None
    chiplets, units = op.option("numChiplets", target.chiplets), op.option("numCU", target.compute_units)
    return replace(target, chiplets=chiplets, compute_units=units)


def named_arch(op: Any) -> str | None:
    """As the graph spells it."""
    for _, attribute in _attributes(op, ARCH):
        if not isinstance(attribute, ir.StringAttr):
            return str(attribute)
        if not _PLACEHOLDER.search(attribute.value):
            return attribute.value
    return None


def perf_config_for(op: Any, target: Target) -> str | None:
    """The attention's own perf_config. One that was tuned for another chip does not apply."""
    config = op.option("perfConfig")
    if config and not is_written_for(op, target):
        reason = f"it is for {named_arch(op)}"
    elif config and _GEMM_CONFIG.match(config):
        reason = "it describes a GEMM, not an attention"
    else:
        return config
    logging.getLogger("rockgen").warning("the graph's perf_config %.200s is not used: %s", config, reason)
    return None


def inherit_perf_config(attention: Any, second_product: ir.Operation) -> None:
    """Gives a new attention the perf_config of its second matmul, or else of its first."""
    inputs, pending = set(), deque(attention.operands)
    while pending:
        inputs.add(value := pending.pop())
        if producer(value, "rock.view", "rock.bound", BUNDLE):
            pending += value.owner.operands
    pending += second_product.results
    while pending:
        if (value := pending.popleft()) in inputs or not isinstance(value, ir.OpResult):
            continue
        inputs.add(value)
        config = value.owner.attributes.get("perf_config")
        if isinstance(config, ir.StringAttr) and config.value.strip():
            attention.attributes["perfConfig"] = config
            return
        if not value.owner.operation.name.startswith("rock."):
            pending += value.owner.operands


def is_written_for(op: Any, target: Target) -> bool:
    with suppress(UnknownTarget):
        return lookup(named_arch(op) or target.name).name == target.name
    return False


def _count(op: Any, names: tuple[str, ...]) -> int | None:
    for name, attribute in _attributes(op, names):
        if not isinstance(attribute, ir.IntegerAttr) or not 0 <= attribute.value < 2**31:
            raise Unsupported(f"the attribute {name} must be a positive 32-bit integer, got {attribute}")
        if attribute.value:  # MIGraphX writes 0 where it knows no device.
            return attribute.value
    return None


def _attributes(op: Any, names: tuple[str, ...]) -> list[tuple[str, ir.Attribute]]:
    """Nearest first."""
    found, holder = [], op.operation
    while holder is not None:
        found += [(name, holder.attributes[name]) for name in names if name in holder.attributes]
        holder = holder.parent
    return found
