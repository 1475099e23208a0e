"""`ortlab.show`. Widget modules are slow to import, so each is imported on first use."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from ortlab.api.op import Op
from ortlab.engine import Runner, single_op
from ortlab.errors import OrtlabError
from ortlab.graph import LoadedModel
from ortlab.profiling.profile import Profile
from ortlab.verify.compare import Comparison

if TYPE_CHECKING:
    from ipywidgets import Widget

Feeds = Mapping[str, Any] | Sequence[Any]

_MODEL_TYPES = Runner, LoadedModel, str, os.PathLike, bytes, bytearray, memoryview
_ARRAY_LIKE_TYPES = Mapping, list, tuple, int, float


def show(thing: Any, feeds: Feeds | None = None, *, against: Any = None) -> "Widget":
    """Create the widget for a model, session, op, profile, comparison or array.

    Leave the call as the last line of a cell, or pass its result to `display`.

    Args:
        thing: The object to show. A dict of arrays gets a tab for each array.
        feeds: For a model or session, the input arrays by name. For an op, its inputs in order,
            or its inputs and attributes by name. With feeds, the widget links the graph, the
            timings and the tensors.
        against: For a profile or an array, the baseline to compare it with.

    Returns:
        A Jupyter widget.

    Raises:
        OrtlabError: `thing` cannot be shown, or `feeds` or `against` does not apply to it.
        ModelError: The model cannot be read or run.

    Example:
        >>> x = np.arange(12.0).reshape(3, 4)
        >>> widget = ortlab.show(x + 1, against=x)
    """
    is_tensors = isinstance(thing, _ARRAY_LIKE_TYPES) or hasattr(thing, "__array__")
    if feeds is not None and (is_tensors or isinstance(thing, Profile | Comparison)):
        raise OrtlabError(
            f"feeds go with a model, a session or an op, not with this {type(thing).__name__}. "
            "To compare it with another, write show(this, against=other)."
        )
    if isinstance(thing, Profile):
        return _show_profile(thing, against)
    if is_tensors:
        return _show_tensors(thing, against)
    if against is not None:
        raise OrtlabError("against= is for arrays and profiles. For models, use ortlab.compare.")
    if isinstance(thing, Comparison):
        from ortlab.widgets.comparison import ComparisonView

        return ComparisonView(thing)
    if isinstance(thing, Op):
        return _show_op(thing, feeds)
    if not isinstance(thing, _MODEL_TYPES) and not hasattr(thing, "graph"):
        raise OrtlabError(
            "`show` takes a model or its path, a session, an op, a profile, a comparison or "
            f"arrays, not this {type(thing).__name__}."
        )
    return _show_model(thing, feeds)


def _show_model(model: Any, feeds: Feeds | None) -> "Widget":
    if feeds is None:
        from ortlab.widgets.graph import GraphView

        return GraphView(model)
    if not isinstance(feeds, Mapping):
        raise OrtlabError("A model's feeds are a dict of arrays, by the names of its inputs.")
    from ortlab.widgets.linked import LinkedView

    return LinkedView(model if isinstance(model, Runner) else Runner(model), feeds)


def _show_op(op: Op, arguments: Feeds | None) -> "Widget":
    """The op's node is selected, so that the side panel shows its signature and kernels."""
    model, feeds = _build_op_model(op, arguments)
    model.graph.name = model.graph.node[0].name = op.definition.name
    providers = op.definition.binding.preferred_device.providers if feeds else None
    view = _show_model(Runner(model, providers=providers), feeds)
    view.selection = [op.definition.name]
    return view


def _show_profile(profile: Profile, baseline: Any) -> "Widget":
    from ortlab.widgets.linked import TimedView

    if not isinstance(baseline, Profile | None):
        raise OrtlabError(f"A profile is shown against a profile, not a {type(baseline).__name__}.")
    return TimedView(profile, baseline)


def _show_tensors(tensors: Any, baseline: Any) -> "Widget":
    from ortlab.widgets.tensor.service import TensorService, as_array
    from ortlab.widgets.tensor.view import TensorView

    if baseline is not None:
        arrays = as_array(baseline), as_array(tensors)
        service = TensorService.from_difference(*arrays, ("against", "this"))
    elif isinstance(tensors, Mapping):
        service = TensorService(tensors)
    else:
        service = TensorService({"": list(tensors) if isinstance(tensors, tuple) else tensors})
    return TensorView(service, shared=True)


def _build_op_model(op: Op, arguments: Feeds | None) -> tuple[onnx.ModelProto, Feeds | None]:
    """Return a single-node model and its feeds. `arguments` are positional, or a dict by name."""
    definition = op.definition
    if isinstance(arguments, Mapping):
        invocation = single_op.OpInvocation.from_arguments(definition, [], arguments)
    elif arguments is not None:
        arrays = [arguments] if hasattr(arguments, "__array__") else arguments
        invocation = single_op.OpInvocation.from_arguments(definition, arrays, {})
    else:  # Without inputs there are no types, so this model can only be displayed.
        inputs = [port.name for port in definition.signature.inputs]
        outputs = [port.name for port in definition.signature.outputs]
        node = onnx.helper.make_node(definition.name, inputs, outputs, domain=definition.domain)
        graph = onnx.GraphProto(name=definition.name, node=[node])
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        imports = [onnx.helper.make_opsetid(definition.domain, definition.version)]
        return onnx.helper.make_model(graph, opset_imports=imports), None
    return invocation.build_model(), invocation.feeds


def _render_mimebundle(result: Profile | Comparison, **options: Any) -> Any:
    return show(result)._repr_mimebundle_(**options)


# Their layers cannot import widgets, but a notebook should display them as widgets.
Profile._repr_mimebundle_ = Comparison._repr_mimebundle_ = _render_mimebundle  # type: ignore[attr-defined]
