"""Comparing kernels and models with a reference."""
