"""Prints a loop nest as the source of a Python kernel."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ortlab.compiler.ir import loop_nest as ir
from ortlab.compiler.ir.expression import Expr, sort_expressions
from ortlab.compiler.ir.op_printer import HELPERS, OpPrinter, strip_parentheses
from ortlab.graph.names import NameGenerator
from ortlab.graph.topological_sort import sort_topologically

INDENT = "    "
# Globals that generated code uses, so that no kernel parameter may shadow them.
RESERVED_NAMES = ("np", "math", "range", "type", "isinstance", "float", "int")
# Functions that a parameter may shadow, and the equivalent to call in that case.
_FALLBACK_NAMES = {"abs": "np.abs", "max": "np.maximum", "min": "np.minimum"}
_FALLBACK_NAMES |= {name: f"integer_{name}" for name in HELPERS}
_MAX_INLINE_LENGTH = 48
_ACCUMULATOR_NAMES = {"add": "total", "mul": "product", "max": "highest", "min": "lowest"}


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def format_function(
    name: str, parameters: Sequence[str], lines: Sequence[str], decorator: str = ""
) -> str:
    """Return the definition of a kernel, preceded by those of the helpers that it calls."""
    if shadowed := _FALLBACK_NAMES.keys() & parameters:
        tree = ast.parse("\n".join(lines))
        for callee in (node.func for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if isinstance(callee, ast.Name) and callee.id in shadowed:
                callee.id = _FALLBACK_NAMES[callee.id]
        lines = ast.unparse(tree).splitlines()
    body = "\n".join(indent_lines(lines))
    helpers = [
        source.replace(helper, alias, 1) + "\n\n"
        for helper, source in HELPERS.items()
        for alias in (helper, _FALLBACK_NAMES[helper])
        if re.search(rf"\b{alias}\(", body)
    ]
    return f"{''.join(helpers)}{decorator}def {name}({', '.join(parameters)}):\n{body}\n"


def format_raise(error: Exception) -> str:
    return f"raise {type(error).__name__}({str(error)!r})"


def format_condition(root: Expr) -> str:
    """Return a condition on sizes and attributes as a single expression."""
    sources: dict[Expr, str] = {}
    for value in sort_expressions([root]):
        operands = [sources[operand] for operand in value.operands]
        sources[value] = OpPrinter().format_operation(value, operands)
    return sources[root]


class LoopPrinter:
    """Prints the statements of one kernel body. Its local names avoid `reserved_names`."""

    def __init__(self, reserved_names: Collection[str], op_printer: OpPrinter) -> None:
        self._names = NameGenerator([*reserved_names, *RESERVED_NAMES, *_FALLBACK_NAMES])
        self._op_printer = op_printer
        self._lines: list[str] = []
        self._open_axes: list[ir.Axis] = []
        self._loop_variables = [self._names.make_unique_name(name) for name in "ijk"]  # By depth.
        self._temporary_numbers = itertools.count()
        self._variables: dict[Expr, str] = {}  # Uniform values assigned outside every loop.
        self._accumulators: dict[Expr, str] = {}
        self._view_starts: dict[ir.Scalar, str] = {}
        self._block_lengths: dict[Expr, str] = {}  # By tiled dimension.
        self._block_starts: dict[Expr, str] = {}
        self._matrix_axes: Sequence[ir.Axis] = ()  # Those of the `Matrix` being printed.

    def format_statements(self, statements: Iterable[ir.Statement]) -> list[str]:
        for statement in statements:
            self._emit_statement(statement)
        return self._lines

    def _emit_line(self, line: str) -> None:
        self._lines.append(INDENT * len(self._open_axes) + line)

    def _emit_statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Loop():
                self._emit_loop(statement)
            case ir.Reduce():
                self._emit_reduction(statement)
            case ir.Allocate(buffer, value, shape):
                sizes = ", ".join(self._format_sizes(shape))
                sizes = sizes if len(shape) == 1 else f"({sizes})"
                dtype = self._op_printer.format_type(value.dtype)
                self._emit_line(f"{buffer} = np.empty({sizes}, {dtype})")
            case ir.Hoist(scalars):
                scalars = [scalar for scalar in scalars if scalar.value not in self._variables]
                for scalar, source in zip(scalars, self._format_scalars(scalars), strict=True):
                    self._variables[scalar.value] = self._assign_temporary(source)
            case ir.Store(buffers, indices, scalars):
                for buffer, source in zip(buffers, self._format_scalars(scalars), strict=True):
                    self._emit_line(f"{self._format_access(buffer, indices)} = {source}")
            case ir.Accumulate(values, scalars):
                for value, source in zip(values, self._format_scalars(scalars), strict=True):
                    name, op = self._accumulators[value], value.payload[0]
                    operator = {"add": "+=", "mul": "*="}.get(op)
                    update = f"{operator} {source}" if operator else f"= {op}({name}, {source})"
                    self._emit_line(f"{name} {update}")
            case ir.MatrixProduct(target, left, right):
                product = f"{self._format_matrix(left)} @ {self._format_matrix(right)}"
                if isinstance(target, ir.Matrix):
                    target = self._format_matrix(target)
                    target += "[:]" * target.isidentifier()
                self._emit_line(f"{target} = {product}")
            case ir.Tile(dimension, buffer, axis):
                name = self._names.make_unique_name(f"{dimension.payload}_block")
                self._emit_line(f"{name} = {buffer}.shape[{axis}]")
                self._block_lengths[dimension] = name
                self._block_starts[dimension] = statement.start_name
            case ir.RaiseIf(condition, error):
                self._emit_line(f"if {self._format_scalars([condition])[0]}:")
                self._emit_line(INDENT + format_raise(error))
            case ir.Return(scalars):
                self._emit_line(f"return {', '.join(self._format_scalars(scalars))}")

    def _emit_loop(self, loop: ir.Loop) -> None:
        depth, (size,) = len(self._open_axes), self._format_sizes([loop.axis.size])
        if depth == len(self._loop_variables):
            self._loop_variables.append(self._names.make_unique_name("i"))
        self._emit_line(f"for {self._loop_variables[depth]} in range({size}):")
        outer_starts = dict(self._view_starts)  # The body's temporaries go out of scope with it.
        self._open_axes.append(loop.axis)
        self.format_statements(loop.body)
        self._open_axes.pop()
        self._view_starts = outer_starts

    def _emit_reduction(self, reduction: ir.Reduce) -> None:
        for value in reduction.values:
            name = self._names.make_unique_name(_ACCUMULATOR_NAMES[value.payload[0]])
            self._accumulators[value] = name
            self._emit_line(f"{name} = {self._op_printer.format_identity(value)}")
        self.format_statements(reduction.body)
        for value in reduction.values:
            if not value.is_float:  # Kernels widen integer arithmetic to 64 bits.
                name = self._accumulators[value]
                self._emit_line(f"{name} = {self._op_printer.format_type(value.dtype)}({name})")

    def _assign_temporary(self, source: str) -> str:
        if source.isidentifier():
            return source
        name = self._names.make_unique_name(f"t{next(self._temporary_numbers)}")
        self._emit_line(f"{name} = {source}")
        return name

    def _format_sizes(self, sizes: Sequence[ir.Scalar]) -> list[str]:
        pairs = zip(sizes, self._format_scalars(sizes), strict=True)
        return [self._block_lengths.get(size.value, source) for size, source in pairs]

    def _format_matrix(self, matrix: ir.Matrix) -> str:
        self._matrix_axes = matrix.axes
        (source,) = self._format_scalars([matrix.element])
        self._matrix_axes = ()
        return source

    def _format_slices(self, scalar: ir.Scalar) -> str:
        """Return the 2-D view of a buffer that `scalar` spans over the current matrix axes."""
        items, axes = [], []
        for index, buffer_size in zip(scalar.indices, scalar.value.shape, strict=True):
            item, axis = self._format_index(index), index
            while isinstance(axis, ir.AffineIndex | ir.FlatIndex):
                axis = axis.base
            if axis is not None and axis in self._matrix_axes:
                axes.append(axis)
                if axis is index and axis.size.value is buffer_size:
                    item = ":"
                else:
                    size = self._format_size_inline(axis.size.value)
                    item = f"{item}:{strip_parentheses(f'({item}) + ({size})')}"
            items.append(item)
        view = scalar.buffer if items == [":", ":"] else f"{scalar.buffer}[{', '.join(items)}]"
        return f"{view}{'' if axes == list(self._matrix_axes) else '.T'}"

    def _format_size_inline(self, size: Expr) -> str:
        return self._block_lengths.get(size) or self._variables.get(size) or format_condition(size)

    def _format_scalars(self, roots: Sequence[ir.Scalar]) -> list[str]:
        """Return an expression per root, with temporaries for shared or long subexpressions."""
        operands: dict[ir.Scalar, Sequence[ir.Scalar]] = {}

        def visit_scalar(scalar: ir.Scalar) -> Sequence[ir.Scalar]:
            operands[scalar] = () if scalar.value in self._variables else scalar.operands
            if operands[scalar] and (starts := scalar.starts):
                self._view_starts.update(zip(starts, self._format_scalars(starts), strict=True))
            return operands[scalar]

        order = sort_topologically(roots, visit_scalar)
        use_counts = Counter(itertools.chain(roots, *operands.values()))
        sources: dict[ir.Scalar, str] = {}
        for scalar in order:
            source = self._format_scalar(scalar, [sources[operand] for operand in operands[scalar]])
            is_long = len(source) > _MAX_INLINE_LENGTH and scalar not in roots
            needs_temporary = use_counts[scalar] > 1 or is_long
            if operands[scalar] and needs_temporary and not source.isidentifier():
                source = self._assign_temporary(source)
                if not self._open_axes and scalar.value.is_uniform:
                    self._variables[scalar.value] = source
            sources[scalar] = source
        return [sources[root] for root in roots]

    def _format_scalar(self, scalar: ir.Scalar, operands: Sequence[str]) -> str:
        value = scalar.value
        if value in self._variables:
            return self._variables[value]
        if scalar.buffer and self._matrix_axes and not value.is_uniform:
            return self._format_slices(scalar)
        if scalar.buffer:
            return self._format_access(scalar.buffer, scalar.indices)
        if scalar.reduction:
            self._emit_reduction(scalar.reduction)
        if value.op == "reduce":
            return self._accumulators[value]
        if value.op in ("view", "split"):
            return self._op_printer.format_typed(value.operands[0], operands[0])
        if value.op == "index":
            index, start = (
                self._format_index(scalar.indices[0]),
                self._block_starts.get(*value.shape),
            )
            return strip_parentheses(f"{start} + ({index})") if start else index
        return self._op_printer.format_operation(value, operands)

    def _format_access(self, buffer: str, indices: ir.Indices) -> str:
        return f"{buffer}[{', '.join(map(self._format_index, indices))}]" if indices else buffer

    def _format_index(self, index: ir.Index) -> str:
        if isinstance(index, ir.FlatIndex):
            outer, inner = self._format_index(index.outer), self._format_index(index.base)
            offset = f"({outer}) * ({self._format_size_inline(index.inner_size)})"
            return strip_parentheses(offset if inner == "0" else f"{offset} + ({inner})")
        if isinstance(index, ir.Axis) and index.kind == "matrix":
            return "0"  # The start of its slice.
        if not isinstance(index, ir.AffineIndex):
            return self._loop_variables[self._open_axes.index(index)] if index else "0"
        start, step, base = index
        offset = self._view_starts[start] if start.operands else self._format_scalar(start, ())
        if (term := self._format_index(base)) == "0" and not isinstance(base, ir.AffineIndex):
            return offset
        term = term if abs(step) == 1 else f"{abs(step)} * ({term})"
        if offset == "0" and step > 0:
            return strip_parentheses(term)
        return strip_parentheses(f"({offset}) {'+' if step > 0 else '-'} ({term})")
