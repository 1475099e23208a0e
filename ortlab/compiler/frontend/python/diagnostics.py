"""Translates numba's exceptions into compile errors that refer to the user's source."""

import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import types

from ortlab.compiler.frontend.captures import Captures
from ortlab.compiler.frontend.python.source_locations import Location, find_loads
from ortlab.errors import CompileError, format_location

READ_ONLY_MESSAGE = "an input, or a captured array, is read-only"
_MESSAGE_TEMPLATES = {  # By the pattern of numba's message.
    r"setitem\(readonly|Cannot modify readonly": READ_ONLY_MESSAGE,
    r"setitem\((?:Uni)?Tuple": "a tuple, or a captured list, is read-only",
    r"format spec in f-strings|FORMAT_WITH_SPEC": "an f-string cannot have a format spec here",
}
_FUNCTION_REPR = r"Function\(<(?:built-in function|function|ufunc|class) \'?([\w.]+)[^)]*\)"


def explain_unsupported_call(
    name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> str:
    """The message for a call of a NumPy function or array method with these argument types."""
    items = [str(types.unliteral(argument)) for argument in arguments]
    items += [f"{keyword}={types.unliteral(value)}" for keyword, value in keywords.items()]
    method = name.removeprefix("np.")
    if "keepdims" in keywords and method in ("var", "std", "prod", "any", "all"):
        return (
            f"`{method}` takes no `keepdims` here. A kernel gets one slice, without the loop "
            f"dimensions, so a plain `.{method}()` may be enough"
        )
    return f"in a compiled kernel, `{name}` does not take the arguments ({', '.join(items)})"


def translate_error(
    error: Exception, captures: Captures, keywords: Collection[str]
) -> CompileError:
    """Reduce numba's error to its cause and the user's source lines.

    `keywords` are the keyword-only parameters that the kernel may declare.
    """
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error) or "numba cannot compile this")
    locations, message = _find_locations(error, text, captures), _extract_cause(text)
    if isinstance(error, AttributeError) and error.name:
        suggestions = difflib.get_close_matches(error.name, dir(error.obj), n=1)
        message += "".join(f"; did you mean `{name}`?" for name in suggestions)
    if match := re.search(r"name '(\w+)' is not defined", message):
        locations = _locate_undefined_name(match[1], text, captures) + locations
        if match[1] in keywords:
            message += f"; add it to the kernel's parameters, as `*, {match[1]}`"
    by_line: dict[tuple[str, int], Location] = {}
    for location in locations or [_locate_kernel(captures)]:
        by_line.setdefault((location.filename, location.line), location)
    lines = [format_location(file, line) for file, line in reversed(by_line)]
    diagnostics = dict.fromkeys(location.to_diagnostic(message) for location in by_line.values())
    return CompileError("\n".join([*lines, f"  {message}"]), list(diagnostics))


def _find_locations(error: Exception, text: str, captures: Captures) -> list[Location]:
    """The locations in the user's functions, innermost first."""
    codes = [function.__code__ for function in captures.functions]
    files = {code.co_filename for code in codes}
    frames = re.findall(r"(?:During: .* at|Raised from) (.*) \((\d+)\)", text)
    if locations := [Location(file, int(line)) for file, line in frames if file in files]:
        return locations
    if (location := getattr(error, "loc", None)) and location.filename in files:
        return [Location(location.filename, location.line)]
    if isinstance(error, AttributeError) and error.name:
        # numba reads module attributes without a location.
        opnames = "LOAD_ATTR", "LOAD_METHOD"
        return [load for code in codes for load in find_loads(code, error.name, opnames)][:1]
    return []


def _locate_undefined_name(name: str, text: str, captures: Captures) -> list[Location]:
    """numba reports only the calls that lead to the function in which `name` is undefined."""
    callees = re.findall(r"During: resolving callee type: function (\w+)", text)[:1]
    functions = [function for function in captures.functions if name not in function.__globals__]
    functions.sort(key=lambda function: function.__name__ not in callees)
    opnames = "LOAD_GLOBAL", "LOAD_DEREF"
    return [load for f in functions for load in find_loads(f.__code__, name, opnames)][:1]


def _locate_kernel(captures: Captures) -> Location:
    code = captures.functions[0].__code__
    return Location(code.co_filename, code.co_firstlineno + 1)


def _extract_cause(text: str) -> str:
    text = re.sub(r"Failed in \w+ mode pipeline \(step: [^)]*\)\n", "", text).strip()
    text = re.split(r"\n\s*(?:File \"|During: |There are \d+ candidate|Known signatures)", text)[0]
    text = re.sub(_FUNCTION_REPR, r"`\1`", text)
    text = re.sub(r"\s+", " ", text.replace(">>>", "").partition(". Raised from")[0]).strip()
    for pattern, template in _MESSAGE_TEMPLATES.items():
        if match := re.search(pattern, text):
            return match.expand(template)
    if match := re.search(r"signature: (\w+)\((?:readonly )?array\([^)]*\)\)$", text):
        name = match[1]
        if hasattr(math, name) and isinstance(getattr(np, name, None), np.ufunc):
            return f"{text}; `math.{name}` takes a number, and `np.{name}` an array"
    return text
