"""Generates kernel source from an op's NumPy reference implementation.

The reference is traced once per case that it could distinguish: input dtypes, absent optional
inputs, and the outcome of each `if` on a size or an attribute. Cases that print identical lines
are merged, so most kernels have no branch.
"""

import ast
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from ortlab.compiler.block_options import has_dimension, parse_block_options
from ortlab.compiler.frontend.numpy import checks, tracer
from ortlab.compiler.frontend.numpy.branch_state import BRANCH_STATE, BranchState
from ortlab.compiler.frontend.numpy.numpy_patching import patch_function
from ortlab.compiler.frontend.onnx.operation_description import DTYPE_NAMES
from ortlab.compiler.ir import expression, loop_printer
from ortlab.compiler.ir.expression import Expr, make_variable
from ortlab.compiler.ir.loop_nest import Tile
from ortlab.compiler.ir.op_printer import OpPrinter
from ortlab.compiler.schedule import tiling
from ortlab.compiler.schedule.scheduler import Outputs, schedule_kernel
from ortlab.errors import CompileError, SignatureError, UnsupportedOperationError, format_location
from ortlab.graph.names import NameGenerator
from ortlab.schema.attributes import Attribute
from ortlab.schema.dims import OPERATIONS, Dim
from ortlab.schema.signature import Signature, TensorParameter

MAX_CASES = 512

_DIM_OPS = {"subtract": "sub", "multiply": "mul", "divide": "floordiv", "modulo": "mod"}
_DIM_OPERATIONS = {op: partial(expression.apply_op, _DIM_OPS.get(op, op)) for op in OPERATIONS}
_TRACEABLE_ERRORS = (AssertionError, ValueError, NotImplementedError)

Lines = list[str]
Body = Callable[[Tile | None], Lines]  # Printing is deferred, since the tile depends on all cases.
Case = dict[str, Any]  # The option selected for each parameter that is constant within a trace.
Choice = tuple[str, Mapping[Any, str]]  # A key of `Case`, and the run-time test for each option.


class KernelSource(NamedTuple):
    """The source of a kernel, and the `tile=` argument that it is written for."""

    source: str
    tile: dict[str, tuple[int, ...]]


def generate_kernel_source(reference: FunctionType, signature: Signature) -> KernelSource:
    """Raises `CompileError`, with the line of `reference`, for an unsupported operation."""
    try:
        _check_supported(signature, reference)
        return _KernelTracer(reference, signature).generate_source()
    except Exception as error:
        prefix = "" if isinstance(error, UnsupportedOperationError) else f"{type(error).__name__}: "
        filename, frames = reference.__code__.co_filename, traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno or 0 for frame in frames if frame.filename == filename]
        location = f"\n{format_location(filename, lines[-1])}" if lines else ""
        raise CompileError(f"cannot compile {prefix}{error}{location}") from None


def _check_supported(signature: Signature, reference: FunctionType) -> None:
    loops = any(port.type.loops for port in signature.inputs)
    for port in signature.inputs + signature.outputs:
        subject = f"`{port.name}`, which"
        if port.variadic:
            raise UnsupportedOperationError(f"{subject} is variadic")
        if port.has_dynamic_shape:
            raise UnsupportedOperationError(f"{subject} has a dynamic shape: {port.type}")
        if not _get_dtypes(port):
            raise UnsupportedOperationError(f"{subject} is {port.type}")
        if port in signature.outputs and (port.type.optional or loops != port.type.loops):
            raise UnsupportedOperationError(f"{subject} is optional or lacks the inputs' `...`")
    attribute_names = (attribute.name for attribute in signature.attributes)
    for name in (*signature.input_names, *signature.symbols, *attribute_names):
        if name in loop_printer.RESERVED_NAMES:
            raise UnsupportedOperationError(f"a parameter or size with the reserved name `{name}`")
    if signature.alias or "ctx" in reference.__code__.co_varnames:
        raise UnsupportedOperationError("a reference that takes `ctx` or has an aliased output")


def _get_dtypes(port: TensorParameter) -> list[str]:
    supported = (element for element in port.type.elements if element in DTYPE_NAMES)
    return list(dict.fromkeys(element.compute_type.dtype.name for element in supported))


def _select_dtype(port: TensorParameter, case: Case) -> str:
    if port.type.type_attribute:
        raise UnsupportedOperationError(f"`{port.name}`, whose type depends on an attribute")
    return case.get(f"type {port.type.variable}") or _get_dtypes(port)[0]


def _lower_dim(dim: Dim) -> Expr:
    size = dim.evaluate({name: make_variable(name, "int") for name in dim.names}, _DIM_OPERATIONS)
    return size if isinstance(size, Expr) else expression.make_literal(size)


