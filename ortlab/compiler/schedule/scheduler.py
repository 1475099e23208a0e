"""Builds a kernel's loop nest: fuses loops of equal shape, and hoists loop invariants."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ortlab.compiler.ir import loop_nest as ir
from ortlab.compiler.ir.expression import (
    ONE,
    ZERO,
    Expr,
    Shape,
    apply_op,
    make_cast,
    make_literal,
    make_variable,
)
from ortlab.compiler.schedule.staging import find_stages, is_column_reduction
from ortlab.graph.names import NameGenerator
from ortlab.graph.topological_sort import sort_topologically

Outputs = Mapping[str, tuple[Expr, Shape]]

_logger = logging.getLogger(__name__)


def schedule_kernel(
    outputs: Outputs,
    checks: Mapping[Expr, Exception],
    reserved_names: Collection[str],
    tile: ir.Tile | None = None,
) -> list[ir.Statement]:
    """Return statements that store each output that has a shape, and return the others.

    They first raise the error of any true condition in `checks`.
    """
    scheduler = _Scheduler(NameGenerator(reserved_names))
    scheduler.statements += [tile] if tile else []
    for condition, error in checks.items():
        if not condition.is_data_independent:
            scheduler.schedule_stages({"": (condition, ())})
        scheduler.statements.append(ir.RaiseIf(scheduler.lower_elements([condition])[0], error))
    scheduler.schedule_stages(outputs)
    scheduler.schedule_outputs(outputs)
    return scheduler.statements


class _Scheduler:
    def __init__(self, names: NameGenerator) -> None:
        self.statements: list[ir.Statement] = []
        self._names = names
        self._hoisted: set[Expr] = set()  # Uniform values that are already computed.
        self._buffers: dict[Expr, str] = {}

    def schedule_stages(self, outputs: Outputs) -> None:
        output_buffers = {
            value: name
            for name, (value, shape) in outputs.items()
            if value.shape == shape and not value.is_uniform
        }
        for stage in find_stages(outputs.values()):
            reduction_groups = defaultdict(list)
            for value in stage:
                if value in self._buffers or value in self._hoisted:  # Computed for a check.
                    continue
                if value.op == "reduce" and is_column_reduction(value):
                    self._schedule_column_reduction(value, output_buffers.get(value))
                    continue
                if value.op == "reduce":
                    reduction_groups[value.operands[0].shape, value.payload[1]].append(value)
                    continue
                if value.op == "matmul":
                    self._schedule_matrix_product(value, output_buffers.get(value))
                    continue
                buffer = output_buffers.get(value) or self._allocate_buffer(value, "kept")
                if value.op == "join":
                    self._schedule_concatenation(buffer, value)
                elif value.op == "merge":
                    self._schedule_merge(buffer, value)
                else:
                    self._schedule_pointwise({buffer: value}, value.shape)
                self._buffers[value] = buffer
            for reductions in reduction_groups.values():
                self._schedule_reductions(reductions, output_buffers)

    def schedule_outputs(self, outputs: Outputs) -> None:
        by_shape: dict[Shape, dict[str, Expr]] = defaultdict(dict)
        for name, (value, shape) in outputs.items():
            if self._buffers.get(value) != name:
                by_shape[shape][name] = value
        returned = by_shape.pop((), {})
        for shape, targets in by_shape.items():
            self._schedule_pointwise(targets, shape)
        if returned:
            self.statements.append(ir.Return(self.lower_elements(returned.values())))

    def lower_elements(self, values: Iterable[Expr], indices: ir.Indices = ()) -> list[ir.Scalar]:
        """Return the element of each value at `indices`, inlining all that is not materialized."""
        roots = [_broadcast_element(value, indices) for value in values]
        get_operands = functools.cache(self._find_operands)
        lowered: dict[ir.Scalar, ir.Scalar] = {}
        for element in sort_topologically(roots, get_operands):
            lowered_operands = [lowered[operand] for operand in get_operands(element)]
            lowered[element] = self._lower_element(element, lowered_operands)
        return [lowered[root] for root in roots]

    def _find_operands(self, element: ir.Scalar) -> list[ir.Scalar]:
        value, indices = element.value, element.indices
        if value in self._hoisted or value in self._buffers or value.op == "reduce":
            return []
        if value.op == "split":
            source = value.operands[0]
            return [_broadcast_element(source, _flatten_indices(value, indices, value, source))]
        if value.op != "view":
            return [_broadcast_element(operand, indices) for operand in value.operands]
        source, *starts = value.operands
        source_indices = tuple(
            _make_affine_index(start, step, None if axis is None else indices[axis])
            for (axis, step), start in zip(value.payload, self.lower_elements(starts), strict=True)
        )
        return [_broadcast_element(source, source_indices)]

    def _lower_element(self, element: ir.Scalar, operands: list[ir.Scalar]) -> ir.Scalar:
        value, indices = element.value, element.indices
        if value in self._hoisted:
            return element
        if value in self._buffers or value.op == "name":
            return ir.Scalar(value, indices, buffer=self._buffers.get(value, value.payload))
        if value.op == "reduce":
            return ir.Scalar(value, indices, reduction=self._build_reduction([value], indices))
        starts = self.lower_elements(value.operands[1:]) if value.op == "view" else ()
        return ir.Scalar(value, indices, operands, starts)

    def _allocate_buffer(self, value: Expr, prefix: str) -> str:
        buffer = self._names.make_unique_name(prefix)
        _logger.debug("materializing a %s %s in buffer %s", value.dtype, value.op, buffer)
        self.statements.append(ir.Allocate(buffer, value, self.lower_elements(value.shape)))
        return buffer

    def _create_axes(self, shape: Shape, kind: ir.AxisKind) -> tuple[ir.Axis | None, ...]:
        sizes = self.lower_elements(shape)
        return tuple(None if size.value is ONE else ir.Axis(kind, size) for size in sizes)

    def _hoist_invariants(self, roots: Iterable[Expr]) -> None:
        def get_inlined_operands(value: Expr) -> Sequence[Expr]:
            return () if value.is_uniform or value in self._buffers else value.operands

        values = sort_topologically(roots, get_inlined_operands)
        values = [value for value in values if value.is_uniform and value not in self._hoisted]
        if invariants := [value for value in values if value.operands]:
            self.statements.append(ir.Hoist(self.lower_elements(invariants)))
            self._hoisted.update(invariants)

    def _schedule_pointwise(self, targets: Mapping[str, Expr], shape: Shape) -> None:
        self._hoist_invariants([*targets.values(), *shape])
        axes = self._create_axes(shape, "parallel")
        store = ir.Store(list(targets), axes, self.lower_elements(targets.values(), axes))
        self.statements += _nest_loops(axes, [store])

    def _schedule_concatenation(self, buffer: str, value: Expr) -> None:
        dim, offset = value.payload, ZERO
        for part in value.operands:
            self._hoist_invariants([part, *part.shape, offset])
            axes = self._create_axes(part.shape, "parallel")
            indices: list[ir.Index] = list(axes)
            indices[dim] = _make_affine_index(self.lower_elements([offset])[0], 1, axes[dim])
            store = ir.Store([buffer], tuple(indices), self.lower_elements([part], axes))
            self.statements += _nest_loops(axes, [store])
            offset = part.shape[dim] if offset is ZERO else offset + part.shape[dim]

    def _schedule_merge(self, buffer: str, value: Expr) -> None:
        """The store computes the flat index, since a load would need a division per element."""
        (source,) = value.operands
        self._hoist_invariants([source, *source.shape])
        axes = self._create_axes(source.shape, "parallel")
        indices = _flatten_indices(value, axes, source, value)
        store = ir.Store([buffer], indices, self.lower_elements([source], axes))
        self.statements += _nest_loops(axes, [store])

    def _schedule_matrix_product(self, value: Expr, buffer: str | None) -> None:
        self._hoist_invariants([*value.operands, *value.shape])
        batch_axes = self._create_axes(value.shape[:-2], "parallel")
        left, right = (self._lower_matrix(operand, batch_axes) for operand in value.operands)
        if buffer or batch_axes:
            self._buffers[value] = buffer or self._allocate_buffer(value, "product")
            product = ir.MatrixProduct(self._lower_matrix(value, batch_axes), left, right)
        else:
            self._buffers[value] = self._names.make_unique_name("product")
            product = ir.MatrixProduct(self._buffers[value], left, right)
        self.statements += _nest_loops(batch_axes, [product])

    def _lower_matrix(self, value: Expr, batch_indices: ir.Indices) -> ir.Matrix:
        axes = [ir.Axis("matrix", size) for size in self.lower_elements(value.shape[-2:])]
        return ir.Matrix(self.lower_elements([value], (*batch_indices, *axes))[0], axes)

    def _schedule_reductions(self, values: list[Expr], output_buffers: Mapping[Expr, str]) -> None:
        """Schedule one loop nest for reductions that have equal operand shapes and axes."""
        operands = [value.operands[0] for value in values]
        self._hoist_invariants([*operands, *operands[0].shape])
        axes = self._create_axes(values[0].shape, "parallel")
        reduction = self._build_reduction(values, axes)
        if values[0].is_uniform:
            self.statements.append(reduction)
            self._hoisted.update(values)
            return
        buffers = [output_buffers.get(x) or self._allocate_buffer(x, "reduced") for x in values]
        store = ir.Store(buffers, axes, [ir.Scalar(value, axes) for value in values])
        self.statements += _nest_loops(axes, [reduction, store])
        self._buffers.update(zip(values, buffers, strict=True))

    def _schedule_column_reduction(self, value: Expr, buffer: str | None) -> None:
        """Accumulate in memory. A sum does so in float64, since its terms are added in order."""
        (op, _), (operand,) = value.payload, value.operands
        dtype = "float64" if op == "add" else value.dtype
        name = self._allocate_buffer(make_variable("", dtype, value.shape), "partial")
        partial = make_variable(name, dtype, value.shape)
        identity = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}[op]
        self._schedule_pointwise({name: make_literal(identity, dtype)}, value.shape)
        update = apply_op(op, partial, make_cast(operand, dtype))
        self._hoist_invariants([operand, *operand.shape])
        axes = self._create_axes(operand.shape, "reduction")
        indices = _broadcast_element(partial, axes).indices
        store = ir.Store([name], indices, self.lower_elements([update], axes))
        self.statements += _nest_loops(axes, [store])
        buffer = buffer or self._allocate_buffer(value, "reduced")
        self._schedule_pointwise({buffer: make_cast(partial, value.dtype)}, value.shape)
        self._buffers[value] = buffer

    def _build_reduction(self, values: list[Expr], outer_indices: ir.Indices) -> ir.Reduce:
        operands, dims = [value.operands[0] for value in values], values[0].payload[1]
        axes = self._create_axes(tuple(operands[0].shape[dim] for dim in dims), "reduction")
        indices = list(outer_indices)
        for dim, axis in zip(dims, axes, strict=True):
            indices[dim] = axis
        update = ir.Accumulate(values, self.lower_elements(operands, tuple(indices)))
        return ir.Reduce(values, _nest_loops(axes, [update]))


def _nest_loops(axes: Sequence[ir.Axis | None], body: list[ir.Statement]) -> list[ir.Statement]:
    for axis in filter(None, reversed(axes)):
        body = [ir.Loop(axis, body)]
    return body


def _broadcast_element(value: Expr, indices: ir.Indices) -> ir.Scalar:
    """Return the element of `value` that broadcasts to `indices`, not yet lowered."""
    aligned = ((None,) * len(value.shape) + indices)[len(indices) :]
    pairs = zip(value.shape, aligned, strict=True)
    return ir.Scalar(value, tuple(None if size is ONE else index for size, index in pairs))


def _flatten_indices(reshape: Expr, indices: ir.Indices, nested: Expr, flat: Expr) -> ir.Indices:
    """Convert `indices` of `nested` to those of `flat`; they are the two sides of `reshape`."""
    axes = reshape.payload
    flat_index: ir.Index = None
    for index, size in zip(indices[axes], nested.shape[axes], strict=True):
        if size is not ONE:
            flat_index = index if flat_index is None else ir.FlatIndex(flat_index, size, index)
    result = list(indices)
    result[axes] = [flat_index] * len(flat.shape[axes])
    return tuple(result)


def _make_affine_index(start: ir.Scalar, step: int, base: ir.Index) -> ir.Index:
    """Return `start + step * base` in canonical form, so that equal elements compare equal."""
    step = 1 if base is None else step
    return base if start.value is ZERO and step == 1 else ir.AffineIndex(start, step, base)
