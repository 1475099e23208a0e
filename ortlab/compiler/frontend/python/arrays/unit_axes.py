"""Predicts which axes of an array variable have size 1, which numba's types do not record."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import ir, types

from ortlab.compiler.frontend.python.emit import get_item_types
from ortlab.compiler.frontend.python.overload_resolution import get_callee_key

# Their first argument is the shape of the result, or an array of that shape.
_CONSTRUCTORS = {np.empty, np.zeros, np.ones, np.full, np.copy, np.ascontiguousarray}
_CONSTRUCTORS |= {np.empty_like, np.zeros_like, np.ones_like, np.full_like}


def _select_axes(flags: Iterable[bool]) -> frozenset[int]:
    return frozenset(-1 - index for index, flag in enumerate(reversed(list(flags))) if flag)


class UnitAxisPredictor:
    """It sees assignments in program order, so the one before a loop decides for the loop.

    For a tuple, the axes are the indices of its items that are 1.
    """

    def __init__(self, variable_types: Mapping[str, Any]) -> None:
        self._types = variable_types
        self._axes: dict[str, frozenset[int]] = {}

    def get_axes(self, variable: Any) -> frozenset[int]:
        return self._axes.get(variable.name, frozenset())

    def set_axes(self, variable: Any, axes: frozenset[int]) -> None:
        self._axes[variable.name] = self._axes.get(variable.name, axes) & axes

    def predict_indexed_axes(self, array: Any, index_type: Any) -> frozenset[int]:
        """The unit axes of `array[index]`."""
        items, flags = get_item_types(index_type), []
        axis = -self._types[array.name].ndim
        indexed_count = sum(item not in (types.none, types.ellipsis) for item in items)
        remaining_count = -axis - indexed_count
        for item in items if types.ellipsis in items else [*items, types.ellipsis]:
            if item == types.none:
                flags.append(True)
                continue
            count = remaining_count if item == types.ellipsis else 1
            if not isinstance(item, types.Integer):
                flags += [axis + offset in self.get_axes(array) for offset in range(count)]
            axis += count
        return _select_axes(flags)

    def predict_axes(self, value: Any) -> frozenset[int]:
        """The unit axes of the right-hand side of an assignment."""
        if isinstance(value, ir.Var):
            return self.get_axes(value)
        if isinstance(value, ir.Const) and isinstance(value.value, tuple):
            return _select_axes(item == 1 for item in value.value)
        match value.op if isinstance(value, ir.Expr) else None:
            case "build_tuple":
                return self._find_ones(value.items)
            case "getattr" if value.attr != "T":  # `shape`, or a bound method.
                return self.get_axes(value.value)
            case "getitem" | "static_getitem":
                index = value.index if value.op == "getitem" else value.index_var
                if index is not None and isinstance(self._types[value.value.name], types.Array):
                    return self.predict_indexed_axes(value.value, self._types[index.name])
            case "call":
                return self._predict_call(value)
        return frozenset()

    def _predict_call(self, call: Any) -> frozenset[int]:
        key = get_callee_key(self._types[call.func.name])
        if key == "reshape" and len(call.args) > 1:
            return self._find_ones(call.args)
        if call.args and (key == "reshape" or key in _CONSTRUCTORS):
            return self.get_axes(call.args[0])
        return self.get_axes(call.func) if key == "copy" else frozenset()

    def _find_ones(self, variables: Sequence[Any]) -> frozenset[int]:
        return _select_axes(self._types[item.name] == types.literal(1) for item in variables)
