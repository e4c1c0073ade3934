"""What tests need to run on a GPU, or to compile for one that is elsewhere."""

import pytest

from rockgen.passes.targets import lookup
from rockgen.runtime.device import find_device

ARCH = "sm_90a"


def arch_param(name):
    """A value for a test's `arch`, which carries the `gpu` mark if it has no emulator."""
    return pytest.param(name, marks=[pytest.mark.gpu] if lookup(name).vendor == "nvidia" else [], id=name)


def require():
    """Skips the rest of the test without the GPU. Compile before this call, so that --compile-ahead sees it."""
    device = find_device("nvidia")
    if device is None or device.arch != ARCH:
        pytest.skip(f"needs an {ARCH} GPU; this machine has {device.name if device else 'no NVIDIA GPU'}")
    return device


def cuda_torch():
    """torch, where it can use the GPU. Compile before this call."""
    require()
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch


class Foreign:
    """An array of some library that has nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
