"""Lowers ONNX nodes to expressions."""
