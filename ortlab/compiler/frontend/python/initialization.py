"""Proves, on numba's typed IR, that a kernel writes every element of an output before reading it.

Such an output need not be zeroed. The proof is conservative: it models stores in `range` loops of
step 1, and any other use of the array must come after the stores that cover it.
"""

import operator
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numba.core import ir, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.unsafe import eh

from ortlab.compiler.frontend.python import linear_forms
from ortlab.compiler.frontend.python.linear_forms import LinearForm
from ortlab.compiler.frontend.python.matmul import MATMUL

Position = tuple[int, int]  # A block's label, and a statement's index in the block.
Interval = tuple[LinearForm, LinearForm]  # Start and stop.
Box = tuple[Interval, ...]
Shape = Sequence[LinearForm]
Index = Sequence[LinearForm | None]  # None for an axis that the access spans.

_ZERO, _ONE = linear_forms.make_constant(0), linear_forms.make_constant(1)
_MAX_CONSTANT = 2**31  # Linear forms do not model int64 overflow.
_OPERATIONS = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.floordiv: "divide",
    operator.mod: "modulo",
}
_STORES = ir.SetItem | ir.StaticSetItem
_METADATA_ATTRIBUTES = ("shape", "size", "ndim", "dtype")


class _UnprovableError(Exception):
    """A construct that the analysis does not model."""


class _WrittenRegion(NamedTuple):
    """A box that is written on every path to a return."""

    box: Box
    outer_loop: Any  # None for stores outside all loops.
    stores: Sequence[Position]


