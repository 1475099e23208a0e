"""Compares an exported model with eager PyTorch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ortlab.api.session import Session
from ortlab.engine.torch_operators import to_real_array
from ortlab.errors import CheckError
from ortlab.torch.patching import suspend_replacements
from ortlab.verify.comparator import compute_distance, find_mismatch

_RANDOM, _SIGN = "random", "sign"
_FACTORIZATIONS = ("_linalg_svd", "_linalg_eigh", "linalg_qr")
_MATRIX_PRODUCTS = ("mm", "bmm")
# Relative to an element's magnitude plus the mean magnitude, by the narrowest type in the model.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-6}


def verify_outputs(model: Any, program: Any, session: Session, args: Any, kwargs: Any) -> None:
    """Raise `CheckError` if `session` and `model` have different outputs for these arguments."""
    specs = program.graph_signature.input_specs
    user_specs = [
        spec for spec in specs if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT
    ]
    leaves = zip(user_specs, tree_leaves(program.example_inputs or (args, kwargs)), strict=True)
    constant_type = torch.export.graph_signature.ConstantArgument
    inputs = [
        convert_to_array(leaf) for spec, leaf in leaves if not isinstance(spec.arg, constant_type)
    ]
    names = [item.name for item in session.get_inputs()]
    actual = session.run(None, dict(zip(names, inputs, strict=True)))
    output_specs = [
        spec for spec in program.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"
    ]

    def run_model() -> list[Any]:
        results = zip(output_specs, tree_leaves(_run_eagerly(model, args, kwargs)), strict=True)
        return [leaf for spec, leaf in results if not isinstance(spec.arg, constant_type)]

    tolerance, expected = select_tolerance(program), run_model()
    if len(expected) != len(actual):
        raise CheckError(
            f"The exported model has {len(actual)} outputs; PyTorch has {len(expected)}."
        )
    pairs = zip(expected, actual, strict=True)
    if not any(describe_difference(*pair, inputs, tolerance, None) for pair in pairs):
        return
    # Only now, since a dispatch mode is slow and changes which kernels PyTorch selects.
    with _AmbiguityTracker() as tracker:
        expected = run_model()
    for output, value, array in zip(session.get_outputs(), expected, actual, strict=True):
        if text := describe_difference(value, array, inputs, tolerance, tracker.get_label(value)):
            raise CheckError(f"Output {output.name!r} differs from eager PyTorch: {text}.")


def select_tolerance(program: Any) -> float:
    values = [leaf for node in program.graph.nodes for leaf in tree_leaves(node.meta.get("val"))]
    dtypes = {leaf.dtype.to_real() for leaf in values if isinstance(leaf, torch.Tensor)}
    return next((value for dtype, value in _TOLERANCES.items() if dtype in dtypes), 0.0)


def convert_to_array(value: Any) -> Any:
    return to_real_array(torch.as_tensor(value))


def _run_eagerly(model: Any, args: Any, kwargs: Any) -> Any:
    def call_model() -> Any:
        copied_args, copied_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _restore_buffers(model):
            # An output may be a buffer.
            return tree_map_only(torch.Tensor, torch.clone, model(*copied_args, **copied_kwargs))

    try:
        with suspend_replacements():
            return call_model()
    except NotImplementedError:  # A replaced operator has no kernel for this device.
        return call_model()


@contextlib.contextmanager
def _restore_buffers(model: torch.nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, copy in saved:
            module._buffers[name] = buffer
            if not torch.equal(buffer, copy):
                buffer.copy_(copy)


def describe_difference(
    value: Any, actual: Any, inputs: Sequence[Any], tolerance: float, label: str | None
) -> str | None:
    expected, actual = convert_to_array(value), np.asarray(actual)
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        types = [f"{array.dtype}{list(array.shape)}" for array in (expected, actual)]
        return "expected {}, got {}".format(*types)
    if label == _RANDOM:
        return None
    candidates = [actual]
    if label == _SIGN and actual.ndim:
        for axis in range(-min(actual.ndim, 2), 0):
            is_flipped = (expected * actual).sum(axis, keepdims=True) < 0
            candidates.append(np.where(is_flipped, -actual, actual))
    is_exact = expected.dtype.kind in "biu"
    distances = [compute_distance(expected, candidate) for candidate in candidates]
    distance = min(distances, key=lambda item: item.relative)
    if distance.relative <= (0 if is_exact else tolerance) or not find_mismatch(
        expected, actual, inputs
    ):
        return None
    index = distance.worst or ()
    return f"at {list(index)}, expected {expected[index]}, got {actual[index]}"


class _AmbiguityTracker(TorchDispatchMode):
    """Labels the tensors that depend on random numbers, or on the signs of a factorization."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._labels: dict[StorageWeakRef, str] = {}

    def get_label(self, value: Any) -> str | None:
        return (
            self._labels.get(StorageWeakRef(value.untyped_storage())) if _is_dense(value) else None
        )

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        labels = list(map(self.get_label, tree_leaves((args, kwargs))))
        # Attention and dropout are tagged as random even where they draw no numbers.
        state = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        name, outputs = func.__name__.split(".")[0], list(filter(_is_dense, tree_leaves(result)))
        is_cuda_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and any(
            output.is_cuda for output in outputs
        )
        label = None
        if _RANDOM in labels or is_cuda_random or not torch.equal(state, torch.get_rng_state()):
            label = _RANDOM
        elif name in _FACTORIZATIONS:
            label, outputs = _SIGN, [output for output in outputs if output.ndim == args[0].ndim]
        elif _SIGN in labels and not (name in _MATRIX_PRODUCTS and labels.count(_SIGN) == 2):
            label = _SIGN  # In a product of two factors, the signs cancel.
        if label:
            self._labels |= {StorageWeakRef(output.untyped_storage()): label for output in outputs}
        return result


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
