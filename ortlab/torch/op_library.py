"""Expresses PyTorch's operators with the ops of `ortlab.ops`.

A translation has the parameters of its operator, and returns NotImplemented for a call that its op
does not cover.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from ortlab import ops
from ortlab.torch import calls, patching

Function = Callable[..., Any]

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_NUMBERS = *_FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64

# By operator: its translation, and the element types of the tensors that it accepts.
_TRANSLATIONS: dict[OpOverload, tuple[Function, Collection[torch.dtype]]] = {}


def create_decompositions(
    fallbacks: Mapping[Any, Function], translated: Collection[Any]
) -> dict[OpOverload, Function]:
    """Return a decomposition for each operator of the table that is not `translated`.

    It calls the operator's entry in `fallbacks`, if any, for a call that no op covers.
    """

    def create_decomposition(operator: OpOverload) -> Function:
        translate, dtypes = _TRANSLATIONS[operator]
        fallback = fallbacks.get(operator, lambda *_, **__: NotImplemented)

        def decompose(*args: Any, **kwargs: Any) -> Any:
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            is_covered = all(t.dtype in dtypes and t.layout == torch.strided for t in tensors)
            result = translate(*args, **kwargs) if is_covered else NotImplemented
            return fallback(*args, **kwargs) if result is NotImplemented else result

        return patching.redirect(fallback, decompose)

    return {key: create_decomposition(key) for key in _TRANSLATIONS if key not in translated}


def _register(*names: str, dtypes: Collection[torch.dtype] = _FLOATS) -> Function:
    def register_translation(translate: Function) -> Function:
        for name in names:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _TRANSLATIONS[operator] = translate, dtypes
        return translate

    return register_translation


def _call_op(name: str, /, *inputs: Tensor, **attributes: Any) -> Any:
    return calls.function(getattr(ops, name))(*inputs, **attributes)


def _is_vector_operand(a: Tensor, b: Tensor) -> bool:
    """Whether `b` is a batch of vectors, by the rule of `torch.linalg.solve`."""
    is_batch = b.ndim == a.ndim - 1 and guard_or_false(sym_eq(a.shape[:-1], b.shape))
    return b.ndim == 1 or is_batch


def _solve_system(name: str, a: Tensor, b: Tensor, left: bool, **attributes: Any) -> Tensor:
    if left:
        return _call_op(name, a, b, **attributes)
    return _call_op(name, a.mT, b.mT, **attributes).mT.contiguous()


@_register("linalg_inv", "inverse")
def _translate_inverse(a: Tensor) -> Any:
    return _call_op("Inverse", a)


@_register("linalg_solve")
def _translate_solve(a: Tensor, b: Tensor, *, left: bool = True) -> Any:
    if _is_vector_operand(a, b):
        return _call_op("Solve", a, b.unsqueeze(-1)).squeeze(-1) if left else NotImplemented
    return _solve_system("Solve", a, b, left)


@_register("linalg_solve_triangular")
def _translate_solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    attributes = {"upper": upper == left, "unitriangular": unitriangular}
    return _solve_system("TriangularSolve", a, b, left, **attributes)


@_register("triangular_solve")
def _translate_triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    attributes = {"upper": upper != transpose, "unitriangular": unitriangular}
    x = _call_op("TriangularSolve", a.mT if transpose else a, b, **attributes)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@_register("linalg_cholesky")
def _translate_cholesky(a: Tensor, *, upper: bool = False) -> Any:
    return _call_op("Cholesky", a, upper=upper)


@_register("cholesky_solve")
def _translate_cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    half = _call_op("TriangularSolve", lower, b, upper=False)
    return _call_op("TriangularSolve", lower.mT, half, upper=True)


@_register("cholesky_inverse")
def _translate_cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    identity = torch.ones_like(factor).tril().triu()
    return _translate_cholesky_solve(identity, factor, upper)


@_register("linalg_qr")
def _translate_qr(a: Tensor, mode: str = "reduced") -> Any:
    q, r = _call_op("Qr", a, complete=int(mode == "complete"))
    return a.new_zeros(0) if mode == "r" else q, r


@_register("_linalg_eigh")
def _translate_eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    values, vectors = _call_op("Eigh", a, upper=UPLO.upper() == "U")
    return values, vectors if compute_v else a.new_zeros(0)


@_register("_linalg_svd")
def _translate_svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> Any:
    u, s, vh = _call_op("Svd", a, full_matrices=int(full_matrices and compute_uv))
    return (u, s, vh) if compute_uv else (a.new_zeros(0), s, a.new_zeros(0))


@_register("linalg_pinv.atol_rtol_float", "linalg_pinv.atol_rtol_tensor")
def _translate_pinv(
    a: Tensor, *, atol: float | None = None, rtol: float | None = None, hermitian: bool = False
) -> Any:
    if isinstance(atol, Tensor) or isinstance(rtol, Tensor):
        return NotImplemented
    a = a.tril() + a.tril(-1).mT if hermitian else a
    return _call_op("Pinv", a, atol=atol or 0.0, rtol=-1.0 if rtol is None else max(rtol, 0.0))


@_register("linalg_pinv", "pinverse")
def _translate_pinverse(a: Tensor, rcond: float = 1e-15, hermitian: bool = False) -> Any:
    return _translate_pinv(a, rtol=rcond, hermitian=hermitian)


@_register("linalg_lstsq")
def _translate_lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> Any:
    if driver not in (None, "gelsy"):  # The other drivers also return residuals.
        return NotImplemented
    is_vector = _is_vector_operand(a, b)
    rcond = -1.0 if rcond is None else rcond if rcond >= 0 else torch.finfo(a.dtype).eps
    x = _call_op("Lstsq", a, b.unsqueeze(-1) if is_vector else b, rcond=rcond)
    # Unless the model uses the rank, this node is removed.
    values = _call_op("Svd", a, full_matrices=0)[1]
    rtol = rcond if rcond >= 0 else torch.finfo(a.dtype).eps * torch.sym_max(*a.shape[-2:])
    rank = (values > rtol * values[..., :1]).sum(-1).expand(x.shape[:-2]).clone()
    return x.squeeze(-1) if is_vector else x, a.new_zeros(0), rank, a.new_zeros(0)


@_register("linalg_slogdet", "slogdet")
def _translate_slogdet(a: Tensor) -> Any:
    return _call_op("Slogdet", a)


def _translate_cumulative_extremum(name: str, x: Tensor, dim: int) -> Any:
    if x.ndim == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    return _call_op(name, x, dim=dim)


_register("cummax", dtypes=_NUMBERS)(functools.partial(_translate_cumulative_extremum, "CumMax"))
_register("cummin", dtypes=_NUMBERS)(functools.partial(_translate_cumulative_extremum, "CumMin"))


@_register("cumprod")
def _translate_cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if dtype not in (None, x.dtype) or x.ndim == 0:
        return NotImplemented
    return _call_op("CumProd", x.transpose(dim, -1)).transpose(dim, -1).contiguous()


def _reduce_axis(name: str, x: Tensor, dim: int, keepdim: bool, *inputs: Tensor) -> Any:
    results = _call_op(name, x.movedim(dim, -1) if x.ndim else x.unsqueeze(0), *inputs)
    return tuple(result.unsqueeze(dim) for result in results) if keepdim and x.ndim else results


@_register("median.dim", dtypes=_NUMBERS)
def _translate_median_of_axis(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _reduce_axis("Median", x, dim, keepdim)


@_register("median", dtypes=_NUMBERS)
def _translate_median(x: Tensor) -> Any:
    if statically_known_true(x.numel() == 0):
        return NotImplemented
    return _call_op("Median", x.reshape(-1))[0]


@_register("kthvalue", dtypes=_NUMBERS)
def _translate_kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _reduce_axis("KthValue", x, dim, keepdim, x.new_full((), k, dtype=torch.int64))


@_register("searchsorted.Tensor", "searchsorted.Scalar", dtypes=_NUMBERS)
def _translate_searchsorted(
    edges: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    dtype = torch.result_type(edges, values)
    values = values if isinstance(values, Tensor) else edges.new_full((), values, dtype=dtype)
    edges = edges if sorter is None else edges.gather(-1, sorter)
    rows = values.reshape(-1) if edges.ndim == 1 else values
    right = right or side == "right"
    indices = _call_op("SearchSorted", edges.to(dtype), rows.to(dtype), right=right)
    return indices.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@_register("_cdist_forward")
def _translate_cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    return _call_op("Cdist", x, y, p=p)


def _translate_elementwise(name: str, x: Tensor) -> Any:
    return _call_op(name, x if x.is_floating_point() else x.to(torch.get_default_dtype()))


_register("lgamma", dtypes=_NUMBERS)(functools.partial(_translate_elementwise, "Lgamma"))
_register("erfinv", dtypes=_NUMBERS)(functools.partial(_translate_elementwise, "Erfinv"))
