"""SSA values, control flow and pointers: the language that kernels are written in."""
