"""Locates parameters and names in a function's source, as diagnostics."""

import ast
import dis
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from ortlab.errors import Diagnostic


class Location(NamedTuple):
    filename: str
    line: int
    byte_column: int = 0  # 1-based, in UTF-8. 0 means the whole line.

    def to_diagnostic(self, message: str) -> Diagnostic:
        source = "".join(linecache.getlines(self.filename))
        return Diagnostic.from_byte_column(source, self.line, self.byte_column, message)


def locate_parameter(function: Callable[..., Any], name: str | None = None) -> Location:
    """The location of the parameter `name`, or else the line of the `def`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return Location("", 1)
    filename, first_line = code.co_filename, code.co_firstlineno
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:  # The file has changed since it was imported.
        return Location(filename, first_line)
    for node in nodes:
        if not isinstance(node, ast.FunctionDef):
            continue
        if min([node.lineno, *(item.lineno for item in node.decorator_list)]) == first_line:
            for parameter in ast.walk(node.args):
                if isinstance(parameter, ast.arg) and parameter.arg == name:
                    return Location(filename, parameter.lineno, parameter.col_offset + 1)
            return Location(filename, node.lineno)
    return Location(filename, first_line)


def find_loads(code: CodeType, name: str, opnames: Iterable[str]) -> Iterator[Location]:
    """Each instruction among `opnames` that reads `name`, in `code` and its nested functions."""
    for instruction in dis.get_instructions(code):
        positions = instruction.positions
        if isinstance(instruction.argval, CodeType):
            yield from find_loads(instruction.argval, name, opnames)
        elif instruction.opname in opnames and instruction.argval == name and positions:
            # An attribute's instruction starts at its object, so count back from its end.
            end = positions.end_col_offset
            column = 0 if end is None else end - len(name.encode()) + 1
            yield Location(code.co_filename, positions.end_lineno or code.co_firstlineno, column)
