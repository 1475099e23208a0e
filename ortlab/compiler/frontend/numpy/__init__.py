"""Traces a NumPy reference implementation into expressions."""
