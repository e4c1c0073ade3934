"""What a program's header and source agree on: names, sizes and signatures."""

from __future__ import annotations

import re
from typing import NamedTuple

from rockgen.aot.drivers import DRIVERS
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.runtime.binding import Binding, bind
from rockgen.runtime.plan import HostStep, Plan
from rockgen.version import __version__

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
