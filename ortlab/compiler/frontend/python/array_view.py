"""LLVM IR for NumPy arrays: element copies, and tests of shapes and memory overlap."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from numba.core import cgutils, types
from numba.np.arrayobj import load_item, populate_array, store_item

from ortlab.compiler.frontend.python.emit import INT64, CallSite, get_item_types

REAL_TYPES = types.Float | types.Integer | types.Boolean
_ALIGNMENT = 32


def is_real_array(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Array) and isinstance(numba_type.dtype, REAL_TYPES)


def is_mask(index_type: Any) -> bool:
    return isinstance(index_type, types.Array) and index_type.dtype == types.boolean


def is_slice_assignment(target_type: Any, index_type: Any, source_type: Any) -> bool:
    """Whether `target[index] = source` copies an array into a view."""
    items = get_item_types(index_type)
    basic_indices = types.Integer | types.SliceType | types.EllipsisType
    if not (is_real_array(target_type) and is_real_array(source_type)):
        return False
    view_rank = target_type.ndim - sum(isinstance(item, types.Integer) for item in items)
    is_basic = all(isinstance(item, basic_indices) for item in items)
    return is_basic and 0 < source_type.ndim <= view_rank


class ArrayView:
    """An array value in LLVM IR. The predicates return `i1` values."""

    def __init__(self, site: CallSite, array_type: Any, value: Any) -> None:
        self.site, self.context, self.builder = site, site.context, site.builder
        self.type, self.value = array_type, value
        self.array = site.context.make_array(array_type)(site.context, site.builder, value)
        self.data = self.array.data
        self.shape = cgutils.unpack_tuple(site.builder, self.array.shape, array_type.ndim)
        self.strides = cgutils.unpack_tuple(site.builder, self.array.strides, array_type.ndim)

    def _get_pointer(self, indices: Any) -> Any:
        return cgutils.get_item_pointer(self.context, self.builder, self.type, self.array, indices)

    def load_element(self, indices: Any, numba_type: Any) -> Any:
        element = load_item(self.context, self.builder, self.type, self._get_pointer(indices))
        return self.site.cast_value((self.type.dtype, element), numba_type)

    def make_alias(self, shape: list[Any], strides: list[Any], layout: str = "A") -> "ArrayView":
        """A view that starts at the same element. It does not count as another reference."""
        array_type = self.type.copy(ndim=len(shape), layout=layout)
        return _make_array(self.site, array_type, self.data, shape, strides, self.array.meminfo)

    def copy_from(self, source: "ArrayView") -> None:
        """Copy an array of the same shape, without checks."""
        with cgutils.loop_nest(self.builder, self.shape, INT64) as indices:
            element = source.load_element(indices, self.type.dtype)
            store_item(self.context, self.builder, self.type, element, self._get_pointer(indices))

    def _emit_conjunction(self, conditions: Iterable[Any]) -> Any:
        return functools.reduce(self.builder.and_, conditions, cgutils.true_bit)

    def is_compatible(self, shape: Sequence[Any]) -> Any:
        """Whether `shape` broadcasts to this array's."""
        if len(shape) > self.type.ndim:
            return cgutils.false_bit
        is_equal = functools.partial(self.builder.icmp_signed, "==")
        return self._emit_conjunction(
            self.builder.or_(is_equal(size, dim), is_equal(size, INT64(1)))
            for size, dim in zip(reversed(shape), reversed(self.shape), strict=False)
        )

    def is_safe_to_write(self, source: "ArrayView") -> Any:
        """Whether an elementwise write leaves the unread elements of `source` unchanged."""
        return self.builder.or_(self.is_disjoint_from(source), self.is_identical_to(source))

    def is_identical_to(self, other: "ArrayView") -> Any:
        """Whether equal indices have equal addresses, as in the store that ends `a[i] += b`."""
        if (self.type.dtype, self.type.ndim) != (other.type.dtype, other.type.ndim):
            return cgutils.false_bit
        fields = ((view.array.data, *view.shape, *view.strides) for view in (self, other))
        pairs = zip(*fields, strict=True)
        return self._emit_conjunction(self.builder.icmp_unsigned("==", *pair) for pair in pairs)

    def is_disjoint_from(self, other: "ArrayView") -> Any:
        (low, high), (other_low, other_high) = self._compute_extent(), other._compute_extent()
        is_at_most = functools.partial(self.builder.icmp_unsigned, "<=")
        return self.builder.or_(is_at_most(high, other_low), is_at_most(other_high, low))

    def is_inside(self, other: "ArrayView") -> Any:
        """Whether this is empty, or all its elements are within the extent of `other`."""
        builder = self.builder
        (low, high), (other_low, other_high) = self._compute_extent(), other._compute_extent()
        ordered_pairs = (other_low, low), (low, high), (high, other_high)
        conditions = [builder.icmp_unsigned("<=", *pair) for pair in ordered_pairs]
        conditions.append(cgutils.is_not_null(builder, other.array.nitems))
        for size, stride in zip(self.shape, self.strides, strict=True):
            span = builder.smul_with_overflow(builder.sub(size, INT64(1)), stride)
            conditions.append(builder.not_(builder.extract_value(span, 1)))
            conditions.append(builder.icmp_signed(">", size, INT64(0)))
        has_elements = self._emit_conjunction(cgutils.is_not_null(builder, n) for n in self.shape)
        return builder.or_(builder.not_(has_elements), self._emit_conjunction(conditions))

    def _compute_extent(self) -> tuple[Any, Any]:
        """The half-open range of addresses that contains its elements."""
        builder = self.builder
        low = builder.ptrtoint(self.array.data, INT64)
        high = builder.add(low, self.array.itemsize)
        for size, stride in zip(self.shape, self.strides, strict=True):
            span = builder.mul(builder.sub(size, INT64(1)), stride)
            is_negative = cgutils.is_neg_int(builder, span)
            low = builder.add(low, builder.select(is_negative, span, INT64(0)))
            high = builder.add(high, builder.select(is_negative, INT64(0), span))
        return low, high