def _list_tiles(signature: Signature) -> list[Tile]:
    """Return a tile for each dimension that every output has, and that `tile=` accepts."""
    output, tiles = signature.outputs[0], []
    for axis, dim in enumerate(output.dims):
        if (name := dim.symbol) and all(has_dimension(port, name) for port in signature.outputs):
            with suppress(SignatureError):
                parse_block_options(signature, (), {name: tiling.TILE_SIZES})
                tiles.append(Tile(_lower_dim(dim), output.name, axis))
    return tiles


def _make_input_proxy(port: TensorParameter, case: Case) -> tracer.TracedArray | None:
    if case.get(f"no {port.name}"):
        return None
    value = make_variable(port.name, _select_dtype(port, case), tuple(map(_lower_dim, port.dims)))
    proxy = tracer.TracedArray(value, port.type.loops)
    proxy.is_shared = True
    return proxy


def _make_attribute_proxy(attribute: Attribute, case: Case) -> Any:
    name, kind = attribute.name, attribute.kind
    if case.get(f"no {name}"):
        return None
    if kind == "bool":
        return case[name]
    if kind in ("int", "float"):
        return tracer.make_python_number(make_variable(name, kind))
    return tracer.TracedString(name) if kind == "str" else tracer.OpaqueAttribute(name)


class _KernelTracer:
    def __init__(self, reference: FunctionType, signature: Signature) -> None:
        self._reference, self._signature = patch_function(reference), signature
        self._filename = reference.__code__.co_filename
        self._trace_count = 0
        attribute_names = [attribute.name for attribute in signature.attributes]
        self._keywords = list(dict.fromkeys([*attribute_names, *signature.symbols]))
        array_outputs = [port for port in signature.outputs if port.dims]
        self._tensors = [port.name for port in (*signature.inputs, *array_outputs)]
        # By type variable: an input that determines it, and its name in the kernel.
        self._type_sources: dict[str, TensorParameter] = {}
        for port in sorted(signature.inputs, key=lambda port: not port.is_required):
            if port.type.variable and len(_get_dtypes(port)) > 1:
                self._type_sources.setdefault(port.type.variable, port)
        names = NameGenerator([*self._tensors, *self._keywords])
        self._type_names = {key: names.make_unique_name("T") for key in self._type_sources}
        # Each traced path removes the tiles that are illegal for it.
        self._tiles = _list_tiles(signature)
        self._product_rows: set[Expr] = set()

    def generate_source(self) -> KernelSource:
        body = self._trace_cases(self._list_choices(), {})
        tile = next((tile for tile in self._tiles if tile.dimension in self._product_rows), None)
        sizes = {tile.dimension.payload: tiling.TILE_SIZES} if tile else {}
        self._keywords += [tile.start_name] if tile else []
        lines = body(tile)
        nodes = ast.walk(ast.parse("\n".join(lines)))
        used_names = {node.id for node in nodes if isinstance(node, ast.Name)}
        type_lines = [
            f"{name} = {port.name}.dtype.type" if port.dims else f"{name} = type({port.name})"
            for variable, port in self._type_sources.items()
            if (name := self._type_names[variable]) in used_names
        ]
        keywords = [name for name in self._keywords if name in used_names]
        parameters = self._tensors + ["*"] * bool(keywords) + keywords
        comment = f"# tile={sizes}\n".replace("'", '"') if tile else ""
        source = loop_printer.format_function("compiled", parameters, type_lines + lines, comment)
        return KernelSource(source, sizes)

    def _list_choices(self) -> list[Choice]:
        attributes = self._signature.attributes
        optional = [port.name for port in self._signature.inputs if port.type.optional]
        optional += [attribute.name for attribute in attributes if attribute.default is None]
        choices: list[Choice] = []
        for name in optional:
            choices.append((f"no {name}", {True: f"{name} is None", False: f"{name} is not None"}))
        for name in (attribute.name for attribute in attributes if attribute.kind == "bool"):
            choices.append((name, {True: name, False: f"not {name}"}))
        for variable, port in self._type_sources.items():
            zero, format_type = f"{self._type_names[variable]}(0)", OpPrinter().format_type
            tests = {name: f"isinstance({zero}, {format_type(name)})" for name in _get_dtypes(port)}
            choices.append((f"type {variable}", tests))
        return choices

    def _trace_cases(self, choices: Sequence[Choice], case: Case) -> Body:
        if not choices:
            return self._trace_branches(case, [])
        (key, tests), *remaining = choices
        bodies = (self._trace_cases(remaining, case | {key: option}) for option in tests)
        return partial(_merge_branches, list(zip(tests.values(), bodies, strict=True)))

    def _trace_branches(self, case: Case, decisions: list[bool]) -> Body:
        """Return the body for every control-flow path that starts with `decisions`."""
        self._trace_count += 1
        if self._trace_count > MAX_CASES:
            raise UnsupportedOperationError(f"over {MAX_CASES} combinations of types and branches")
        sizes = [make_variable(name, "int") for name in self._signature.symbols]
        state = BranchState(list(decisions), sizes)
        body = copy_context().run(self._trace_path, case, state)
        for depth in reversed(range(len(decisions), len(state.conditions))):
            else_body = self._trace_branches(case, [*state.decisions[:depth], False])
            condition = loop_printer.format_condition(state.conditions[depth])
            body = partial(_merge_branches, [(condition, body), ("", else_body)])
        return body

    def _trace_path(self, case: Case, state: BranchState) -> Body:
        BRANCH_STATE.set(state)
        inputs = [_make_input_proxy(port, case) for port in self._signature.inputs]
        attributes = {a.name: _make_attribute_proxy(a, case) for a in self._signature.attributes}
        try:
            with np.errstate(all="ignore"):
                results = self._reference(*inputs, **attributes)
        except _TRACEABLE_ERRORS as error:
            is_from_user = traceback.extract_tb(error.__traceback__)[-1].filename == self._filename
            if not is_from_user or not state.conditions or type(error) not in _TRACEABLE_ERRORS:
                raise
            line = loop_printer.format_raise(error)
            return lambda _: [line]
        if state.has_formatted_symbol:
            raise UnsupportedOperationError("text made of a size or attribute, except in an error")
        return self._create_body(results, case, state)

    def _create_body(self, results: Any, case: Case, state: BranchState) -> Body:
        ports, outputs = self._signature.outputs, {}
        results = [results] if len(ports) == 1 else results
        for port, result in zip(ports, map(tracer.as_traced, results), strict=True):
            shape = tuple(map(_lower_dim, port.dims))
            if (result.loops, len(result.value.shape)) != (port.type.loops, len(shape)):
                raise UnsupportedOperationError(f"a result whose axes are not those of {port.type}")
            for sizes in zip(shape, result.value.shape, strict=True):
                state.require_equal(*sizes)
            dtype = _select_dtype(port, case)
            outputs[port.name] = _convert_output(port, result.value, dtype), shape
        self._product_rows |= tiling.find_product_rows(outputs.values())
        self._tiles = [
            tile
            for tile in self._tiles
            if tiling.is_tileable(tile.dimension, outputs.values(), state.checks)
        ]
        return partial(self._generate_lines, outputs, case, state)

    def _generate_lines(
        self, outputs: Outputs, case: Case, state: BranchState, tile: Tile | None
    ) -> Lines:
        type_names = {case[f"type {key}"]: name for key, name in reversed(self._type_names.items())}
        sources = self._type_sources.items()
        integer_keys = [key for key, port in sources if any("int" in t for t in _get_dtypes(port))]
        may_overflow = frozenset(self._type_names[key] for key in integer_keys)
        op_printer = OpPrinter(type_variables=type_names, may_overflow=may_overflow)
        reserved_names = [*self._tensors, *self._keywords, *self._type_names.values()]
        statements = schedule_kernel(outputs, state.checks, reserved_names, tile)
        return loop_printer.LoopPrinter(reserved_names, op_printer).format_statements(statements)


