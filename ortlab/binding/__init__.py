"""The only package that uses cffi and ONNX Runtime's C API.

The C runtime in `runtime/` does the per-call work. These modules are its Python host: they fill in
its descriptors and implement its hooks.
"""

from ortlab.binding import hooks
from ortlab.binding.domains import Domain, get_domain
from ortlab.binding.failures import get_original_exception
from ortlab.binding.ffi import KERNEL_HEADER, LIBRARY_PATH, get_symbol_address, recheck_signals
from ortlab.binding.interrupts import defer_interrupts
from ortlab.binding.nodes import BoundOpDescriptor, Node, PendingCall, SessionOverrides
from ortlab.binding.numpy_call import NumpyCall
from ortlab.binding.plans import ExecutionPlan, GuardPageConfig, KernelFault, LoopMode
from ortlab.binding.recorder import BatchRecorder
from ortlab.binding.shape_functions import compute_output_shapes
from ortlab.schema.domains import PRIVATE_SEPARATOR

hooks.install_hooks()

__all__ = [
    "KERNEL_HEADER",
    "LIBRARY_PATH",
    "PRIVATE_SEPARATOR",
    "BatchRecorder",
    "BoundOpDescriptor",
    "Domain",
    "ExecutionPlan",
    "GuardPageConfig",
    "KernelFault",
    "LoopMode",
    "Node",
    "NumpyCall",
    "PendingCall",
    "SessionOverrides",
    "compute_output_shapes",
    "defer_interrupts",
    "get_domain",
    "get_original_exception",
    "get_symbol_address",
    "recheck_signals",
]
