"""Reads ONNX models as TOSA. Only `model_file` can be imported without the onnx package."""