def _convert_output(port: TensorParameter, value: Expr, dtype: str) -> Expr:
    """Cast `value` to `dtype`, with the checks that the result of a NumPy reference gets."""
    if value.dtype != dtype and not dtype.startswith("float"):
        if value.is_float or dtype == "bool":
            element_count = expression.count_elements(value, range(len(value.shape)))
            error = TypeError(f"the body returns {np.dtype(value.dtype)} for output `{port.name}`")
            checks.raise_if_any(element_count > 0, error)
        else:
            message = f"output `{port.name}` has values outside the range of {dtype}"
            checks.require_in_range(value, dtype, OverflowError(message))
    return expression.make_cast(value, dtype)


def _merge_branches(branches: Sequence[tuple[str, Body]], tile: Tile | None) -> Lines:
    """Return an `if` statement over exhaustive `branches`, merging those with equal bodies."""
    tests: dict[tuple[str, ...], list[str]] = {}
    for test, body in branches:
        tests.setdefault(tuple(body(tile)), []).append(test)
    *if_bodies, else_body = sorted(tests, key=lambda body: len(tests[body]))
    lines = []
    for index, if_body in enumerate(if_bodies):
        lines.append(f"{'elif' if index else 'if'} {' or '.join(tests[if_body])}:")
        lines += loop_printer.indent_lines(if_body)
    return [*lines, "else:", *loop_printer.indent_lines(else_body)] if lines else list(else_body)
