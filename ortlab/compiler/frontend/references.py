"""Static analysis of bytecode: the access paths by which a function reads outer values."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


class Subscript(NamedTuple):
    key: Any


# A global or free variable, then attribute names and constant subscripts.
AccessPath = tuple[Any, ...]


class References(NamedTuple):
    paths: tuple[AccessPath, ...]
    imports: tuple[str, ...]  # As in the `import` statement: a relative name starts with dots.
    names: frozenset[str]  # Every name and string constant, any of which may name an attribute.


@lru_cache(maxsize=4096)
def find_references(code: CodeType) -> References:
    """The references of `code` and of the functions nested in it."""
    paths: list[AccessPath] = []
    imports: list[str] = []
    names: set[str] = set()
    for nested_code, free_names in _walk_code(code, set(code.co_freevars)):
        instructions = [i for i in dis.get_instructions(nested_code) if i.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            opname, name = instruction.opname, instruction.argval
            if opname in _GLOBAL_LOADS or (opname in _CELL_LOADS and name in free_names):
                paths.append((name, *_read_accessors(instructions, index + 1)))
            elif opname == "IMPORT_NAME":
                imports.append("." * instructions[index - 2].argval + name)
        names.update(nested_code.co_names)
        for constant in nested_code.co_consts:
            items = constant if isinstance(constant, tuple) else (constant,)
            names.update(item for item in items if isinstance(item, str))
    return References(tuple(dict.fromkeys(paths)), tuple(imports), frozenset(names))


def _walk_code(code: CodeType, free_names: set[str]) -> Iterator[tuple[CodeType, set[str]]]:
    yield code, free_names
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _walk_code(nested_code, free_names & set(nested_code.co_freevars))


def _read_accessors(instructions: list[dis.Instruction], index: int) -> Iterator[str | Subscript]:
    while index + 1 < len(instructions):
        current, following = instructions[index : index + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if current.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield current.argval
            index += 1
        elif current.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript:
            yield Subscript(current.argval)
            index += 2
        else:
            return
