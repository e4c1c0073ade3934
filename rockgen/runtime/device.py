"""The one interface that CUDA and HIP stand behind. Addresses and streams are plain integers."""

from __future__ import annotations

import ctypes
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from rockgen.errors import RockgenError
from rockgen.runtime.plan import Launch, TensorMap

_MODULES = {"nvidia": "rockgen.runtime.cuda", "amd": "rockgen.runtime.hip"}

LoadedKernel = Callable[[Sequence[int], int, bytes], None]
"""Takes the grid, the stream and the parameters, packed by the launch's `parameter_layout`."""


class DeviceError(RockgenError):
    """The GPU's driver refused a call, or there is no driver."""


class Device(ABC):
    """One GPU. It must be the calling thread's current one: see `current`, or `enter` where time counts."""

    vendor: str
    index: int
    name: str
    arch: str
    compute_units: int
    clock_mhz: int
    """The highest."""
    chiplets: int | None = None
    """Where the driver tells."""

    def __init__(self) -> None:
        self._uploaded: dict[bytes, int] = {}

    def runs(self, arch: str) -> bool:
        """Whether it can load the code of this target."""
        return arch == self.arch

    @abstractmethod
    def driver_version(self) -> str: ...

    @abstractmethod
    def enter(self) -> int | None:
        """Makes the device current. If it was not, returns what `leave` needs to undo that."""

    @abstractmethod
    def leave(self, previous: int) -> None: ...

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self.enter()
        try:
            yield
        finally:
            if previous is not None:
                self.leave(previous)

    @abstractmethod
    def load(self, launch: Launch) -> LoadedKernel:
        """Code is never unloaded: a captured graph may outlive its program."""

    @abstractmethod
    def allocate(self, nbytes: int, stream: int) -> int:
        """In stream order, as is `free`."""

    @abstractmethod
    def free(self, address: int, stream: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        """Either side may be host memory."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    @abstractmethod
    def order(self, first: int, then: int) -> None:
        """Makes stream `then` wait for the work that is now in stream `first`."""

    @abstractmethod
    def _upload(self, data: bytes) -> int:
        """Copies to new memory, on a stream of its own, and waits for that."""

    def constant(self, data: bytes) -> int:
        """The address of a copy of `data`, which like code stays for the life of the process."""
        if data not in self._uploaded:
            self._uploaded[data] = self._upload(data) if data else 0
        return self._uploaded[data]

    def tensor_map_encoder(self, spec: TensorMap) -> Callable[[int, bytes], bytes]:
        """The function takes the address, and the sizes and then the strides as 64-bit integers."""
        raise DeviceError(f"{self.name} has no tensor maps")


@cache
def get_device(vendor: str, index: int) -> Device:
    return _runtime(vendor).open_device(index)


def current_device(vendor: str) -> Device:
    return get_device(vendor, _runtime(vendor).current_index())


def find_device(vendor: str | None = None) -> Device | None:
    """The current GPU, if there is one that has its driver and its bindings."""
    for candidate in [vendor] if vendor else _MODULES:
        if _is_usable(candidate):
            return current_device(candidate)
    return None


@cache
def _is_usable(vendor: str) -> bool:
    try:
        if vendor == "nvidia":
            # Far quicker than importing the bindings to learn that there is no driver.
            ctypes.CDLL("libcuda.so.1")
        current_device(vendor)
    except (OSError, DeviceError):
        return False
    return True


def _runtime(vendor: str) -> Any:
    try:
        return importlib.import_module(_MODULES[vendor])
    except ImportError as error:  # HIP is called without bindings.
        raise DeviceError(f"running on this GPU needs cuda-bindings, which did not import: {error}") from None
