"""What every layer shares: types, expressions, views, masks and the AttentionSpec. It loads neither MLIR nor NumPy."""
