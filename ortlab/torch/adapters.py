"""Adapts an op to the parameters of the function or module that it replaces."""

import contextlib
import inspect
from collections.abc import Callable
from itertools import starmap
from typing import Any, get_args

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ortlab.api.op import Op
from ortlab.errors import SignatureError
from ortlab.torch.calls import function
from ortlab.torch.torchscript import suspend_tracing
from ortlab.transforms.replace.attributes import AXIS_NAMES, find_similar_name

Arguments = list[tuple[inspect.Parameter, Any]]
Values = dict[str, Any]


def adapt_op(original: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """Adapt `op` to a PyTorch function or operator, and validate its outputs on every call."""
    name, torch_function = original.__name__, function(op)

    def call_op(*args: Any, **kwargs: Any) -> Any:
        arguments = _bind_arguments(original, args, kwargs)
        inputs, keywords = _convert_arguments(op, name, arguments, has_schema=True)
        result = torch_function(*inputs, **keywords)
        with suspend_tracing():
            expected, actual = _infer_outputs(original, args, kwargs), _describe_outputs(result)
        if expected and actual and expected != actual:
            raise SignatureError(f"here {name} gives {expected}, but {op.__name__} gives {actual}")
        return_type = getattr(torch.return_types, name, None)
        return return_type(result) if return_type and isinstance(result, tuple) else result

    return call_op


def adapt_op_to_python(
    original: Callable[..., Any], op: Op, *, skip_first: bool = False
) -> Callable[..., Any]:
    """Adapt `op` to a Python function. With `skip_first`, its first parameter is `self` or `ctx`.

    The outputs are not validated: running `original` on meta tensors could have side effects.
    """

    def call_op(*args: Any, **kwargs: Any) -> Any:
        arguments = _bind_arguments(original, args, kwargs)[skip_first:]
        inputs, keywords = _convert_arguments(
            op, original.__qualname__, arguments, has_schema=False
        )
        if skip_first and isinstance(args[0], torch.nn.Module):
            _add_module_state(op, args[0], inputs, keywords)
        return function(op)(*inputs, **keywords)

    return call_op


def _convert_arguments(
    op: Op, name: str, arguments: Arguments, *, has_schema: bool
) -> tuple[list[Any], Values]:
    signature = op.definition.signature
    declared = {attribute.name for attribute in signature.attributes}
    optional = {port.name: i for i, port in enumerate(signature.inputs) if port.type.optional}
    inputs: list[torch.Tensor | None] = []
    keywords, dropped = {}, {}
    for parameter, value in arguments:
        items = value if isinstance(value, list | tuple) and value else [value]
        is_keyword = parameter.kind is parameter.KEYWORD_ONLY
        may_be_tensor = parameter.annotation == torch.Tensor | None or (
            not has_schema and len(inputs) in optional.values()
        )
        if parameter.name in (declared | signature.input_names if is_keyword else declared):
            keywords[parameter.name] = value
        elif not is_keyword and isinstance(items[0], torch.Tensor):
            # An absent tensor without an annotation adds no None, so align inputs by name.
            index = optional.get(parameter.name)
            if index is not None and all(tensor is None for tensor in inputs[index:]):
                inputs = [*inputs, *[None] * index][:index]
            inputs += items
        elif not is_keyword and value is None and may_be_tensor:
            inputs.append(None)
        elif _is_ignorable(parameter, value, has_schema=has_schema):
            continue
        elif isinstance(value, torch.Tensor) or value != parameter.default:
            raise SignatureError(
                f"{name} was called with {parameter.name}={value!r:.40}, but {op.__name__} has "
                f"no attribute `{parameter.name}`. Declare it, or replace {name} by a function "
                "that calls the op."
            )
        else:
            dropped[parameter.name] = value
    _reject_similar_names(op, name, dropped, keywords)
    return inputs, keywords


def _is_ignorable(parameter: inspect.Parameter, value: Any, *, has_schema: bool) -> bool:
    """Whether the argument is an empty `*args`, or private to PyTorch, as `_stacklevel` is."""
    if parameter.kind is parameter.VAR_POSITIONAL:
        return not value
    return has_schema and parameter.name.startswith("_")


def _add_module_state(op: Op, module: torch.nn.Module, inputs: list[Any], keywords: Values) -> None:
    """Add the parameters and buffers of `module` to `inputs`, and its attributes to `keywords`."""
    signature, name = op.definition.signature, type(module).__name__
    inputs += [None] * (len(signature.inputs) - len(inputs))
    for index, port in enumerate(signature.inputs):
        value = getattr(module, port.name, None)
        if inputs[index] is None and isinstance(value, torch.Tensor) and port.name not in keywords:
            inputs[index] = value
    while inputs and inputs[-1] is None:
        inputs.pop()
    passed = {id(tensor) for tensor in inputs}
    unused = {key: value for key, value in module.named_parameters() if id(value) not in passed}
    is_variadic = any(port.variadic for port in signature.inputs)
    if not is_variadic and len(inputs) + len(unused) > len(signature.inputs):
        raise SignatureError(
            f"{op.__name__} has too few inputs for the parameters {', '.join(unused)} of {name}. "
            f"Declare them, or replace {name} by a function that calls the op."
        )
    inputs += unused.values()
    for attribute in signature.attributes:
        if (value := getattr(module, attribute.name, None)) is not None:
            keywords.setdefault(attribute.name, value)
    declared = {attribute.name for attribute in signature.attributes}
    settings = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, int | float | str) and key not in declared
    }
    _reject_similar_names(op, name, settings, keywords)


