"""Tensor expressions, loop nests, and their printers."""
