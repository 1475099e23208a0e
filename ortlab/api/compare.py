"""`ortlab.compare`."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ortlab.api.op import Op
from ortlab.engine import Runner, SessionOverrides
from ortlab.errors import OrtlabError
from ortlab.graph import ModelLike, walk_nodes
from ortlab.verify.compare import Comparison, ModelUnderTest, compare_models


def compare(
    a: ModelLike | Runner,
    b: ModelLike | Runner,
    feeds: Mapping[str, Any],
    *,
    kernels: Mapping[Op, tuple[str, str]] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run two models on the same feeds, and find the first tensor that differs.

    Tensors are matched by name.

    Args:
        a: A model or a session.
        b: The model or session to compare with `a`. It may be `a` itself.
        feeds: The input arrays by name.
        kernels: For each op, the name of its kernel in `a` and the name of its kernel in `b`.
        tolerance: The allowed relative error of floats. The default depends on the element
            type, and is 1e-4 for float32.

    Returns:
        A comparison. `.first` is the first node of `a` whose output differs, or None;
        `.first_nan` is the first node that produces a NaN; `.tensors` has every tensor's error.

    Raises:
        OrtlabError: `feeds`, `kernels` or `tolerance` is invalid.
        ModelError: A model cannot be loaded or run.

    Example:
        >>> header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
        >>> a = onnx.parser.parse_model(header + "{ y = Relu(x) }")
        >>> b = onnx.parser.parse_model(header + "{ y = Abs(x) }")
        >>> node = ortlab.compare(a, b, {"x": np.float32([-1, 2])}).first
    """
    if not isinstance(feeds, Mapping):
        raise OrtlabError("The feeds are a dict of arrays, by the names of the models' inputs.")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise OrtlabError(f"tolerance must be a number of 0 or more, not {tolerance!r}.")
    runner_a = a if isinstance(a, Runner) else Runner(a)
    runners = runner_a, runner_a if b is a else b if isinstance(b, Runner) else Runner(b)
    nodes = (node for runner in runners for node in walk_nodes(runner.source.proto))
    op_types = {(node.domain, node.op_type) for node in nodes}
    pinned: tuple[dict[Any, Any], dict[Any, Any]] = {}, {}
    for op, names in (kernels or {}).items():
        if not isinstance(op, Op):
            raise OrtlabError(f"The keys of `kernels` are ops, not {op!r:.60}.")
        definition = op.definition
        if (definition.domain, definition.name) not in op_types:
            raise OrtlabError(f"Neither model has a {definition.name} node.")
        is_pair = isinstance(names, tuple | list) and len(names) == 2
        if not is_pair or not set(names) <= set(definition.kernels):
            raise OrtlabError(
                f"Name two kernels of {definition.name}, one for each model, not {names!r}. "
                f"It has {', '.join(definition.kernels)}."
            )
        for kernel_by_op, name in zip(pinned, names, strict=True):
            kernel_by_op[definition] = definition.kernels[name]
    overrides = [SessionOverrides(kernels=kernel_by_op) for kernel_by_op in pinned]
    labels = list(map(_describe_model, (a, b), runners, pinned))
    if labels[0] == labels[1]:
        labels = [f"{labels[0]} (first)", f"{labels[1]} (second)"]
    left, right = map(ModelUnderTest, runners, overrides, labels)
    return compare_models(left, right, feeds, tolerance)


def _describe_model(model: object, runner: Runner, kernel_by_op: Mapping[Any, Any]) -> str:
    if isinstance(model, str | os.PathLike):
        name = os.path.basename(model)
    else:
        name = str(runner.source.proto.graph.name) or "a model"
        name = f"a session of {name}" if model is runner else name
    kernels = ", ".join(f"{op.name} kernel {kernel.name}" for op, kernel in kernel_by_op.items())
    return f"{name} with {kernels}" if kernels else name
