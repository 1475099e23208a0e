"""The lazy loader of `ortlab.ops`: the only reference from a lower layer to that package.

A model selects a row of the fixed table by op type, so it cannot name a module to import.
"""

import importlib
from typing import Any

LIBRARY_DOMAIN = "ortlab.ops"

# The module under `ortlab.ops` that defines each name. Importing one builds its kernels.
LIBRARY_MODULES = {
    "Inverse": "linalg.inverse",
    "Solve": "linalg.solve",
    "TriangularSolve": "linalg.triangular_solve",
    "Cholesky": "linalg.cholesky",
    "Qr": "linalg.qr",
    "Eigh": "linalg.eigh",
    "Svd": "linalg.svd",
    "Pinv": "linalg.pinv",
    "Lstsq": "linalg.lstsq",
    "Slogdet": "linalg.slogdet",
    "CumMax": "scans.extrema",
    "CumMin": "scans.extrema",
    "CumProd": "scans.cumprod",
    "Median": "scans.selection",
    "KthValue": "scans.selection",
    "SearchSorted": "scans.searchsorted",
    "SelectiveScan": "scans.selective_scan",
    "Lgamma": "special.lgamma",
    "Erfinv": "special.erfinv",
    "Cdist": "vision.cdist",
    "RotatedIou": "vision.rotated_iou",
    "RotatedNms": "vision.rotated_nms",
    "FarthestPoints": "vision.farthest_points",
    "DeformableAttention": "vision.deformable_attention",
    "DeformConv2d": "vision.deform_conv2d",
    "ModulatedDeformConv2d": "vision.modulated_deform_conv2d",
}


def load_library_member(name: str) -> Any:
    """Import the module that defines `name`, and return that object. None if it is not listed."""
    if name not in LIBRARY_MODULES:
        return None
    module = importlib.import_module(f"ortlab.ops.{LIBRARY_MODULES[name]}")
    return getattr(module, name, None)  # Absent while this thread is still importing the module.


# The packages under `ortlab.ops.fused`, in the order in which they claim a graph's nodes.
TEMPLATE_KINDS = (
    "attention",
    "matmul",
    "convolution",
    "fourier",
    "indexed",
)


def load_template_class(kind: str) -> Any:
    """Raises `KeyError` if `kind` is not listed."""
    if kind not in TEMPLATE_KINDS:
        raise KeyError(kind)
    return importlib.import_module(f"ortlab.ops.fused.{kind}.template").TEMPLATE_CLASS


def load_pattern_matchers() -> list[Any]:
    modules = (f"ortlab.ops.fused.{kind}.pattern" for kind in TEMPLATE_KINDS)
    return [importlib.import_module(module).match_pattern for module in modules]
