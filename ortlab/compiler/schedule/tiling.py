"""Finds the dimensions along which a kernel can compute its outputs in independent blocks."""

from collections.abc import Collection, Iterable
from itertools import zip_longest

from ortlab.compiler.ir.expression import ONE, ZERO, Expr, Shape, sort_expressions

# The default, then the other candidates for `Op.tune`.
TILE_SIZES: tuple[int, ...] = (64, 32, 128)


def find_product_rows(outputs: Iterable[tuple[Expr, Shape]]) -> set[Expr]:
    """Return the row count of each matrix product."""
    values = sort_expressions(value for value, _ in outputs)
    return {value.shape[-2] for value in values if value.op == "matmul"}


def is_tileable(
    dimension: Expr, outputs: Collection[tuple[Expr, Shape]], checks: Iterable[Expr]
) -> bool:
    """Whether index i of `dimension` in each output needs only index i of it in each input."""

    def mark_axes(shape: Shape) -> list[bool]:
        return [size is dimension for size in shape]

    if any(mark_axes(value.shape) != mark_axes(shape) for value, shape in outputs):
        return False
    values = sort_expressions([*(value for value, _ in outputs), *checks])
    derived_sizes = {size for value in values for size in value.shape} - {dimension}
    if dimension in sort_expressions(derived_sizes):
        return False
    return all(
        value.shape.count(dimension) <= 1 and _preserves_index(value, dimension) for value in values
    )


def _preserves_index(value: Expr, dimension: Expr) -> bool:
    """Whether `value` reads its operands only at its own index of `dimension`."""
    shapes = [operand.shape for operand in value.operands]
    match value.op:
        case "reduce":
            return all(shapes[0][axis] is not dimension for axis in value.payload[1])
        case "view":
            return all(
                size is result_size and (start, step) == (ZERO, 1)
                for size, start, (axis, step) in zip(
                    shapes[0], value.operands[1:], value.payload, strict=True
                )
                if dimension in (size, result_size := None if axis is None else value.shape[axis])
            )
        case "split" | "merge":
            return dimension not in (*shapes[0][value.payload], *value.shape[value.payload])
        case "join":
            if any(shape[value.payload] is dimension for shape in shapes):
                return False
        case "matmul":
            if dimension in (shapes[0][-1], shapes[1][-2]):
                return False
            shapes = [shape[:-2] for shape in shapes]
    aligned_sizes = map(set, zip_longest(*map(reversed, shapes), fillvalue=ONE))
    return all(sizes <= {dimension, ONE} for sizes in aligned_sizes if dimension in sizes)
