"""Dimensions: an int, a name, integer arithmetic over names, or a `?` size."""

import ast
import itertools
import numbers
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ortlab.errors import SignatureError

MAX_STEPS = 64

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "modulo": operator.mod,
    "min": min,
    "max": max,
}
_BINARY = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "divide",
    ast.Mod: "modulo",
}

# In postfix order: ("constant", 2), ("symbol", "n"), or an operation with no argument.
Step = tuple[str, int | str]


@dataclass(frozen=True)
class Dim:
    text: str
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return self.text if self.constant is not None else f'"{self.text}"'

    @property
    def names(self) -> list[str]:
        return [str(argument) for opcode, argument in self.steps if opcode == "symbol"]

    @property
    def symbol(self) -> str | None:
        """The name, if this dimension is a single symbol."""
        return self.names[0] if len(self.steps) == 1 and self.names else None

    @property
    def constant(self) -> int | None:
        return int(self.steps[0][1]) if len(self.steps) == 1 and not self.names else None

    @property
    def is_data_dependent(self) -> bool:
        return self.text.startswith("?")

    def split_factors(self, names: Collection[str]) -> tuple[list[str], "Dim | None"]:
        """Splits a product into its leading factors that are in `names`, and the rest, if any.

        A name is a product of one factor. Only names and ints count as factors.
        """
        factors, operators = [self.steps[0], *self.steps[1::2]], self.steps[2::2]
        if any(opcode != "multiply" for opcode, _ in operators) or self.is_data_dependent:
            return [], self
        texts = [str(argument) for _, argument in factors]
        if any(opcode in OPERATIONS for opcode, _ in factors) or texts[0] not in names:
            return [], self
        leading = list(itertools.takewhile(names.__contains__, texts))
        rest = " * ".join(texts[len(leading) :])
        return leading, parse_dim(rest) if rest else None

    def evaluate(self, sizes: Mapping[str, Any], operations: Mapping[str, Any] = OPERATIONS) -> Any:
        stack: list[Any] = []
        for opcode, argument in self.steps:
            if opcode in OPERATIONS:
                stack[-2:] = [operations[opcode](*stack[-2:])]
            else:
                stack.append(sizes[argument] if isinstance(argument, str) else argument)
        return stack[0]


def split_symbol(symbol: str) -> tuple[str, int | None]:
    """Splits "strides[0]" into the attribute's name and the index. Other symbols have no index."""
    name, _, index = symbol.removesuffix("]").partition("[")
    return name, int(index) if index else None


def parse_dim(subscript: object) -> Dim:
    if isinstance(subscript, bool) or not isinstance(subscript, numbers.Integral | str):
        raise SignatureError(f'{subscript!r} is not a dimension; write an int, "n" or "2 * n + 1"')
    text = str(subscript).strip()
    if text.startswith("?"):
        if not text[1:].isidentifier():
            raise SignatureError(f'a size that depends on the data is written "?k", not "{text}"')
        return Dim(text, (("symbol", text),))
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or isinstance(tree, ast.Tuple):
        raise SignatureError(f'cannot read the dimension "{text}"; give each its own string')
    dim = Dim(ast.unparse(tree), tuple(_to_postfix(tree, text)))
    if len(dim.steps) > MAX_STEPS:
        raise SignatureError(f'the dimension "{text}" has more than {MAX_STEPS} terms')
    if text.startswith("-") and not dim.names:
        raise SignatureError(f'the dimension {text} is negative; name a size that varies, as "n"')
    return dim


def _to_postfix(tree: ast.expr, text: str) -> Iterator[Step]:
    match tree:
        case ast.Constant(int(value)) if value < 2**62:
            yield "constant", int(value)
        case ast.Name(name):
            yield "symbol", name
        case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if index < 2**62:
            yield "symbol", f"{name}[{index:d}]"
        case ast.Subscript(ast.Name(name), ast.UnaryOp(ast.USub(), ast.Constant(int(index)))) if (
            index < 2**62
        ):
            yield "symbol", f"{name}[{-index}]"
        case ast.UnaryOp(ast.USub(), operand):
            yield from _to_postfix(ast.BinOp(ast.Constant(0), ast.Sub(), operand), text)
        case ast.BinOp(left, opcode, right) if type(opcode) in _BINARY:
            yield from (*_to_postfix(left, text), *_to_postfix(right, text))
            yield _BINARY[type(opcode)], 0
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            yield from (*_to_postfix(left, text), *_to_postfix(right, text), (name, 0))
        case _:
            raise SignatureError(
                f'the dimension "{text}" may use only ints, names, + - * // %, min and max, and '
                "a list attribute's item at a constant index, as strides[0]"
            )
