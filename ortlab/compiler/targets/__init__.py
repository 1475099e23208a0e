"""Code generation targets. Importing this package does not load llvmlite."""

from ortlab.compiler.targets.base import CompiledObject, LoadedObject, Target
from ortlab.compiler.targets.cpu import get_host_target

__all__ = ["CompiledObject", "LoadedObject", "Target", "get_host_target"]
