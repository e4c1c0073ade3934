"""What is behind `rockgen -pv`: input data, float64 references and the comparison.

`problems` checks a Problem's program and needs no MLIR. `graphs` checks the program of any TOSA graph.
"""
