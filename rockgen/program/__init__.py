"""A compiled program. Loading, saving and launching one need neither MLIR nor torch."""

from __future__ import annotations

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rockgen.errors import RockgenError
from rockgen.files import write_atomically
from rockgen.program import saved
from rockgen.runtime.plan import Buffer, Kernel, Plan

if TYPE_CHECKING:
    from rockgen.runtime.launcher import Launcher

__all__ = ["Buffer", "Kernel", "Program", "load"]


class Program:
    """One function, compiled for one target. Get one from `rockgen.compile` or `rockgen.load`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, *inputs: Any, out: Any = None, stream: Any = None, **scalars: float) -> Any:
        """Runs the function: host arrays on the emulator, GPU tensors on their GPU.

        Returns one array or a tuple, of the inputs' kind. `out` gives the arrays to fill, and `stream` a stream other
        than the current one.
        """
        results = self.launcher.call(inputs, out, stream, scalars)
        return results[0] if len(results) == 1 else tuple(results)

    def emulate(self, *inputs: Any, out: Any = None, sanitize: bool = True, **scalars: float) -> tuple[Any, Any]:
        """Runs on the emulator. Returns what a call returns, and the sum of the kernels' counters."""
        from rockgen.runtime.launcher import OnEmulator

        if not self.plan.can_emulate:
            raise RockgenError(f"the emulator runs AMD kernels only, and this program is for {self.arch}")
        emulator = OnEmulator(sanitize=sanitize, hazards=sanitize)
        results = self.launcher.call(inputs, out, None, scalars, emulator)
        return results[0] if len(results) == 1 else tuple(results), emulator.counters

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, saved.encode(self.plan))

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def arch(self) -> str:
        return self.plan.arch

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return tuple(self.plan.buffers[index] for index in self.plan.arguments)

    @property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(self.plan.buffers[index] for index in self.plan.results)

    @property
    def kernels(self) -> list[Kernel]:
        """In launch order."""
        return [launch.kernel for launch in self.plan.launches]

    @cached_property
    def report(self) -> dict[str, Any]:
        """What folded, what each kernel needs, and which ops stayed on the host."""
        report = copy.deepcopy(self.plan.report)
        if self.plan.vendor == "nvidia":
            # ptxas takes longer than the compiler, so it runs only for those who ask.
            from rockgen.program.resources import ptxas_resources

            for entry, kernel in zip(report.get("kernels", ()), self.kernels, strict=False):
                entry.update(ptxas_resources(kernel.assembly, kernel.name, self.arch))
        return report

    @cached_property
    def launcher(self) -> Launcher:
        from rockgen.runtime.launcher import Launcher

        return Launcher(self.plan)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or another process, gets the plan without what is loaded on this one's GPUs."""
        return Program, (self.plan,)

    def __repr__(self) -> str:
        def spell(buffers: tuple[Buffer, ...]) -> str:
            return ", ".join(f"{buffer.name}: {buffer.dtype}{list(buffer.shape)}" for buffer in buffers)

        return f"<rockgen.Program {self.name}({spell(self.arguments)}) -> ({spell(self.results)}) for {self.arch}>"


def load(path: str | os.PathLike[str]) -> Program:
    """Opens a file that `Program.save` wrote."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(len(saved.MAGIC))
            if data == saved.MAGIC:
                data += file.read()
    except (OSError, ValueError, TypeError) as error:
        raise RockgenError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return Program(saved.decode(data, str(path)))
