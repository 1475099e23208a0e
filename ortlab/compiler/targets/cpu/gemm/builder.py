"""Structured control flow, index arithmetic and vector memory access on llvmlite's builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

BOOL, INT8, INT16, INT32, INT64 = map(ir.IntType, (1, 8, 16, 32, 64))
FLOAT, DOUBLE, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
_POINTER_PARAMETERS = ("a", "next_a", "b", "c", "source", "target", "scratch", "closure")


def get_byte_size(llvm_type: Any) -> int:
    if isinstance(llvm_type, ir.VectorType):
        return llvm_type.count * get_byte_size(llvm_type.element)
    return llvm_type.width // 8 if isinstance(llvm_type, ir.IntType) else 4 << (llvm_type == DOUBLE)


def get_suffix(vector_type: Any) -> str:
    """The name of `vector_type` in an overloaded intrinsic."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def unwrap_value(value: Any) -> Any:
    """The LLVM value of a `Scalar`, of an int, or of an LLVM value."""
    return INT64(int(value)) if isinstance(value, int) else getattr(value, "llvm_value", value)


def _define_operator(instruction: str, *predicate: str) -> Callable[[Scalar, Any], Scalar]:
    def emit_operator(left: Scalar, right: Any) -> Scalar:
        emit = getattr(left.builder, instruction)
        return Scalar(left.builder, emit(*predicate, left.llvm_value, unwrap_value(right)))

    return emit_operator


class Scalar:
    """An `i64`, `i1` or pointer whose operators emit instructions. Pointer offsets are in bytes."""

    def __init__(self, builder: Builder, value: Any) -> None:
        self.builder, self.llvm_value = builder, unwrap_value(value)

    def __add__(self, other: Any) -> Scalar:
        builder, value, offset = self.builder, self.llvm_value, unwrap_value(other)
        if isinstance(value.type, ir.PointerType):
            return Scalar(builder, builder.gep(value, [offset], source_etype=INT8))
        return Scalar(builder, builder.add(value, offset))

    def __invert__(self) -> Scalar:
        return Scalar(self.builder, self.builder.not_(self.llvm_value))

    __sub__, __mul__ = _define_operator("sub"), _define_operator("mul")
    __floordiv__, __mod__ = _define_operator("udiv"), _define_operator("urem")
    __and__, __or__ = _define_operator("and_"), _define_operator("or_")
    __lt__, __le__ = _define_operator("icmp_signed", "<"), _define_operator("icmp_signed", "<=")
    __gt__, __ge__ = _define_operator("icmp_signed", ">"), _define_operator("icmp_signed", ">=")
    equals = _define_operator("icmp_signed", "==")

    def select(self, if_true: Any, if_false: Any) -> Scalar:
        values = map(unwrap_value, (self, if_true, if_false))
        return Scalar(self.builder, self.builder.select(*values))

    def minimum(self, other: Any) -> Scalar:
        return (self < other).select(self, other)

    def maximum(self, other: Any) -> Scalar:
        return (self > other).select(self, other)

    def divide_up(self, divisor: int) -> Scalar:
        return (self + (divisor - 1)) // divisor


