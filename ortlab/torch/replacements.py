"""Replaces PyTorch functions, operators and modules with ops, without editing the model."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._library.utils import has_fake_kernel
from torch._ops import OpOverload, OpOverloadPacket
from torch.onnx._internal.exporter import _core, _decomp

from ortlab.api.op import Op
from ortlab.errors import OrtlabError
from ortlab.torch import patching
from ortlab.torch.adapters import adapt_op, adapt_op_to_python

Function = Callable[..., Any]

_IN_PLACE_PATTERN = r".*[^_]_|__setitem__|__i(?!nt_|nvert|ndex)\w+__"


@contextlib.contextmanager
def replacing(table: Mapping[Any, Op | Function]) -> Iterator[None]:
    """Within this context, redirect PyTorch code to ops, eagerly and in exports.

    Tensor arguments become the op's inputs, in order, followed by a module's parameters. Other
    arguments become its attributes of the same name; one that the op does not declare must have
    its default value.

    Args:
        table: Each key is a PyTorch function or tensor method, an operator or overload of
            `torch.ops`, a `torch.library.custom_op` function, an `autograd.Function` class, an
            `nn.Module` class or instance, or a Python function. Each value is an op, or a function
            that takes the same arguments, preceded by the module if the key is one.

    Returns:
        A context manager.

    Raises:
        OrtlabError: If a key is of another type, a value is not callable, or an op would replace
            an in-place function.

    Example:
        >>> import torch, ortlab.torch
        >>> @ortlab.op
        ... def TorchTanh(x: Float[...]) -> Float[...]:
        ...     return np.tanh(x)
        >>> with ortlab.torch.replacing({torch.tanh: TorchTanh}):
        ...     y = torch.tanh(torch.ones(2))
    """
    replacements: dict[Any, Function] = {}
    with contextlib.ExitStack() as stack:
        for original, new in table.items():
            name = getattr(original, "__name__", type(original).__name__)
            if not callable(new):
                raise OrtlabError(f"Replace {name} by an op or a function, not {new!r:.60}.")
            if functions := get_dispatched_functions(original):
                if isinstance(new, Op) and all(map(_is_in_place, functions)):
                    raise OrtlabError(
                        f"{name} changes its tensor, which an op cannot. Replace it by a "
                        "function that copies the op's result there."
                    )
                for item in functions:
                    replacements[item] = adapt_op(item, new) if isinstance(new, Op) else new
            elif isinstance(original, torch.nn.Module) or _is_subclass(original, torch.nn.Module):
                stack.enter_context(_replace_module(original, new))
            elif _is_subclass(original, torch.autograd.Function):
                stack.enter_context(_replace_autograd_function(original, new))
            elif inspect.isfunction(original):
                copy = patching.copy_function(original)
                adapter = adapt_op_to_python(copy, new) if isinstance(new, Op) else new
                stack.enter_context(patching.patch_code(original, patching.redirect(copy, adapter)))
            else:
                raise OrtlabError(
                    f"PyTorch does not let {name!r} be replaced. Pass a Python function or module "
                    "that calls it, or call ortlab.torch.function(op) there."
                )
        mode = _ReplacementMode(replacements)
        if mode.packets:
            stack.enter_context(mode.patch_exporter())
        stack.enter_context(mode)
        yield


class _ReplacementMode(torch.overrides.TorchFunctionMode):
    """Replaces functions and operators.

    The exporter traces twice: it captures the model, then decomposes the captured operators. An
    operator is replaced in only one of these stages, since its replacement may call it. That is
    the second if possible, which also sees indirect calls, such as `torch.lgamma`'s.
    """

    def __init__(self, replacements: Mapping[Any, Function]) -> None:
        super().__init__()
        operators = [key for key in replacements if isinstance(key, OpOverload)]
        self.replacements, self.is_decomposing = replacements, False
        self.packets = {operator.overloadpacket for operator in operators}
        # NotImplemented keeps an operator that its own replacement calls.
        self.decompositions = {
            operator: patching.redirect(lambda *_, **__: NotImplemented, replacements[operator])
            for operator in filter(_is_decomposable, operators)
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        key = _resolve_overload(func, args, kwargs) if func in self.packets else func
        is_deferred = isinstance(key, OpOverload) and (
            self.is_decomposing or (key in self.decompositions and _is_in_dynamo_export())
        )
        return (func if is_deferred else self.replacements.get(key, func))(*args, **kwargs)

    @contextlib.contextmanager
    def patch_exporter(self) -> Iterator[None]:
        create_table = _decomp.create_onnx_friendly_decomposition_table
        prepare_program = _core._prepare_exported_program_for_export

        def extend_table(registered: Any) -> dict[Any, Function]:
            return create_table(registered) | self.decompositions

        def prepare_with_flag(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(self, "is_decomposing", True):
                return prepare_program(*args, **kwargs)

        with (
            mock.patch.object(_decomp, "create_onnx_friendly_decomposition_table", extend_table),
            mock.patch.object(_core, "_prepare_exported_program_for_export", prepare_with_flag),
        ):
            yield


def get_replaced_functions() -> set[Any]:
    """Return the PyTorch functions and operators that `replacing` now redirects on this thread."""
    modes = torch.overrides._get_current_function_mode_stack()
    return {
        key for mode in modes if isinstance(mode, _ReplacementMode) for key in mode.replacements
    }


def _is_in_dynamo_export() -> bool:
    return torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing()


def _is_decomposable(operator: OpOverload) -> bool:
    """Whether the operator can be captured, and is then still in the functionalized graph."""
    return (
        not _is_in_place(operator)
        and torch._C._dispatch_has_kernel(operator.name())
        and (operator.namespace == "aten" or has_fake_kernel(operator))
    )


@functools.cache
def _get_overridable_functions() -> set[Any]:
    return set().union(*torch.overrides.get_overridable_functions().values())


def get_dispatched_functions(original: Any) -> list[Any]:
    """Return the functions by which a `TorchFunctionMode` sees calls of `original`, if any."""
    if isinstance(original, torch.library.CustomOpDef):
        return [original._opoverload]
    if isinstance(original, OpOverloadPacket):
        return [getattr(original, name) for name in original.overloads()]
    is_dispatched = isinstance(original, OpOverload) or original in _get_overridable_functions()
    return [original] if is_dispatched else []


def _resolve_overload(packet: OpOverloadPacket, args: Any, kwargs: Any) -> OpOverload:
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def _is_in_place(function: Any) -> bool:
    if isinstance(function, OpOverload):
        return function._schema.is_mutable
    return bool(re.fullmatch(_IN_PLACE_PATTERN, function.__name__))


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _replace_module(target: Any, new: Op | Function) -> Any:
    is_class = isinstance(target, type)
    original = target.forward if is_class else type(target).forward
    adapter = adapt_op_to_python(original, new, skip_first=True) if isinstance(new, Op) else new
    if is_class:
        return mock.patch.object(target, "forward", patching.redirect(original, adapter))
    forward = patching.redirect(target.forward, types.MethodType(adapter, target))
    return mock.patch.object(target, "forward", forward)


@contextlib.contextmanager
def _replace_autograd_function(target: Any, new: Op | Function) -> Iterator[None]:
    """Patch `apply` and global aliases such as `f = Scan.apply`. Other aliases reach `forward`."""
    apply, forward = target.apply, target.forward
    has_context = target.setup_context is torch.autograd.Function.setup_context
    if isinstance(new, Op):
        adapter = adapt_op_to_python(forward, new, skip_first=has_context)
        new = functools.partial(adapter, None) if has_context else adapter
    dispatch = patching.redirect(
        lambda original, /, *args, **kwargs: original(*args, **kwargs),
        lambda original, /, *args, **kwargs: new(*args, **kwargs),
    )

    def dispatch_apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not target:
            return super(target, cls).apply(*args, **kwargs)
        return dispatch(apply, *args, **kwargs)

    @functools.wraps(forward)
    def dispatch_forward(*args: Any, **kwargs: Any) -> Any:
        context, inputs = args[:has_context], args[has_context:]
        return dispatch(functools.partial(forward, *context), *inputs, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(target, "apply", classmethod(dispatch_apply)))
        stack.enter_context(mock.patch.object(target, "forward", staticmethod(dispatch_forward)))
        for module, name in patching.find_global_aliases(apply):
            stack.enter_context(mock.patch.object(module, name, target.apply))
        yield
