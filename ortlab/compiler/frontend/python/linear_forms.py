"""Integer expressions in a normal form, so that equal forms have equal values."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from ortlab.schema.dims import OPERATIONS, Dim

# A sum of (term, coefficient) pairs. The constant's term is None; other terms are opaque.
LinearForm = frozenset[tuple[Hashable, int]]


def _sum_terms(pairs: Iterable[tuple[Hashable, int]]) -> LinearForm:
    totals: Counter[Hashable] = Counter()
    for term, coefficient in pairs:
        totals[term] += coefficient
    return frozenset(pair for pair in totals.items() if pair[1])


def make_constant(value: int) -> LinearForm:
    return _sum_terms([(None, value)])


def make_term(term: Hashable) -> LinearForm:
    return frozenset([(term, 1)])


def _get_constant(form: LinearForm) -> int | None:
    return None if any(term is not None for term, _ in form) else dict(form).get(None, 0)


def apply_operation(name: str, left: LinearForm, right: LinearForm) -> LinearForm:
    """`name` is a key of `OPERATIONS`. A result that is not linear is a new opaque term."""
    if name in ("add", "subtract"):
        sign = 1 if name == "add" else -1
        return _sum_terms([*left, *((term, sign * value) for term, value in right)])
    if name == "multiply" and _get_constant(left) is not None:
        left, right = right, left
    constant = _get_constant(right)
    if name == "multiply" and constant is not None:
        return _sum_terms((term, value * constant) for term, value in left)
    if name == "divide" and constant and all(value % constant == 0 for _, value in left):
        return _sum_terms((term, value // constant) for term, value in left)
    is_commutative = name in ("multiply", "min", "max")
    return make_term((name, frozenset([left, right]) if is_commutative else (left, right)))


def convert_dim(dim: Dim) -> LinearForm:
    stack: list[LinearForm] = []
    for action, argument in dim.steps:
        if action in OPERATIONS:
            right = stack.pop()
            stack.append(apply_operation(action, stack.pop(), right))
        elif action == "symbol":
            stack.append(make_term(argument))
        else:
            stack.append(make_constant(int(argument)))
    return stack[0]


add: Callable[[LinearForm, LinearForm], LinearForm] = partial(apply_operation, "add")
subtract: Callable[[LinearForm, LinearForm], LinearForm] = partial(apply_operation, "subtract")
