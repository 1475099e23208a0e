"""Fuses elementwise ops, casts and reductions into compiled ops."""
