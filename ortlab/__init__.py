"""Write, compile and hot-swap ONNX Runtime custom ops in a notebook.

Define an op:   @ortlab.op, with types such as Float; then @MyOp.kernel, or a %%kernel cell
Use an op:      ortlab.ops, a library of the ops that ONNX lacks
Run a model:    Session, or register for an InferenceSession; missing, if it does not load
Edit a model:   load, replace, Region, extract, fuse
Inspect:        show, compare, Session.profile
Deploy:         export; for PyTorch, import ortlab.torch
"""

import os
import sys

# Must be set before ONNX Runtime starts, which the imports below cause.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ortlab import models, ops
from ortlab.api.compare import compare
from ortlab.api.export import export
from ortlab.api.fusion import extract, fuse
from ortlab.api.op import Op, op
from ortlab.api.replace import inline_functions, replace
from ortlab.api.session import Session, missing, register
from ortlab.api.show import show
from ortlab.compiler.subroutine import subroutine
from ortlab.errors import (
    CheckError,
    CompileError,
    ExportError,
    KernelError,
    ModelError,
    OrtlabError,
    SignatureError,
)
from ortlab.graph import load
from ortlab.kernels.matrix_packing import pack_matrix
from ortlab.schema.attributes import DType
from ortlab.schema.tensors import (
    BFloat16,
    Bool,
    Complex64,
    Complex128,
    Float,
    Float4E2M1,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    Float16,
    Float32,
    Float64,
    Int,
    Int4,
    Int8,
    Int16,
    Int32,
    Int64,
    Number,
    Sparse,
    String,
    Tensor,
    UInt4,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
)
from ortlab.transforms.region import Region

__all__ = [
    "BFloat16",
    "Bool",
    "CheckError",
    "CompileError",
    "Complex64",
    "Complex128",
    "DType",
    "ExportError",
    "Float",
    "Float4E2M1",
    "Float8E4M3FN",
    "Float8E4M3FNUZ",
    "Float8E5M2",
    "Float8E5M2FNUZ",
    "Float16",
    "Float32",
    "Float64",
    "Int",
    "Int4",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "KernelError",
    "ModelError",
    "Number",
    "Op",
    "OrtlabError",
    "Region",
    "Session",
    "SignatureError",
    "Sparse",
    "String",
    "Tensor",
    "UInt4",
    "UInt8",
    "UInt16",
    "UInt32",
    "UInt64",
    "compare",
    "export",
    "extract",
    "fuse",
    "inline_functions",
    "load",
    "missing",
    "models",
    "op",
    "ops",
    "pack_matrix",
    "register",
    "replace",
    "show",
    "subroutine",
]


def load_ipython_extension(shell: object) -> None:
    """Add `%%kernel` to a shell that was started after ortlab was imported."""
    from ortlab.lab import jupyter_comm
    from ortlab.magics import install_magics

    install_magics(shell)
    jupyter_comm.install_comm(shell)


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
