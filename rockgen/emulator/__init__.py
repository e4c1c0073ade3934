"""Runs AMDGPU assembly on the host, checks it for memory and synchronisation faults, and counts its work."""

from rockgen.emulator import census
from rockgen.emulator.decoded_kernel import Counters, DecodedKernel, decode
from rockgen.emulator.faults import EmulatorError, SanitizerError
from rockgen.emulator.memory import Memory

__all__ = ["Counters", "DecodedKernel", "EmulatorError", "Memory", "SanitizerError", "census", "decode"]
