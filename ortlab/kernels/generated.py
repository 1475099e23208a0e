"""Python kernels whose source the loop generator or a template wrote."""

import hashlib
import linecache
import math
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.specialization import CallSignature, Specialization
from ortlab.errors import CompileError
from ortlab.kernels.python_kernel import PythonKernel
from ortlab.schema.signature import Signature

TileSizes = dict[str, tuple[int, ...]]


class GeneratedKernel(PythonKernel):
    """The last function in `source` is the kernel, and one named `setup` is its setup."""

    def __init__(
        self,
        source: str,
        signature: Signature,
        tile: TileSizes | None = None,
        over: tuple[str, ...] = (),
    ) -> None:
        filename = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        namespace: dict[str, Any] = {"__name__": "generated", "math": math, "np": np}
        exec(compile(source, filename, "exec"), namespace)
        *_, function = namespace.values()
        setup = namespace.get("setup")
        super().__init__(function, signature, over=over, tile=tile, setup=setup)
        self.source = source
        self.parameters = replace(self.parameters, writes_all_outputs=True)


class TracedKernel(GeneratedKernel):
    """Traced from a reference implementation, and retraced when a captured value changes."""

    def __init__(self, reference: FunctionType, signature: Signature) -> None:
        self.reference = reference
        self._trace_error: str | None = None
        source, self._traced_tile = _trace_reference(reference, signature)
        super().__init__(source, signature, self._traced_tile)
        # After the trace, so that the function's own side effects do not count as changes.
        self._reference_captures = Captures(reference, contents=True)

    def invalidate_if_stale(self, *, thorough: bool) -> bool:
        previous = self._reference_captures
        if not thorough and not previous.is_rebound():
            return False
        current = previous.recapture()
        # Only another trace can show a change within an opaque value.
        if previous.is_equivalent_to(current) and not (thorough and current.has_opaque_values):
            self._reference_captures = current
            return False
        signature, source, trace_error = self.convention.signature, self.source, None
        try:
            source, self._traced_tile = _trace_reference(self.reference, signature)
        except CompileError as error:
            trace_error = f"a captured value has changed, and now ortlab {error}"
        has_changed = (source, trace_error) != (self.source, self._trace_error)
        if has_changed:
            super().__init__(source, signature, self._traced_tile)
            self._trace_error = trace_error
            self.generation += 1
        self._reference_captures = current.recapture()
        return has_changed

    def _specialize(self, call_signature: CallSignature, state: Any) -> Specialization:
        """Sessions and `export` both call this before a build, so neither uses outdated source."""
        if self._trace_error:
            raise CompileError(self._trace_error)
        return super()._specialize(call_signature, state)


def _trace_reference(reference: FunctionType, signature: Signature) -> tuple[str, TileSizes]:
    from ortlab.compiler.frontend.numpy.numpy_frontend import generate_kernel_source

    return generate_kernel_source(reference, signature)
