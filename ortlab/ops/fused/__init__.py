"""The kernels that `fuse` uses for costly operators.

Each subpackage has a `pattern` that matches nodes, a `template` that describes a match and
generates an op for it, and the Python functions that the op's kernel calls.
"""
