"""The checks that allowed operators lack: without them, some arguments access invalid memory.

`tests/deployment/torch_fuzzing.py` searches for such arguments.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ortlab.errors import ModelError

Arguments = Mapping[str, Any]
Check = Callable[[Arguments], None]

# Kernels narrow sizes to 32 bits, and multiply them without checking for overflow.
_MAX_INTEGER = 2**31 - 1
_MAX_BIN_COUNT = 2**20  # Far below 2**24, from which float32 rounds an index.

_CHECKS: dict[str, Check] = {}  # By the operator's name, for all its overloads.


def validate_call(operator: Any, arguments: Arguments) -> None:
    """Raise `ModelError` if the `aten` overload `operator` is not safe for `arguments`."""
    try:
        complete = {}
        for parameter in operator._schema.arguments:
            value = complete[parameter.name] = arguments.get(
                parameter.name, parameter.default_value
            )
            if "int" in str(parameter.type):
                is_small = all(abs(item or 0) <= _MAX_INTEGER for item in tree_leaves(value))
                _require(is_small, f"`{parameter.name}` must fit in 32 bits")
        if check := _CHECKS.get(operator.overloadpacket.__name__):
            check(complete)
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise ModelError(f"Invalid arguments for {operator}: {error}") from None


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _register(*names: str) -> Callable[[Check], Check]:
    def register_check(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(names, check))
        return check

    return register_check


@_register("grid_sampler", "grid_sampler_3d")
def _check_grid_sampler(arguments: Arguments) -> None:
    for name in ("interpolation_mode", "padding_mode"):  # Others leave the output uninitialized.
        _require(arguments[name] in (0, 1, 2), f"`{name}` must be 0, 1 or 2")


@_register("lu_unpack")
def _check_lu_unpack(arguments: Arguments) -> None:
    if arguments["unpack_pivots"]:
        *batch, row_count, column_count = arguments["LU_data"].shape
        expected = [*batch, min(row_count, column_count)]
        is_matching = list(arguments["LU_pivots"].shape) == expected
        _require(is_matching, f"`LU_pivots` must have the shape {expected}")


@_register("linalg_eig", "linalg_eigvals")
def _check_finite_matrices(arguments: Arguments) -> None:
    """LAPACK rejects NaN in an inner routine, and its caller continues with unset indices."""
    for name, value in arguments.items():
        _require(not torch.is_tensor(value) or value.isfinite().all(), f"`{name}` must be finite")


@_register("linalg_lstsq")
def _check_least_squares(arguments: Arguments) -> None:
    _check_finite_matrices(arguments)
    has_columns = arguments["b"].shape[-1] or not arguments["self"].numel()
    _require(has_columns, "`b` must have a column")


@_register("histc", "histogram", "histogramdd")
def _check_histogram(arguments: Arguments) -> None:
    """The index of an equal-width bin is computed in floating point, and is not checked."""
    values, counts = arguments["self"], tree_leaves(arguments["bins"])
    if any(map(torch.is_tensor, counts)):
        return
    if values.ndim and isinstance(arguments["bins"], list):
        _require(len(counts) == values.shape[-1], "`bins` must have a count for each coordinate")
    _require(max(counts, default=0) <= _MAX_BIN_COUNT, f"`bins` must be at most {_MAX_BIN_COUNT}")
    limits = arguments.get("range") or [arguments.get("min", 0), arguments.get("max", 0)]
    if values.numel() and any(a == b for a, b in zip(limits[::2], limits[1::2], strict=False)):
        limits = [*limits, values.nan_to_num(0, 0, 0).abs().max().item()]
    largest = 2 * max(map(abs, limits)) * max(counts, default=0)
    _require(largest < torch.finfo(values.dtype).max, "the range of the bins must not overflow")
