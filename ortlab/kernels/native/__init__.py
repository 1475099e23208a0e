"""C and C++ kernels."""

from ortlab.kernels.native.kernel import NativeKernel

__all__ = ["NativeKernel"]
