"""A cycle model of one compute unit that runs a kernel's main loop. Its cycles are modelled, and are no time."""

from rockgen.emulator.cycles.loop_profile import LoopProfile, profile_loop

__all__ = ["LoopProfile", "profile_loop"]
