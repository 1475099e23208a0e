"""Sums and products of symbolic sizes, in a canonical form: equal values are equal extents."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable

Extent = int | str  # A size, or the name of one. Equal names are equal sizes.

_SEPARATOR = "\x1f"  # Not "*", which a model's own dimension names may contain.


def get_factors(extent: Extent) -> tuple[int, Counter[str]]:
    """Return the constant factor and the symbols of `extent`."""
    if isinstance(extent, int):
        return extent, Counter()
    if not extent.startswith(_SEPARATOR):
        return 1, Counter([extent])
    _, coefficient, *symbols = extent.split(_SEPARATOR)
    return (
        (int(coefficient), Counter(symbols)) if coefficient.isdecimal() else (1, Counter([extent]))
    )


def _make_extent(coefficient: int, symbols: Counter[str]) -> Extent:
    names = sorted(symbols.elements())
    if not names or not coefficient:
        return coefficient
    if (coefficient, len(names)) == (1, 1):
        return names[0]
    return _SEPARATOR.join(["", str(coefficient), *names])


def multiply_extents(extents: Iterable[Extent]) -> Extent:
    """The extents must not be negative."""
    factors = list(map(get_factors, extents))
    coefficient = math.prod(coefficient for coefficient, _ in factors)
    return _make_extent(coefficient, sum((symbols for _, symbols in factors), Counter()))


def add_extents(extents: Iterable[Extent]) -> Extent:
    """Return an int, or a symbol that every sum of these terms shares. None may be negative."""
    terms = list(extents)
    constant = sum(term for term in terms if isinstance(term, int))
    symbols = sorted(term for term in terms if isinstance(term, str))
    if len(symbols) + bool(constant) <= 1:
        return symbols[0] if symbols else constant
    return f"?sum{hashlib.sha256(repr((constant, symbols)).encode()).hexdigest()[:32]}"


def divide_extents(dividend: Extent, divisor: Extent) -> Extent | None:
    """Return the quotient if it is exact for all values of the symbols."""
    (a, a_symbols), (b, b_symbols) = get_factors(dividend), get_factors(divisor)
    if b <= 0 or a % b or b_symbols - a_symbols:
        return None
    return _make_extent(a // b, a_symbols - b_symbols)
