"""Kernel implementations for each language, and the build cache."""