class InitializationAnalysis:
    """`shapes` has the array arguments, and `sizes` the integer ones, by argument index."""

    def __init__(self, state: Any, shapes: dict[int, Shape], sizes: dict[int, LinearForm]) -> None:
        self._types, self._shapes, self._sizes = state.typemap, shapes, sizes
        blocks = state.func_ir.blocks
        self._graph = compute_cfg_from_blocks(blocks)
        self._dominators = self._graph.dominators()
        self._statements = {
            (label, index): statement
            for label in self._graph.nodes()
            for index, statement in enumerate(blocks[label].body)
            if not isinstance(statement, ir.Del)
        }
        self._returns = {b for (b, _), s in self._statements.items() if isinstance(s, ir.Return)}
        self._definitions = self._find_single_definitions()
        # In a `try`, a store that raises is skipped and the kernel continues.
        values = (s.value for s in self._statements.values() if isinstance(s, ir.Assign))
        self._has_handlers = any(self._is_call(value, eh.mark_try_block) for value in values)
        self._forms: dict[str, LinearForm] = {}
        self._varying_terms: set[Any] = set()  # The terms that can differ between iterations.

    def is_written_first(self, argument: int) -> bool:
        if self._has_handlers:
            return False
        shape = self._shapes[argument]
        stores: dict[Position, Any] = {}
        reads: dict[Position, Any] = {}
        for position, statement in self._statements.items():
            uses = [var for var in _list_uses(statement) if self._get_argument(var) == argument]
            if not uses or self._is_metadata_use(statement):
                continue
            is_store = isinstance(statement, _STORES) and uses == [statement.target]
            access = statement.value if isinstance(statement, ir.Assign) else statement
            if uses == self._get_product_output(access):
                stores[position] = [None] * len(shape)
                continue
            is_load = _get_op(access) in ("getitem", "static_getitem") and uses == [access.value]
            try:
                index = self._evaluate_index(access, shape) if is_store or is_load else None
            except _UnprovableError:
                index = None
            (stores if is_store else reads)[position] = index
        regions = list(self._find_regions(stores, shape))
        if not _is_shape_covered([region.box for region in regions], shape):
            return False
        for position, index in reads.items():
            written_boxes = [region.box for region in regions if self._is_after(region, position)]
            same_index = [store for store in stores if index is not None and stores[store] == index]
            is_stored = any(self._is_dominator(store, position) for store in same_index)
            if not is_stored and not _is_shape_covered(written_boxes, shape):
                return False
        return True

    def _is_dominator(self, first: Position, second: Position) -> bool:
        return first < second if first[0] == second[0] else first[0] in self._dominators[second[0]]

    def _find_single_definitions(self) -> dict[str, Position]:
        """The variables in SSA form: assigned once, at a position that dominates each use."""
        assignments = defaultdict(list)
        for position, statement in self._statements.items():
            if isinstance(statement, ir.Assign):
                assignments[statement.target.name].append(position)
        definitions = {name: sites[0] for name, sites in assignments.items() if len(sites) == 1}
        for position, statement in self._statements.items():
            for var in _list_uses(statement):
                if (site := definitions.get(var.name)) and not self._is_dominator(site, position):
                    del definitions[var.name]
        return definitions

    def _resolve_copies(self, var: Any) -> tuple[str, Any]:
        """The variable that `var` is a copy of, and its definition, or None if it has several."""
        while var.name in self._definitions:
            value = self._statements[self._definitions[var.name]].value
            if not isinstance(value, ir.Var):
                return var.name, value
            var = value
        return var.name, None

    def _get_expression(self, var: Any, op: str) -> Any:
        _, value = self._resolve_copies(var)
        if _get_op(value) != op:
            raise _UnprovableError
        return value

    def _get_argument(self, var: Any) -> int | None:
        _, value = self._resolve_copies(var)
        return value.index if isinstance(value, ir.Arg) else None

    def _is_call(self, value: Any, function: Any) -> bool:
        if _get_op(value) != "call" or value.kws or value.vararg:
            return False
        _, callee = self._resolve_copies(value.func)
        return isinstance(callee, ir.Global | ir.FreeVar) and callee.value is function

    def _get_product_output(self, value: Any) -> list[Any]:
        """The `out` of a call to `np.matmul`, which overwrites all of it; else an empty list."""
        if _get_op(value) != "call" or value.vararg or self._types[value.func.name] != MATMUL:
            return []
        return [*value.args[2:], *(var for name, var in value.kws if name == "out")]

    def _is_metadata_use(self, statement: Any) -> bool:
        if not isinstance(statement, ir.Assign):
            return False
        if isinstance(statement.value, ir.Var):  # The uses of the copy are examined instead.
            return statement.target.name in self._definitions
        if _get_op(statement.value) == "getattr":
            return statement.value.attr in _METADATA_ATTRIBUTES
        return self._is_call(statement.value, len)

    def _evaluate_variable(self, var: Any) -> LinearForm:
        name, value = self._resolve_copies(var)
        if value is None or types.unliteral(self._types[name]) != types.int64:
            raise _UnprovableError
        if name not in self._forms:
            try:
                self._forms[name] = self._evaluate_definition(value)
            except _UnprovableError:
                term = ("variable", name)
                self._forms[name] = linear_forms.make_term(term)
                if self._graph.in_loops(self._definitions[name][0]):
                    self._varying_terms.add(term)
        return self._forms[name]

    def _is_varying(self, form: LinearForm) -> bool:
        return any(term in self._varying_terms for term, _ in form)

    def _evaluate_definition(self, value: Any) -> LinearForm:
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return _convert_constant(value.value)
        if isinstance(value, ir.Arg) and value.index in self._sizes:
            return self._sizes[value.index]
        if self._is_call(value, len):
            return self._get_shape(value.args[0])[0]
        op = _get_op(value)
        if op == "getattr" and value.attr == "size" and len(self._get_shape(value.value)) == 1:
            return self._get_shape(value.value)[0]
        if op == "static_getitem" and isinstance(value.index, int):
            _, source = self._resolve_copies(value.value)
            sequence = source.value if _get_op(source) == "exhaust_iter" else value.value
            attribute = self._get_expression(sequence, "getattr")
            if attribute.attr == "shape":
                return self._get_shape(attribute.value)[value.index]
        if op == "binop" and value.fn in _OPERATIONS:
            name = _OPERATIONS[value.fn]
            left, right = self._evaluate_variable(value.lhs), self._evaluate_variable(value.rhs)
            if name in ("add", "subtract") or not self._is_varying(left | right):
                return linear_forms.apply_operation(name, left, right)
        raise _UnprovableError

    def _get_shape(self, var: Any) -> Shape:
        argument = self._get_argument(var)
        if argument is None or not self._shapes.get(argument):
            raise _UnprovableError
        return self._shapes[argument]

    def _evaluate_index(self, access: Any, shape: Shape) -> Index:
        if isinstance(access.index, ir.Var):
            _, value = self._resolve_copies(access.index)
            variables = value.items if _get_op(value) == "build_tuple" else [access.index]
            items = list(map(self._evaluate_axis, variables))
        elif access.index is ...:
            items = []
        else:
            constants = access.index if isinstance(access.index, tuple) else [access.index]
            items = [
                None if isinstance(item, slice) and item == slice(None) else _convert_constant(item)
                for item in constants
            ]
        return items + [None] * (len(shape) - len(items))

    def _evaluate_axis(self, var: Any) -> LinearForm | None:
        _, value = self._resolve_copies(var)
        is_slice = self._is_call(value, slice)
        is_full = is_slice and all(self._types[bound.name] == types.none for bound in value.args)
        return None if is_full else self._evaluate_variable(var)

    def _is_reachable(self, start: int, targets: Container[int], excluded: Iterable[int]) -> bool:
        visited, pending = set(excluded), [start]
        while pending:
            if (label := pending.pop()) not in visited:
                if label in targets:
                    return True
                visited.add(label)
                pending += [successor for successor, _ in self._graph.successors(label)]
        return False

    def _read_range_loop(self, loop: Any) -> tuple[Any, Interval, int]:
        """The counter's term, its range, and the first block of the body."""
        header = [self._statements[key] for key in self._statements if key[0] == loop.header]
        branch = header[-1]
        if not isinstance(branch, ir.Branch) or branch.falsebr in loop.body:
            raise _UnprovableError
        pair = self._get_expression(branch.cond, "pair_second").value
        iterator = self._get_expression(pair, "iternext").value
        _, call = self._resolve_copies(self._get_expression(iterator, "getiter").value)
        assignments = [s for s in header if isinstance(s, ir.Assign)]
        firsts = [s for s in assignments if _get_op(s.value) == "pair_first"]
        counters = [s.target for s in firsts if s.value.value == pair]
        if not self._is_call(call, range) or len(counters) != 1:
            raise _UnprovableError
        bounds = [self._evaluate_variable(bound) for bound in call.args]
        start, stop, *step = [_ZERO, *bounds] if len(bounds) == 1 else bounds
        if step not in ([], [_ONE]) or self._is_varying(start | stop):
            raise _UnprovableError
        ((term, _),) = self._evaluate_variable(counters[0])
        return term, (start, stop), branch.truebr

    def _compute_box(self, index: Index, loops: Sequence[Any], shape: Shape) -> Box:
        ranges = {term: bounds for term, bounds, _ in map(self._read_range_loop, loops)}
        box = []
        for item, size in zip(index, shape, strict=True):
            if item is None:
                box.append((_ZERO, size))
                continue
            start, stop = _ZERO, _ONE
            if counter := next((term for term in ranges if (term, 1) in item), None):
                start, stop = ranges.pop(counter)
                item = linear_forms.subtract(item, linear_forms.make_term(counter))
            if self._is_varying(item):
                raise _UnprovableError
            box.append((linear_forms.add(item, start), linear_forms.add(item, stop)))
        if ranges:  # A loop that indexes no axis may have zero iterations.
            raise _UnprovableError
        return tuple(box)

    def _find_regions(self, stores: dict[Position, Any], shape: Shape) -> Iterator[_WrittenRegion]:
        # The branches of an `if` together cover an index at which each of them stores.
        groups = defaultdict(list)
        for position, index in stores.items():
            if index is not None:
                groups[tuple(index), tuple(self._graph.in_loops(position[0]))].append(position)
        for (index, loops), positions in groups.items():
            try:
                box = self._compute_box(index, loops, shape)
            except _UnprovableError:
                continue
            if self._is_always_executed({label for label, _ in positions}, loops):
                yield _WrittenRegion(box, loops[-1] if loops else None, positions)

    def _is_always_executed(self, labels: set[int], loops: Sequence[Any]) -> bool:
        """Whether a call that returns has run one of `labels` in each iteration of `loops`."""
        for loop in loops:  # From the innermost.
            *_, body = self._read_range_loop(loop)
            can_skip = self._is_reachable(body, [loop.header], labels)
            if can_skip or self._is_reachable(body, self._returns, [loop.header]):
                return False
            labels = {loop.header}
        return not self._is_reachable(self._graph.entry_point(), self._returns, labels)

    def _is_after(self, region: _WrittenRegion, position: Position) -> bool:
        if region.outer_loop is None:
            return any(self._is_dominator(store, position) for store in region.stores)
        *_, body = self._read_range_loop(region.outer_loop)
        header, label = region.outer_loop.header, position[0]
        is_dominated = label != header and header in self._dominators[label]
        return is_dominated and not self._is_reachable(body, [label], [header])


def _list_uses(statement: Any) -> list[Any]:
    if not isinstance(statement, ir.Assign):
        return list(statement.list_vars())
    if isinstance(statement.value, ir.Var):
        return [statement.value]
    return list(statement.value.list_vars()) if isinstance(statement.value, ir.Inst) else []


def _get_op(value: Any) -> str | None:
    return value.op if isinstance(value, ir.Expr) else None


def _convert_constant(value: Any) -> LinearForm:
    if type(value) is not int or abs(value) >= _MAX_CONSTANT:
        raise _UnprovableError
    return linear_forms.make_constant(value)


def _is_shape_covered(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether some of `boxes` span all axes but one, and on that one join from 0 to its size."""
    full = tuple((_ZERO, size) for size in shape)
    for axis, size in enumerate(shape):
        intervals = [b[axis] for b in boxes if (*b[:axis], full[axis], *b[axis + 1 :]) == full]
        reached = {_ZERO}
        for _ in intervals:
            reached |= {stop for start, stop in intervals if start in reached}
        if size in reached:
            return True
    return False
