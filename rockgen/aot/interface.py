"""What the header and the source of an embedded program agree on: names, sizes and signatures."""

from __future__ import annotations

import re
from typing import NamedTuple

from rockgen.aot.c_sizes import Sizes
from rockgen.aot.c_syntax import are_identifiers
from rockgen.aot.drivers import DRIVERS
from rockgen.errors import RockgenError
from rockgen.frontends.call import Call
from rockgen.runtime.binding import bind
from rockgen.runtime.plan import HostStep, Plan
from rockgen.version import __version__

WORKSPACE_ALIGNMENT = 16
_OWN_NAMES = "program workspace stream sizes measure n at grid block arguments parameters maps values box tried"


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
        self.plan, self.name, self.macro, self.call = plan, name, name.upper(), call
        self.driver = DRIVERS[plan.vendor]
        self.sizes = Sizes(plan)
        self.is_dynamic = bool(self.sizes.scalars)
        # The numbers of NAME_launch, which a dynamic program has only if flags gave it sizes.
        self.fixed = None if self.is_dynamic else bind(plan, [], {})
        if call is not None:
            self.fixed = bind(plan, call.inputs + call.outputs, call.scalars)
        self.binaries = list(dict.fromkeys(launch.kernel.binary for launch in plan.launches))
        self.parameters = _parameters(plan)
        self.banner = f"/* Written by rockgen {__version__} for {plan.arch}. Do not edit. */"

    def launch_signature(self, takes_sizes: bool) -> str:
        pointers = [f"{'' if item.is_result else 'const '}void *{item.name}" for item in self.parameters]
        leading = [f"const {self.name}_program *program", *[self.sizes_parameter] * takes_sizes]
        listed = ",\n    ".join([*leading, *pointers, "void *workspace", f"{self.driver.stream} stream"])
        return f"{self.driver.status} {self.name}_launch{'_sized' * takes_sizes}(\n    {listed})"

    def signature(self, verb: str) -> str:
        return f"{self.driver.status} {self.name}_{verb}({self.name}_program *program)"

    @property
    def sizes_parameter(self) -> str:
        return f"const {self.name}_sizes *sizes"

    @property
    def check_signature(self) -> str:
        return f"const char *{self.name}_check_sizes({self.sizes_parameter})"

    @property
    def workspace_signature(self) -> str:
        return f"{self.driver.status} {self.name}_workspace_bytes({self.sizes_parameter}, size_t *bytes)"

    @property
    def strides_signature(self) -> str:
        return f"void {self.name}_dense_strides({self.name}_sizes *sizes)"


def _check_plan(plan: Plan) -> None:
    if any(isinstance(step, HostStep) for step in plan.steps):
        ops = ", ".join(dict.fromkeys(map(str, plan.report.get("host_ops", ()))))
        raise RockgenError(f"{plan.name} has ops outside its kernels ({ops}), which only Python can run")
    if not plan.launches:
        raise RockgenError(f"{plan.name} computes nothing, so there is no kernel to embed")


def _parameters(plan: Plan) -> list[Parameter]:
    indices = plan.parameters
    names = [plan.buffers[index].name.replace(".", "_") for index in indices]  # As in past_key_values.0.key.
    if not are_identifiers(names, _OWN_NAMES.split()) or not all(map(str.islower, names)):
        names = [f"arg{place}" for place in range(len(plan.arguments))]
        names += [f"result{place}" for place in range(len(plan.results))]
    return [Parameter(name, index, index in plan.results) for name, index in zip(names, indices, strict=True)]
