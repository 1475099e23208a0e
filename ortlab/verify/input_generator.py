"""Seeded inputs for an op: types and shapes from its signature, values like an example's."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ortlab.engine.single_op import OpInvocation
from ortlab.registry import OpDefinition
from ortlab.schema.element_types import STRING, ElementType, get_element_type
from ortlab.schema.signature import TensorParameter, expand_variadic
from ortlab.verify.values import Array

Shape = tuple[int, ...]
ValueDistribution = Literal["uniform", "ties", "NaN", "infinities", "unit"]

MAX_ELEMENTS = 1 << 21
MAX_CONSTANT_MULTIPLE = 12  # The size limit in units of the product of the constant dimensions.
_PRIMES = (3, 5, 2, 7, 11, 13)
_STRINGS = ("", "a", "word", "Two words", "naïve", "日本語", " 12 ")


@dataclass(frozen=True)
class CaseSpec:
    """The parameters that determine one generated case."""

    types: tuple[tuple[str, ElementType], ...] = ()  # Of type variables; others follow the example.
    sizes: tuple[int, ...] = ()  # For the symbolic dimensions, in order.
    loop: Shape = (2, 3)
    broadcast_input: int | None = None  # An index into the declared inputs.
    values: ValueDistribution = "uniform"
    absent: frozenset[str] = frozenset()
    arity: int | None = None  # Of the variadic input.
    # Inputs whose values come from the example case. Unless None, broadcasting does too.
    preserved: frozenset[str] | None = None

    def iterate_shrinks(self) -> Iterator["CaseSpec"]:
        if self.loop:
            yield replace(self, loop=self.loop[1:])
        yield from (replace(self, loop=loop) for loop in _shrink_shape(self.loop))
        yield from (replace(self, sizes=sizes) for sizes in _shrink_shape(self.sizes))


def _replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _shrink_shape(shape: Shape) -> Iterator[Shape]:
    for axis, size in enumerate(shape):
        candidates = sorted({1, size // 2, size - 1})
        yield from (_replace_size(shape, axis, new) for new in candidates if 0 < new < size)


def _iterate_inputs(case: OpInvocation) -> Iterator[tuple[TensorParameter, Array]]:
    """Yield each present input of `case` with its declared parameter."""
    parameters = expand_variadic(case.definition.signature.inputs, len(case.inputs))
    pairs = zip(parameters, case.inputs, strict=False)
    return ((parameter, array) for parameter, array in pairs if array is not None)


def _get_loop_shape(case: OpInvocation) -> Shape:
    """The broadcast shape of `...`; empty for invalid inputs, which running the op reports."""
    pairs = _iterate_inputs(case)
    shapes = [array.shape[: array.ndim - len(p.dims)] for p, array in pairs if p.type.loops]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return ()


def has_no_empty_input(case: OpInvocation) -> bool:
    return all(array.size for array in case.feeds.values())


class InputGenerator:
    """Generates cases for an op, with values in the range of the `example` case if there is one."""

    STRESS_ELEMENTS = 1 << 17

    def __init__(
        self, definition: OpDefinition, example: OpInvocation | None, attributes: Mapping[str, Any]
    ) -> None:
        self.definition, self.example, self._attributes = definition, example, attributes
        self._signature = signature = definition.signature
        self._examples: dict[str, list[Array]] = {}
        self._example_sizes: dict[str, int] = {}
        for parameter, array in _iterate_inputs(example) if example else ():
            self._examples.setdefault(parameter.name, []).append(array)
            dims = zip(reversed(parameter.dims), reversed(array.shape), strict=False)
            self._example_sizes |= {dim.symbol: size for dim, size in dims if dim.symbol}
        self._example_loop = _get_loop_shape(example) if example else ()
        coerced = {
            name: value if value is None else signature.get_attribute(name).coerce_value(value)
            for name, value in attributes.items()
        }
        self._attribute_values = signature.with_defaults(coerced)
        self._attribute_sizes = bound = signature.get_attribute_sizes(self._attribute_values)
        self._symbols = [name for name in signature.symbols if name not in bound and name[0] != "?"]

    def list_specs(self) -> list[CaseSpec]:
        inputs, count = self._signature.inputs, len(self._symbols)
        primes = tuple(_PRIMES[index % len(_PRIMES)] for index in range(count))
        shapes = [_replace_size(primes, i, size) for i in range(count) for size in (0, 1, 16, 67)]
        shapes += [primes[::-1], tuple(2 * size for size in primes)]
        optional = [parameter.name for parameter in inputs if parameter.type.optional]
        looped = [index for index, parameter in enumerate(inputs) if parameter.type.loops]
        default = CaseSpec(sizes=primes)
        specs = [
            default,
            *(replace(default, sizes=sizes) for sizes in shapes),
            *(replace(default, sizes=(size,) * count, loop=(size,)) for size in (0, 1, 4)),
            *(replace(default, loop=loop) for loop in ((), (0,), (1,), (131,), (2, 1, 3))),
            *(replace(default, broadcast_input=index) for index in looped),
            *(replace(default, absent=frozenset({name})) for name in optional),
            replace(default, absent=frozenset(optional)),
        ]
        for arity in (parameter.type.min_arity or 0 for parameter in inputs if parameter.variadic):
            specs += [replace(default, arity=arity), replace(default, arity=arity + 2)]
        large = replace(default, sizes=tuple(size + 8 for size in primes), loop=(19,))
        distributions: list[ValueDistribution] = ["uniform", "ties"]
        if not any(map(self._is_sorted, inputs)):  # NaN is unordered.
            distributions += ["NaN"] if self._examples else ["NaN", "infinities"]
        specs += [replace(large, values=distribution) for distribution in distributions]
        for tensor in (parameter.type for parameter in inputs):
            if tensor.variable and not tensor.type_attribute:
                for element, spec in itertools.product(tensor.elements, (default, large)):
                    specs.append(replace(spec, types=((tensor.variable, element),)))
        return list(dict.fromkeys(specs))

    def get_example_spec(self) -> CaseSpec:
        """Return the spec that reproduces the example case."""
        inputs, examples = self._signature.inputs, self._examples
        arities = (len(examples.get(p.name, ())) for p in inputs if p.variadic)
        return CaseSpec(
            sizes=tuple(self._example_sizes.get(symbol, _PRIMES[0]) for symbol in self._symbols),
            loop=self._example_loop,
            absent=frozenset({parameter.name for parameter in inputs} - examples.keys()),
            arity=next(arities, None),
            preserved=frozenset(examples),
        )

    def list_variations(self) -> list[CaseSpec]:
        """Return specs that differ from the example case in one dimension or other property."""
        base = self.get_example_spec()
        variations = [
            replace(base, sizes=_replace_size(base.sizes, index, new))
            for index, size in enumerate(base.sizes)
            for new in (0, 1, 2, 3, 16, 67, size // 2, max(size - 1, 0), size + 1, 2 * size)
        ]
        has_loop = any(parameter.type.loops for parameter in self._signature.inputs)
        for spec in self.list_specs():
            variations += [
                replace(base, loop=spec.loop if has_loop else base.loop),
                replace(base, broadcast_input=spec.broadcast_input),
                replace(base, types=spec.types),
                replace(base, values=spec.values),
                replace(base, absent=base.absent ^ spec.absent),
                replace(base, arity=base.arity if spec.arity is None else spec.arity),
            ]
        return [spec for spec in dict.fromkeys(variations) if spec != base]

    def get_sizes(self, spec: CaseSpec) -> dict[str, Any]:
        """Return the value of each symbol, from an attribute or from `spec`."""
        return self._attribute_sizes | dict(zip(self._symbols, spec.sizes, strict=True))

    def resize_spec(self, spec: CaseSpec, sizes: Mapping[str, int]) -> CaseSpec:
        """Return `spec` with `sizes`, except for those that an attribute sets."""
        return replace(spec, sizes=tuple(map(sizes.get, self._symbols, spec.sizes)))

    def get_stress_spec(self) -> CaseSpec:
        """Return a spec with enough work, in enough slices, for threads to overlap."""
        parameters = self._signature.inputs + self._signature.outputs
        rank = max((len(parameter.dims) for parameter in parameters), default=0)
        size = min(257, int(self.STRESS_ELEMENTS ** (1 / (rank + 1))) | 1)
        slice_count = self.STRESS_ELEMENTS // size**rank | 1
        return CaseSpec(sizes=(size,) * len(self._symbols), loop=(slice_count,))

    def find_unvaried_dimensions(self, cases: Iterable[OpInvocation]) -> list[str]:
        """The dimensions that have fewer than two sizes among the `cases` with no empty input."""
        attributes = self._signature.attribute_symbols
        sizes: dict[str, set[int | Shape]] = {}
        for parameter in self._signature.inputs:
            names = ["..."] * parameter.type.loops
            names += [dim.symbol for dim in parameter.dims if dim.symbol]
            names += [f"{parameter.name}.shape"] * parameter.has_unknown_rank
            sizes |= {name: set() for name in names if name not in attributes}
        for case in filter(has_no_empty_input, cases):
            sizes.get("...", set()).add(_get_loop_shape(case))
            for parameter, array in _iterate_inputs(case):
                sizes.get(f"{parameter.name}.shape", set()).add(array.shape)
                for dim, size in zip(reversed(parameter.dims), reversed(array.shape), strict=False):
                    sizes.get(dim.symbol or "", set()).add(size)
        return [name for name, values in sizes.items() if len(values) < 2]

    def generate_case(self, spec: CaseSpec) -> OpInvocation | None:
        """Return None if `spec` results in an invalid shape."""
        sizes = dict(zip(self._symbols, spec.sizes, strict=True))
        rng = np.random.default_rng([*spec.sizes, *spec.loop, len(spec.loop)])
        inputs: list[Array | None] = []
        for index, parameter in enumerate(self._signature.inputs):
            examples = self._examples.get(parameter.name, [])
            arity = spec.arity if parameter.variadic else 1
            if arity is None:
                arity = len(examples) or max(2, parameter.type.min_arity or 0)
            for position in range(arity):
                example = examples[position % len(examples)] if examples else None
                is_broadcast = spec.broadcast_input == index and not position
                shape = self._compute_shape(parameter, spec, example, is_broadcast)
                if shape is None:
                    return None
                element = self._select_element_type(parameter, spec, example)
                if parameter.name in spec.absent:
                    inputs.append(None)
                elif example is not None and parameter.name in (spec.preserved or ()):
                    inputs.append(self._resize_example(parameter, example, shape, element))
                    if inputs[-1] is None:
                        return None
                else:
                    sampler = _ValueSampler(rng, example, element, spec.values)
                    limit = self._get_index_limit(example, sizes)
                    inputs.append(sampler.draw_array(shape, limit, self._is_sorted(parameter)))
        return OpInvocation(self.definition, inputs, self._attributes)

    def _resize_example(
        self, parameter: TensorParameter, example: Array, shape: Shape, element: ElementType
    ) -> Array | None:
        """`example` resampled to `shape` and cast to `element`, or None if that is impossible."""
        if example.shape != shape:
            if not example.size:
                return None
            core_shape = example.shape[example.ndim - len(parameter.dims) :]
            loop_rank = len(shape) - len(core_shape)
            if example.shape[: example.ndim - len(core_shape)] != shape[:loop_rank]:
                # Broadcast first, so that the slices of different inputs stay paired.
                if not math.prod(self._example_loop):
                    return None
                slices = np.broadcast_to(example, self._example_loop + core_shape)
                example = np.resize(slices, shape[:loop_rank] + core_shape)
            for axis in range(loop_rank, len(shape)):
                # Evenly spaced indices preserve the order and both endpoints, as offsets need.
                indices = np.linspace(0, example.shape[axis] - 1, shape[axis]).round()
                example = example.take(indices.astype(np.intp), axis)
        if element is get_element_type(example.dtype):
            return example
        if element is STRING or example.dtype == object:
            return None
        return example.astype(np.float64).astype(element.dtype)

    def _compute_shape(
        self, parameter: TensorParameter, spec: CaseSpec, example: Array | None, is_broadcast: bool
    ) -> Shape | None:
        sizes = self.get_sizes(spec)
        if parameter.has_unknown_rank:  # Its relation to other shapes is unknown, so keep it.
            return (math.prod(spec.loop),) if example is None else example.shape
        try:
            core_shape = tuple(dim.evaluate(sizes) for dim in parameter.dims)
        except ZeroDivisionError:
            return None
        loop, inputs = spec.loop if parameter.type.loops else (), self._signature.inputs
        limit = MAX_CONSTANT_MULTIPLE * math.prod(dim.constant or 1 for dim in parameter.dims)
        if spec.preserved is not None and example is not None:
            limit = max(limit, 2 * example.size)
            if spec.loop == self._example_loop:
                loop = example.shape[: example.ndim - len(core_shape)]
        if is_broadcast and sum(other.type.loops + other.variadic for other in inputs) > 1:
            loop = (*loop[:-1], 1) if parameter is inputs[0] else loop[1:]
        shape = loop + core_shape
        is_valid = min(shape, default=0) >= 0 and math.prod(shape) <= max(limit, MAX_ELEMENTS)
        return shape if is_valid else None

    def _select_element_type(
        self, parameter: TensorParameter, spec: CaseSpec, example: Array | None
    ) -> ElementType:
        tensor = parameter.type
        if element := dict(spec.types).get(tensor.variable or ""):
            return element
        dtypes = [] if example is None else [example.dtype]
        for other in self._signature.inputs:
            if tensor.variable and other.type.variable == tensor.variable:
                dtypes += [array.dtype for array in self._examples.get(other.name, ())]
        dtypes += [self._attribute_values[tensor.type_attribute]] if tensor.type_attribute else []
        return (get_element_type(dtypes[0]) if dtypes else None) or tensor.elements[0]

    def _get_index_limit(self, example: Array | None, sizes: dict[str, int]) -> int | None:
        """Integers that were all below a dimension's size may be indices, so they stay below it."""
        if example is None or example.dtype.kind not in "iu" or not example.size:
            return None
        maximum = int(example.max())
        pairs = ((old, sizes[name]) for name, old in self._example_sizes.items() if name in sizes)
        return min((new - (old > maximum) for old, new in pairs if old >= maximum), default=None)

    def _is_sorted(self, parameter: TensorParameter) -> bool:
        has_axes = parameter.dims or parameter.has_unknown_rank
        examples = self._examples.get(parameter.name, []) if has_axes else []
        arrays = [a for a in examples if a.size and a.shape[-1:] > (1,) and a.dtype != object]
        return bool(arrays) and all(
            (a[..., 1:] >= a[..., :-1]).all() and (a[..., -1] > a[..., 0]).any() for a in arrays
        )


