"""Ready-made ops that ONNX lacks, in the domain `ortlab.ops`. Each is loaded on first use.

Each is an ordinary `Op` with a NumPy reference and a compiled Python kernel.
"""

from ortlab.api.op import Op
from ortlab.registry.library import LIBRARY_MODULES, load_library_member


def __getattr__(name: str) -> Op:
    if name not in LIBRARY_MODULES:
        raise AttributeError(f"ortlab.ops has no op {name!r}; it has: {', '.join(__dir__())}")
    return load_library_member(name)


def __dir__() -> list[str]:
    return sorted(LIBRARY_MODULES)
