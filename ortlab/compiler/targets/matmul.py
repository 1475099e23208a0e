"""The matrix product functions that the front end's IR calls, and that a target defines.

Each is `i1 symbol(PARAMETERS)`, and computes `c = a @ b`, or `c += a @ b` if `accumulate` is not 0.
`a`, `b` and `c` are pointers and the rest are `i64`. Strides are in bytes, and `c` may overlap an
operand. The result is false if scratch memory cannot be allocated.
"""

from dataclasses import dataclass

from ortlab.compiler.targets.base import ROUTINE_PREFIX

PARAMETERS = (
    *("m", "n", "k"),
    *("a", "a_row_stride", "a_column_stride"),
    *("b", "b_row_stride", "b_column_stride"),
    *("c", "c_row_stride", "c_column_stride"),
    *("accumulate", "b_first_column"),
)
# A packed `b` is an array of [panel, row, PANEL_COLUMNS] 32-bit words, and its `b_column_stride` is
# the distance between panels. A bfloat16 word holds two rows, the first in its low half. `b` points
# to the first panel, of which `b_first_column` columns are skipped; that is 0 unless `b` is packed.
PANEL_COLUMNS = 16

# By precision, the `void` functions that write the float32 matrix `source` to the panels `target`.
# The caller zeroes the last panel first.
PACK_SYMBOLS = {name: f"{ROUTINE_PREFIX}pack_{name}" for name in ("float32", "bfloat16")}
PACK_PARAMETERS = ("row_count", "column_count", "source", "row_stride", "column_stride", "target")
# By element size, the `void` functions that compute `target = source.T`. The counts are those of
# `source`. Both matrices have contiguous rows, and they do not overlap.
TRANSPOSE_SYMBOLS = {size: f"{ROUTINE_PREFIX}transpose_{8 * size}" for size in (4, 8)}
TRANSPOSE_PARAMETERS = (
    *("row_count", "column_count", "source", "source_stride", "target", "target_stride"),
)


@dataclass(frozen=True)
class ProductType:
    """The element types of `a`, `b` and `c`, by name."""

    left: str
    right: str
    result: str
    is_packed: bool = False

    @property
    def name(self) -> str:
        return f"{self.left}_{'packed_' * self.is_packed}{self.right}"

    @property
    def symbol(self) -> str:
        return f"ortlab.matmul.{self.name}"


PRODUCT_TYPES = (
    ProductType("float32", "float32", "float32"),
    ProductType("float64", "float64", "float64"),
    ProductType("float32", "float32", "float32", is_packed=True),
    ProductType("float32", "bfloat16", "float32", is_packed=True),
    *(ProductType(a, b, "int32") for a in ("int8", "uint8") for b in ("int8", "uint8")),
)