class Builder(ir.IRBuilder):
    """Defines one function. `arguments` has a `Scalar` for each name in `parameters`."""

    def __init__(
        self, module: Any, name: str, parameters: Sequence[str], return_type: Any = VOID
    ) -> None:
        types = [POINTER if p in _POINTER_PARAMETERS else INT64 for p in parameters]
        function = ir.Function(module, ir.FunctionType(return_type, types), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        values = (Scalar(self, value) for value in function.args)
        self.arguments = SimpleNamespace(**dict(zip(parameters, values, strict=True)))

    def allocate_stack(self, llvm_type: Any) -> Scalar:
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        slot = self.alloca(llvm_type)
        slot.type, slot.align = POINTER, 64
        self.position_at_end(block)
        return Scalar(self, slot)

    def create_variable(self, initial_value: Any) -> Variable:
        return Variable(self, unwrap_value(initial_value))

    @contextmanager
    def emit_while(self, emit_condition: Callable[[], Scalar]) -> Iterator[None]:
        header, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(header)
        self.position_at_end(header)
        self.cbranch(emit_condition().llvm_value, body, end)
        self.position_at_end(body)
        yield
        self.branch(header)
        self.position_at_end(end)

    @contextmanager
    def emit_range(self, stop: Any, step: Any = 1, *, start: Any = 0) -> Iterator[Scalar]:
        counter = self.create_variable(start)
        with self.emit_while(lambda: counter.load_scalar() < stop):
            index = counter.load_scalar()
            yield index
            counter.store(index + step)

    def emit_if(self, condition: Scalar) -> Any:
        return self.if_then(condition.llvm_value)

    def emit_if_else(self, condition: Scalar) -> Any:
        return self.if_else(condition.llvm_value)

    def call_function(self, callee: Any, *arguments: Any) -> Any:
        return self.call(callee, list(map(unwrap_value, arguments)))

    def call_external(self, name: str, return_type: Any, *arguments: Any) -> Any:
        prototype = ir.FunctionType(return_type, [unwrap_value(a).type for a in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, prototype, name)
        return self.call_function(callee, *arguments)

    def call_by_index(self, callees: Sequence[Any], index: Scalar, *arguments: Any) -> None:
        end = self.append_basic_block()
        switch = self.switch(index.llvm_value, end)
        for case, callee in enumerate(callees):
            switch.add_case(INT64(case), block := self.append_basic_block())
            self.position_at_end(block)
            self.call_function(callee, *arguments)
            self.branch(end)
        self.position_at_end(end)

    def add_values(self, left: Any, right: Any) -> Any:
        is_integer = isinstance(getattr(left.type, "element", left.type), ir.IntType)
        return self.add(left, right) if is_integer else self.fadd(left, right)

    def shuffle_lanes(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def interleave_vectors(self, vectors: Sequence[Any]) -> Any:
        if len(vectors) == 1:
            return vectors[0]
        even, odd = (self.interleave_vectors(vectors[start::2]) for start in (0, 1))
        count = even.type.count
        return self.shuffle_lanes(even, odd, [i // 2 + i % 2 * count for i in range(2 * count)])

    def broadcast_value(self, value: Any, lane_count: int) -> Any:
        vector = self.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
        return self.shuffle_lanes(vector, vector, [0] * lane_count)

    def load_value(self, address: Scalar, llvm_type: Any, count: Scalar | None = None) -> Any:
        """With `count`, only that many lanes are read, and the others are zero."""
        if count is None:
            return self.load(address.llvm_value, typ=llvm_type, align=1)
        name, mask = (
            f"llvm.masked.load.{get_suffix(llvm_type)}.p0",
            self.make_mask(llvm_type, count),
        )
        return self.call_external(name, llvm_type, address, INT32(1), mask, llvm_type(None))

    def store_value(self, address: Scalar, value: Any, count: Scalar | None = None) -> None:
        """With `count`, only that many lanes are written."""
        if count is None:
            self.store(value, address.llvm_value, align=1)
            return
        name, mask = (
            f"llvm.masked.store.{get_suffix(value.type)}.p0",
            self.make_mask(value.type, count),
        )
        self.call_external(name, VOID, value, address, INT32(1), mask)

    def prefetch_line(self, address: Scalar, cache_level: int) -> None:
        """Start loading a line into the L1 or L2 cache. `address` need not be valid."""
        self.call_external("llvm.prefetch.p0", VOID, address, *map(INT32, (0, 4 - cache_level, 1)))

    def update_memory(
        self, updates: Sequence[tuple[Scalar, Any]], accumulate: Scalar, count: Scalar | None = None
    ) -> None:
        """Store each value at its address, or add it there if `accumulate` is not 0."""
        with self.emit_if_else(accumulate.equals(0)) as (overwriting, adding):
            with overwriting:
                for address, value in updates:
                    self.store_value(address, value, count)
            with adding:
                # Loads come first, since a load stalls after a masked store that it overlaps.
                sums = [self.add_values(self.load_value(a, v.type, count), v) for a, v in updates]
                for (address, _), value in zip(updates, sums, strict=True):
                    self.store_value(address, value, count)

    def make_mask(self, vector_type: Any, count: Scalar) -> Any:
        """A vector of `i1`, whose first `count` lanes are true."""
        lane_count = vector_type.count
        limit = self.broadcast_value(self.trunc(count.llvm_value, INT32), lane_count)
        return self.icmp_signed("<", limit.type(list(range(lane_count))), limit)


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, builder: Builder, initial_value: Any) -> None:
        self._builder, self._type = builder, initial_value.type
        self._slot = builder.allocate_stack(self._type)
        self.store(initial_value)

    def load(self) -> Any:
        return self._builder.load_value(self._slot, self._type)

    def load_scalar(self) -> Scalar:
        return Scalar(self._builder, self.load())

    def store(self, value: Any) -> None:
        self._builder.store_value(self._slot, unwrap_value(value))
