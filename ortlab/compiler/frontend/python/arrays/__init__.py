"""Compiles NumPy array expressions to fused loops.

`calls`, `constructors` and `einsum` type an operation, and `fusion` builds its lazy `expressions`
while a function is lowered. `loops`, `reductions` and `products` emit the code that evaluates them.
"""