@dataclass(frozen=True)
class _ValueSampler:
    rng: np.random.Generator
    example: Array | None
    element: ElementType
    distribution: ValueDistribution

    def draw_array(self, shape: Shape, limit: int | None, is_sorted: bool) -> Array:
        if self.element is STRING:
            strings = np.array(_STRINGS, object)
            if self.example is not None and self.example.dtype == object and self.example.size:
                strings = self.example.ravel()
            return np.array(self.rng.choice(strings, shape), object)
        if self.element.kind == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        is_float = self.element.kind == "float"
        values = self._draw_floats(shape) if is_float else self._draw_integers(shape, limit)
        values = np.sort(values) if is_sorted and shape else values
        return np.asarray(values).astype(self.element.dtype)

    def _get_range(self, default: int, lowest: float, highest: float) -> tuple[Any, Any]:
        """Return the example's finite range or ±`default`, clamped to the dtype's limits."""
        low, high, values = -default, default, self.example
        if self.distribution == "unit":
            low, high = 0, 1
        elif values is not None and values.dtype != object:
            if values.dtype.kind not in "iu":
                values = values.astype(np.float64)
                values = values[np.isfinite(values)]
            if values.size:
                low, high = values.min().item(), values.max().item()
        return min(max(low, lowest), highest), max(min(high, highest), lowest)

    def _draw_integers(self, shape: Shape, limit: int | None) -> Array:
        info = ml_dtypes.iinfo(self.element.dtype)
        low, high = map(int, self._get_range(8, int(info.min), int(info.max)))
        if limit is not None and limit >= min(low, 0):
            low, high = max(min(low, limit), -limit - 1), min(high, limit)
        high = min(high, low + 2) if self.distribution == "ties" else high
        dtype = np.uint64 if low >= 0 else np.int64
        return self.rng.integers(low, high, shape, dtype, endpoint=True)

    def _draw_floats(self, shape: Shape) -> Array:
        info = ml_dtypes.finfo(self.element.dtype)
        low, high = self._get_range(3, float(info.min), float(info.max))
        if self.distribution == "ties":
            levels = [level for level in (low, -1, 0, 0.5, 1, high) if low <= level <= high]
            return self.rng.choice(np.array(levels, float), shape)
        weights = self.rng.random(shape)
        values = np.array(low * (1 - weights) + high * weights)
        specials = {"NaN": [np.nan], "infinities": [np.inf, -np.inf]}.get(self.distribution, [])
        # Few, and none in a short tensor: one NaN in a weight would make every output NaN.
        offsets = self.rng.permutation(values.size)[: min(6, values.size // 16)]
        for offset, special in zip(offsets, itertools.cycle(specials)):
            values.flat[offset] = special
        return values
