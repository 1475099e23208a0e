"""The interface between the front end, which emits LLVM IR, and a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# The front end's IR calls `FAIL_IF(condition, message, location_id)`, which the target defines.
FAIL_IF = "ortlab_fail_if"
# An object may import routines with this prefix, which `Target.compile_routine` defines.
ROUTINE_PREFIX = "ortlab_routine_"
# A fast-math flag that has no effect on an addition. It marks the additions of `x.sum()` and other
# library reductions, whose precision the kernel's source does not specify.
LIBRARY_SUM_FLAG = "afn"
# No array escapes from the function of this name, so its allocations may use the stack.
STACK_OWNER = "owner"


class Target(ABC):
    """A back end: it compiles LLVM IR for one kind of processor, and loads the result."""

    @property
    @abstractmethod
    def cache_key(self) -> object:
        """A value whose `repr` differs between targets that generate different code."""

    @property
    def has_bfloat16_products(self) -> bool:
        """Whether matrix products are faster in bfloat16 than in float32."""
        return False

    @abstractmethod
    def generate_reference_counting(self, *, atomic: bool) -> str:
        """Return an LLVM module that defines the reference counting functions of numba's arrays."""

    @abstractmethod
    def compile_modules(self, modules: Sequence[str], *, entry: str, exact: bool) -> CompiledObject:
        """Link and optimize `modules` into position-independent code that exports only `entry`.

        Unless `exact`, reductions may be reassociated, and float32 sums accumulated in float64.
        """

    def compile_routine(self, symbol: str) -> bytes:
        """Return an object that defines `symbol`, an import of `compile_modules`' code."""
        raise NotImplementedError

    @abstractmethod
    def emit_assembly(self, ir: str) -> str:
        """Return the assembly text of the optimized module `ir`."""

    def is_vectorized(self, ir: str) -> bool:
        """Whether the optimized module `ir` works in vector registers, if the target has any."""
        return False

    @abstractmethod
    def get_undefined_symbols(self, object_code: bytes) -> list[str]:
        """Return the sorted names of the symbols that `object_code` imports."""

    @abstractmethod
    def load_object(self, code: bytes, entry: str, symbols: Mapping[str, int]) -> LoadedObject:
        """Link the object `code` against the addresses in `symbols`, then against the process."""


@dataclass(frozen=True)
class CompiledObject:
    """Object code and its optimized LLVM IR. The fields are plain data, so they can be cached."""

    object_code: bytes
    ir: str
    target: Target

    @property
    def vectorised(self) -> bool:
        """Whether the loops that hold the work use vector instructions."""
        return self.target.is_vectorized(self.ir)

    @property
    def assembly(self) -> str:
        """The assembly text, which is emitted on each access."""
        return self.target.emit_assembly(self.ir)


@dataclass(eq=False)
class LoadedObject:
    """An entry point, whose code stays mapped for the lifetime of this object."""

    address: int