def allocate_array(site: CallSite, dtype: Any, shape: list[Any], layout: str = "C") -> ArrayView:
    """A new reference to an uninitialized array."""
    context, builder = site.context, site.builder
    byte_count = INT64(context.get_abi_sizeof(context.get_data_type(dtype)))
    strides, has_overflow = list(shape), cgutils.false_bit
    for axis in range(len(shape))[:: 1 if layout == "F" else -1]:
        strides[axis], product = byte_count, builder.smul_with_overflow(byte_count, shape[axis])
        byte_count = builder.extract_value(product, 0)
        has_overflow = builder.or_(has_overflow, builder.extract_value(product, 1))
    site.raise_unless(builder.not_(has_overflow), ValueError, "array is too big")
    meminfo = context.nrt.meminfo_alloc_aligned_unchecked(builder, byte_count, _ALIGNMENT)
    site.raise_unless(
        cgutils.is_not_null(builder, meminfo), MemoryError, "cannot allocate an array"
    )
    data = context.nrt.meminfo_data(builder, meminfo)
    return _make_array(site, types.Array(dtype, len(shape), layout), data, shape, strides, meminfo)


def _make_array(
    site: CallSite, array_type: Any, data: Any, shape: list[Any], strides: list[Any], meminfo: Any
) -> ArrayView:
    array = site.context.make_array(array_type)(site.context, site.builder)
    data = site.builder.bitcast(data, array.data.type)
    itemsize = INT64(site.context.get_abi_sizeof(data.type.pointee))
    populate_array(array, data, shape, strides, itemsize, meminfo)
    view = ArrayView(site, array_type, array._getvalue())
    view.shape = list(shape)  # Identical values need no comparison at run time.
    return view