def _reject_similar_names(op: Op, function_name: str, dropped: Values, keywords: Values) -> None:
    """The op's default for `axis` must not silently override PyTorch's default for `dim`."""
    for attribute in op.definition.signature.attributes:
        if attribute.name in keywords or attribute.kind == "np.ndarray":
            continue
        for name, value in dropped.items():
            shorter, longer = sorted((name, attribute.name), key=len)
            is_axis = name in ("dim", "dims") and attribute.name in AXIS_NAMES
            is_similar = is_axis or find_similar_name(longer, [shorter])
            if is_similar and value is not None and value != attribute.default:
                raise SignatureError(
                    f"{function_name} was called with {name}={value!r:.40}, and {op.__name__} has "
                    f"`{attribute}`. Name that attribute `{name}`, or replace {function_name} by "
                    "a function that calls the op."
                )


def _get_example_shape(tensor: torch.Tensor) -> list[int | None]:
    """During an export, the example input's shape; None for a data-dependent size."""
    return [size if isinstance(size, int) else size.node.hint for size in tensor.shape]


def _describe_outputs(result: Any) -> str | None:
    shapes = [(leaf.dtype, _get_example_shape(leaf)) for leaf in tree_leaves(result)]
    is_known = all(None not in shape for _, shape in shapes)
    return ", ".join(f"{dtype}{shape}" for dtype, shape in shapes) if is_known else None


def _infer_outputs(original: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """Describe the outputs of `original` by running it on meta tensors, with tracing disabled."""

    def to_meta_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(_get_example_shape(tensor), dtype=tensor.dtype, device="meta")

    with contextlib.suppress(Exception), _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, to_meta_tensor, (args, kwargs))
        return _describe_outputs(original(*args, **kwargs))
    return None


def _bind_arguments(original: Callable[..., Any], args: Any, kwargs: Any) -> Arguments:
    """Bind a call's arguments to the best-matching overload, applying PyTorch's defaults."""
    if isinstance(original, torch._ops.OpOverload):
        overloads = get_signature_for_torch_op(original)
    elif inspect.isfunction(original):
        overloads = [inspect.signature(original)]
    else:  # A tensor method has the schema of the operator of its name.
        operator = getattr(torch.ops.aten, original.__name__, original)
        overloads = get_signature_for_torch_op(original) or get_signature_for_torch_op(operator)
    candidates = []
    for overload in overloads or ():
        with contextlib.suppress(TypeError):
            bound = overload.bind(*args, **kwargs)
            bound.apply_defaults()
            parameters = overload.parameters.values()
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
                candidates.append(list(zip(parameters, bound.arguments.values(), strict=True)))
    if candidates:
        return min(candidates, key=lambda arguments: sum(starmap(_is_type_mismatch, arguments)))
    raise SignatureError(
        f"cannot determine the parameter names of {original.__name__}; replace it by a function "
        "that calls the op"
    )


def _is_type_mismatch(parameter: inspect.Parameter, value: Any) -> bool:
    """Overloads often differ only in whether a parameter is a tensor or a number."""
    takes_tensors = torch.Tensor in (parameter.annotation, *get_args(parameter.annotation))
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))
    return value is not None and takes_tensors != has_tensors
