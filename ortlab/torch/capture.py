"""Lets `torch.export` capture functions whose implementations read the values of tensors.

The equivalents here omit the checks of values, such as that weights are not negative.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ortlab.torch.replacements import get_replaced_functions, replacing


def _are_equal(input: Tensor, other: Tensor) -> Any:
    has_same_shape = input.shape == other.shape
    return (input == other if has_same_shape else input.new_zeros(1, dtype=torch.bool)).all().item()


def _are_close(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(input, other, *args, **kwargs).all().item()


def _narrow_tensor(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if not isinstance(start, Tensor):
        return torch.ops.aten.narrow.default(input, dim, start, length)
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, start + torch.arange(length, device=input.device))


def _compute_covariance(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = torch.atleast_2d(input) * 1.0
    weight_type = rows.real.dtype if aweights is None else aweights.dtype
    weights = torch.ones(rows.shape[1], dtype=weight_type, device=rows.device)
    for factor in (fweights, aweights):
        weights = weights if factor is None else weights * factor
    total = weights.sum()
    centered = rows - (rows * weights).sum(1, keepdim=True) / total
    bias = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centered @ (centered * weights).T.conj() / (total - bias).clamp(min=0)).squeeze()


def _compute_correlation(input: Tensor) -> Tensor:
    covariance = _compute_covariance(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _compute_gaussian_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    variance = var if isinstance(var, Tensor) else torch.full_like(input, var)
    variance = (variance[..., None] if variance.ndim < input.ndim else variance).clamp(min=eps)
    loss = (variance.log() + (input - target) ** 2 / variance + full * math.log(math.tau)) / 2
    return loss if reduction == "none" else {"mean": torch.mean, "sum": torch.sum}[reduction](loss)


_METHODS: dict[str, Callable[..., Any]] = {
    "allclose": _are_close,
    "corrcoef": _compute_correlation,
    "cov": _compute_covariance,
    "equal": _are_equal,
    "narrow": _narrow_tensor,
}
EQUIVALENTS = {
    getattr(owner, name): function
    for name, function in _METHODS.items()
    for owner in (torch, Tensor)
} | {torch.nn.functional.gaussian_nll_loss: _compute_gaussian_loss}


def _create_lstsq_outputs(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """The residuals have the shape that they have for matrices of full rank."""
    driver = driver or ("gelsy" if a.device.type == "cpu" else "gels")
    *batch, row_count, column_count = a.shape
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = () if is_vector else b.shape[-1:]
    result_batch = torch.broadcast_shapes(batch, b.shape[: -1 - len(columns)])
    has_residuals = driver != "gelsy" and row_count > column_count
    singular_shape = (*batch, torch.sym_min(row_count, column_count))
    real_type = a.dtype.to_real()
    return (
        a.new_empty((*result_batch, column_count, *columns)),
        a.new_empty((*result_batch, *(columns or [1])) if has_residuals else 0, dtype=real_type),
        a.new_empty(0 if driver == "gels" else batch, dtype=torch.int64),
        a.new_empty(singular_shape if driver in ("gelsd", "gelss") else 0, dtype=real_type),
    )


@contextlib.contextmanager
def use_traceable_equivalents() -> Iterator[None]:
    """The user's replacements take precedence."""
    replaced = get_replaced_functions()
    table = {key: value for key, value in EQUIVALENTS.items() if key not in replaced}
    with replacing(table), torch.library._scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_fake(
            "aten::linalg_lstsq", _create_lstsq_outputs, lib=library, allow_override=True
        )
        yield
