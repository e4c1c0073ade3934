"""The GEMM's kernels: which tile a workgroup takes, its two main loops, and the epilogue."""
