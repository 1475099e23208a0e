"""The loop-nest IR: statements and loops over scalar expressions.

It fixes the buffers, the loops and their order. The printer chooses temporaries and local names.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ortlab.compiler.ir.expression import Expr

AxisKind = Literal["parallel", "reduction", "matrix"]


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable over `range(size)`. The iterations of a parallel axis are independent.

    A matrix axis has no loop: it spans the rows or the columns of a `Matrix`.
    """

    kind: AxisKind
    size: "Scalar"


class AffineIndex(NamedTuple):
    """`start + step * base`."""

    start: "Scalar"
    step: int
    base: "Index"


class FlatIndex(NamedTuple):
    """`outer * inner_size + base`."""

    outer: "Index"
    inner_size: Expr
    base: "Index"


Index = Axis | AffineIndex | FlatIndex | None  # None is the constant 0.
Indices = tuple[Index, ...]


@dataclass(frozen=True)
class Scalar:
    """The element of `value` at `indices`.

    It is loaded from `buffer`, or computed by `reduction` or from `operands`; a view also has the
    `starts` of its affine indices. With none of these, it is a literal, a loop index, or the result
    of an earlier `Hoist` or `Reduce`.
    """

    value: Expr
    indices: Indices = ()
    operands: Sequence["Scalar"] = field(default=(), compare=False)
    starts: Sequence["Scalar"] = field(default=(), compare=False)
    buffer: str | None = field(default=None, compare=False)
    reduction: "Reduce | None" = field(default=None, compare=False)


class Loop(NamedTuple):
    axis: Axis
    body: Sequence["Statement"]


class Allocate(NamedTuple):
    """Allocates an uninitialized buffer for the elements of `value`."""

    buffer: str
    value: Expr
    shape: Sequence[Scalar]


class Hoist(NamedTuple):
    """Evaluates loop-invariant scalars once, for all later statements."""

    scalars: Sequence[Scalar]


class Store(NamedTuple):
    """Writes each scalar to the corresponding buffer at `indices`."""

    buffers: Sequence[str]
    indices: Indices
    scalars: Sequence[Scalar]


class Reduce(NamedTuple):
    """Initializes an accumulator per value, then runs `body`: reduction loops over `Accumulate`."""

    values: Sequence[Expr]
    body: Sequence["Statement"]


class Accumulate(NamedTuple):
    """Combines each scalar into the accumulator of the corresponding reduction in `values`."""

    values: Sequence[Expr]
    scalars: Sequence[Scalar]


class Matrix(NamedTuple):
    """A 2-D view of a buffer: `element` over two matrix `axes`, which it indexes with step 1."""

    element: Scalar
    axes: Sequence[Axis]


class MatrixProduct(NamedTuple):
    """Writes `left @ right` to `target`, or binds a new buffer of that name to the result."""

    target: Matrix | str
    left: Matrix
    right: Matrix


class Tile(NamedTuple):
    """In later statements, each axis of size `dimension` spans one block of it.

    The block's length is that of `axis` of the output `buffer`. As a scalar, `dimension` is still
    the full size.
    """

    dimension: Expr
    buffer: str
    axis: int

    @property
    def start_name(self) -> str:
        """The kernel parameter that has the block's offset."""
        return f"{self.dimension.payload}_start"


class RaiseIf(NamedTuple):
    condition: Scalar
    error: Exception


class Return(NamedTuple):
    scalars: Sequence[Scalar]


Statement = (
    Loop | Allocate | Hoist | Store | Reduce | Accumulate | MatrixProduct | Tile | RaiseIf | Return
)
