"""Compiles Python kernels to unoptimized LLVM IR with numba.

`entry` generates the function that the runtime calls, and `program` runs type inference
(`typing_context`) and lowering (`lowerer`, `target_context`) for each Python function. To extend:

- Implement a NumPy function in Python in `numpy_overloads`, and select it in `overload_resolution`.
- Fuse an operation on arrays into the loops of `arrays`.
- Wrap numba's implementation of an operation with a guard in `numpy_semantics`.
- Give a new type its own attributes and calls by subclassing `intrinsics.IntrinsicType`.
- Change how tensors reach a kernel in `arguments`.

`linkage` and `parameters` import without numba, which a cached build does not need.
"""
