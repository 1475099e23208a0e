"""`pack_matrix` for compiled code: a kernel, a task or an exported `setup`."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np
from numba.core import errors, types, typing

from ortlab.compiler.frontend.python.array_view import ArrayView, is_real_array
from ortlab.compiler.frontend.python.emit import POINTER, CallSite, call_runtime
from ortlab.compiler.frontend.python.intrinsics import (
    FunctionCompiler,
    InlinedFunctionType,
    IntrinsicType,
)
from ortlab.compiler.packed_matrix import PackedMatrix
from ortlab.compiler.targets.matmul import PACK_SYMBOLS, PANEL_COLUMNS


class _PackMatrixType(InlinedFunctionType):
    """`ortlab.pack_matrix`, whose result type depends on `precision`."""

    def select_function(self, argument_types: Sequence[Any]) -> Any:
        return _select_packing_function(*argument_types)


def _select_packing_function(weight: Any, precision: Any) -> Any:
    """The function for these numba types. `precision` is `none` if the call omits it."""
    if not is_real_array(weight) or weight.ndim != 2:
        raise errors.TypingError(f"`weight` must be a matrix of real numbers, not {weight}")
    name = "float32" if precision == types.none else getattr(precision, "literal_value", None)
    if name not in ("float32", "bfloat16"):
        raise errors.TypingError(
            '`precision` must be "float32" or "bfloat16", as a literal or a `str` attribute'
        )
    return _pack_float32 if name == "float32" else _pack_bfloat16


def _pack_float32(weight: Any, precision: Any = None) -> Any:
    row_count, column_count = weight.shape
    shape = -(-column_count // PANEL_COLUMNS), row_count, PANEL_COLUMNS
    return _fill_panels(weight, np.empty(shape, np.float32))


def _pack_bfloat16(weight: Any, precision: Any = None) -> Any:
    row_count, column_count = weight.shape
    shape = -(-column_count // PANEL_COLUMNS), (row_count + 1) // 2, PANEL_COLUMNS
    return _fill_panels(weight, np.empty(shape, np.uint32))


def _fill_panels(weight: Any, panels: Any) -> Any:
    if weight.shape[1] % PANEL_COLUMNS:
        panels[-1].fill(0)
    _call_packer(weight, panels)
    return PackedMatrix(panels, weight.shape, 0)


def _convert_and_pack(weight: Any, panels: Any) -> None:
    _call_packer(weight.astype(np.float32), panels)


class _PackerType(IntrinsicType):
    """`(weight, panels)`: calls the target's routine."""

    def resolve_call(self, compiler: FunctionCompiler, arguments: Any, keywords: Any) -> Any:
        return typing.signature(types.none, *arguments)

    def emit_call(self, compiler: FunctionCompiler, site: CallSite, callee: Any) -> Any:
        builder, (weight, panels) = site.builder, (ArrayView(site, *x) for x in site.arguments)
        if weight.type.dtype != types.float32:
            function = cast(FunctionType, _convert_and_pack)
            return compiler.emit_call(builder, function, site.arguments)
        symbol = PACK_SYMBOLS["float32" if panels.type.dtype == types.float32 else "bfloat16"]
        source, target = (builder.bitcast(view.data, POINTER) for view in (weight, panels))
        call_runtime(builder, symbol, None, *weight.shape, source, *weight.strides, target)
        return site.context.get_dummy_value()


_call_packer: Any = _PackerType("matrix packing")
PACK_MATRIX = _PackMatrixType(_pack_float32)
