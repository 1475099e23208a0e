"""The CPU back end: from LLVM IR to loaded machine code."""

from ortlab.compiler.targets.cpu.levels import CpuLevel
from ortlab.compiler.targets.cpu.target import CpuTarget, get_host_target

__all__ = ["CpuLevel", "CpuTarget", "get_host_target"]
