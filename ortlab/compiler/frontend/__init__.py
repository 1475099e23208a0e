"""Front ends: ONNX nodes, traced NumPy, and Python through numba."""
