"""Snapshots of the values that a function captures, and the detection of changes to them."""

import array
import enum
import functools
import hashlib
import importlib.util
import inspect
import math
import operator
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from ortlab.compiler.frontend.references import AccessPath, Subscript, find_references
from ortlab.compiler.packed_matrix import is_pack_matrix
from ortlab.errors import CompileError

# The compiler identifies their functions by name, and does not read their code.
_STANDARD_INTRINSICS = ("builtins", "cmath", "heapq", "math", "operator", "_operator", "random")
_INTRINSIC_PACKAGES = (*_STANDARD_INTRINSICS, "numba", "numpy", "scipy")
MAX_FUNCTIONS = 1000

_ABSENT = object()
_PROCESS_TOKEN = os.urandom(8).hex()
_POLLED_BYTES_PER_ITEM = 512  # Comparing this many bytes costs about as much as one list item.
_SCALAR_TYPES = (int, float, complex, str, bytes, slice, range, np.generic, np.dtype)
_ARRAY_METADATA = ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes")
_get_array_layout = operator.attrgetter("shape", "strides", "dtype")
# Code that uses one of these names can read an attribute without naming it.
_REFLECTION_NAMES = frozenset(
    {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
    | {"asdict", "astuple", "getmembers", "eval"}
)
_FILE_READERS = ("open", "load", "loadtxt", "genfromtxt", "fromfile")
_WRITE_ONLY_METHODS = ("append", "appendleft", "extend", "insert", "add", "update", "clear")
_WRAPPED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
    partial: ("func", "args", "keywords"),
    np.vectorize: ("pyfunc",),
}
# Objects of other standard modules, such as loggers, locks and files, are compared by identity.
_STANDARD_DATA_MODULES = ("types", "argparse", "collections", "configparser", "os", "_thread")


def _get_package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _is_intrinsic(value: Any) -> bool:
    is_known = isinstance(value, np.ufunc) or is_pack_matrix(value)
    return is_known or _get_package(value) in _INTRINSIC_PACKAGES


def _get_package_file(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__file__", None) or "")


def _is_stdlib_package(package: str) -> bool:
    """A user's module may have the name of a standard one, so its file is checked too."""
    file = _get_package_file(package)
    is_standard_file = not file or file.startswith(os.path.dirname(os.__file__))
    return package in sys.stdlib_module_names and is_standard_file


def get_python_function(value: Any) -> FunctionType | None:
    """The user's own Python function that `value` is, or that a decorator compiled it from."""
    if type(value).__module__.startswith(("numba.", "ortlab.")) and hasattr(value, "py_func"):
        value = value.py_func
    return value if isinstance(value, FunctionType) and not _is_intrinsic(value) else None


class Captures:
    """A snapshot of every value that `function` can reach.

    Without `contents`, `function` is a kernel: it reads arrays in place, and cannot use objects.
    With `contents`, Python runs it, so array elements and object attributes are recorded too.
    `is_rebound` skips the contents of containers and arrays beyond `max_polled_items` in total.
    """

    def __init__(
        self, function: Any, *, contents: bool = False, max_polled_items: float = math.inf
    ) -> None:
        self._function, self._contents = function, contents
        self._max_polled_items = self._poll_budget = max_polled_items
        self._root_package = _get_package(function)
        self.functions: list[FunctionType] = []
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.has_opaque_values = False
        # While nothing has changed, each reader returns the identical object in `_values`.
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._visited: dict[int, tuple[int, Any]] = {}  # Also keeps the ids from being reused.
        self._queue: deque[Any] = deque()
        self._used_names: set[str] = set()
        # Attributes that are recorded once some code names them: (owner index, name, reader).
        self._deferred: list[tuple[int, str, Callable[[], Any]]] = []
        # A breadth-first traversal, which evaluates no user-defined property.
        records = [self._describe_value(function)]
        while self._queue:
            while self._queue:
                records.append(self._expand_value(self._queue.popleft()))
            records += self._describe_used_attributes()
        self.has_opaque_values |= not self._used_names.isdisjoint(_FILE_READERS)
        self.digest = hashlib.sha256(repr(records).encode()).hexdigest()

    def is_rebound(self) -> bool:
        """Whether a recorded variable, attribute or item has changed. Runs on every call."""
        return any(map(operator.is_not, map(operator.call, self._readers), self._values))

    def recapture(self) -> "Captures":
        return Captures(
            self._function, contents=self._contents, max_polled_items=self._max_polled_items
        )

    def is_equivalent_to(self, other: "Captures") -> bool:
        has_same_arrays = self._contents or all(map(operator.is_, self.arrays, other.arrays))
        return self.digest == other.digest and has_same_arrays

    def _watch_value(self, reader: Callable[[], Any]) -> Any:
        self._readers.append(reader)
        self._values.append(reader())
        return self._values[-1]

    def _capture_value(self, reader: Callable[[], Any]) -> Any:
        return self._describe_value(self._watch_value(reader))

    def _reserve_polling(self, item_count: float) -> bool:
        if item_count > self._poll_budget:
            return False
        self._poll_budget -= item_count
        return True

    def _watch_items(self, get_items: Callable[[], Collection[Any]]) -> list[Any]:
        items = list(get_items())
        if self._reserve_polling(len(items)):
            self._watch_value(partial(_has_items, get_items, items))
        else:
            self._watch_value(lambda: len(get_items()) == len(items))
        return items

    def _watch_bytes(self, get_bytes: Callable[[], bytes]) -> str:
        data = get_bytes()
        if self._reserve_polling(len(data) / _POLLED_BYTES_PER_ITEM):
            self._watch_value(lambda: get_bytes() == data)
        return hashlib.sha256(data).hexdigest()

    def _watch_layout(self, value: np.ndarray[Any, Any]) -> Any:
        layout = _get_array_layout(value)
        self._watch_value(lambda: _get_array_layout(value) == layout)
        return layout

    def _is_library(self, value: Any) -> bool:
        package = _get_package(value)
        return package != self._root_package and (
            package in (*_INTRINSIC_PACKAGES, "ortlab")
            or _is_stdlib_package(package)
            or "-packages" + os.sep in _get_package_file(package)
        )

    def _describe_value(self, value: Any) -> Any:
        """An immutable value in full; any other by the index of its own record."""
        value = get_python_function(value) or value
        if value is _ABSENT:
            return None
        if type(value) is tuple:
            return [self._describe_value(item) for item in value]
        if isinstance(value, CodeType):
            return (
                (value.co_code, value.co_names, value.co_varnames, value.co_linetable),
                (value.co_exceptiontable, value.co_argcount, value.co_flags),
                self._describe_value(value.co_consts),
            )
        if value is None or value is ... or _is_builtin_scalar(value):
            return type(value).__name__, repr(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = len(self._visited), value
            self._queue.append(value)
        return self._visited[id(value)][0]

    def _expand_value(self, value: Any) -> Any:
        if get_python_function(value):
            return self._expand_function(value)
        if isinstance(value, ModuleType):
            if not (self._is_library(value) if self._contents else _is_intrinsic(value)):
                self._defer_attributes(value, [n for n in vars(value) if not _is_dunder(n)])
                self._defer_attributes(value, vars(value).keys() & {"__getattr__"})
            return value.__name__
        if isinstance(value, type):
            return self._expand_class(value)
        data = self._expand_data(value)
        if self._contents and (state := self._expand_object(value)) is not None:
            return data, state
        if data is not None:
            return data
        if _is_intrinsic(value) and hasattr(value, "__name__"):
            return getattr(value, "__module__", ""), value.__name__
        self.has_opaque_values = True
        return _PROCESS_TOKEN, id(value)

    def _expand_data(self, value: Any) -> Any:
        """The record of an array, a container or a scalar; None for another type."""
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            if not self._contents:
                return self._watch_layout(value)
            objects = tuple(value.flat) if value.dtype == object else ()
            content = self._watch_bytes(value.tobytes)
            return self._watch_layout(value), content, self._describe_value(objects)
        if isinstance(value, np.void | bytearray | array.array | memoryview):
            get_bytes = getattr(value, "tobytes", None) or partial(bytes, value)
            return str(getattr(value, "dtype", type(value))), self._watch_bytes(get_bytes)
        if isinstance(value, dict | types.MappingProxyType):
            # An attribute dictionary may have items named `keys` and `values`.
            getters = (partial(getattr(type(value), name), value) for name in ("keys", "values"))
            return "dict", [self._describe_value(tuple(self._watch_items(get))) for get in getters]
        if isinstance(value, tuple | list | deque | frozenset | set | MappingView):
            collection: Any = value
            is_mutable = not isinstance(value, tuple | frozenset)
            items = self._watch_items(lambda: collection) if is_mutable else collection
            items = sorted(items, key=repr) if isinstance(value, frozenset | set) else items
            fields = getattr(type(value), "_fields", ())
            return type(value).__name__, fields, self._describe_value(tuple(items))
        if isinstance(value, (enum.Enum, *_SCALAR_TYPES)):
            return type(value).__name__, repr(value)
        return None

    def _expand_object(self, value: Any) -> Any:
        """The record of an object's attributes; None if they cannot be read."""
        value_type = type(value)
        if names := _WRAPPED_ATTRIBUTES.get(value_type):
            return self._describe_value(tuple(getattr(value, name) for name in names))
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if isinstance(value.__self__, ModuleType | None):
                return None
            is_read = value.__name__ not in _WRITE_ONLY_METHODS
            return value.__name__, is_read and self._describe_value(value.__self__)
        if isinstance(value, weakref.ref):
            return [self._capture_value(value)]
        if isinstance(value, ContextVar):
            return id(value), self._capture_value(partial(value.get, _ABSENT))
        if not self._is_library(value_type):
            self._watch_value(partial(type, value))
            self._defer_attributes(value, _get_instance_names(value))
            if not any(map(self._is_library_with_methods, value_type.__mro__)):
                return [self._describe_value(value_type)]
            return self._describe_value(value_type), self._describe_instance(value)
        package = _get_package(value_type)
        if package == "ortlab" or (_is_intrinsic(value) and hasattr(value, "__name__")):
            return None
        if _is_stdlib_package(package) and package not in _STANDARD_DATA_MODULES:
            self.has_opaque_values = True
            wrapped = _get_instance_dict(value).get("__wrapped__")
            return wrapped and (id(value), self._describe_value(wrapped))
        if package == "torch" and hasattr(value, "_version"):  # Counts in-place tensor updates.
            version = value._version
            self._watch_value(lambda: value._version == version)
            self.has_opaque_values = True
            return id(value), version
        if not _get_instance_names(value):
            return None
        return value_type.__qualname__, self._describe_instance(value)

    def _is_library_with_methods(self, base: type) -> bool:
        """Such a base class can read any attribute in code that is not analyzed."""
        is_marker = _get_package(base) in ("builtins", "abc", "typing", "enum")
        return self._is_library(base) and not is_marker

    def _describe_instance(self, value: Any) -> Any:
        return [
            (name, self._capture_value(_make_attribute_reader(value, name)))
            for name in _get_instance_names(value)
            if self._reserve_polling(1)
        ]

    def _expand_class(self, value: type) -> Any:
        record: list[Any] = [value.__module__, value.__qualname__, getattr(value, "_fields", ())]
        if isinstance(value, enum.EnumMeta):
            record.append(repr(list(value.__members__.values())))
        if self._contents and not self._is_library(value):
            methods = {n for n, member in vars(value).items() if isinstance(member, FunctionType)}
            names = [name for name in vars(value) if name in methods or not _is_dunder(name)]
            self._defer_attributes(value, names)
            record.append(self._describe_value((type(value), *value.__bases__)))
        elif not (_is_intrinsic(value) or issubclass(value, tuple | BaseException | enum.Enum)):
            record += _PROCESS_TOKEN, id(value)
        return record

    def _defer_attributes(self, owner: Any, names: Iterable[str]) -> None:
        index = self._visited[id(owner)][0]
        self._deferred += [(index, name, _make_attribute_reader(owner, name)) for name in names]
        # A new attribute can shadow one of a class, or replace the default of a `getattr`.
        namespace = _get_instance_dict(owner)
        size = len(namespace)
        self._watch_value(lambda: len(namespace) == size)

    def _describe_used_attributes(self) -> Iterator[tuple[int, str, Any]]:
        has_reflection = self._contents and not self._used_names.isdisjoint(_REFLECTION_NAMES)
        deferred, self._deferred = self._deferred, []
        for index, name, reader in deferred:
            if has_reflection or name in self._used_names or _is_dunder(name):
                yield index, name, self._capture_value(reader)
            else:
                self._deferred.append((index, name, reader))

    def _expand_function(self, function: FunctionType) -> Any:
        if self._contents and function is os.getenv:
            return self._describe_value(os.environ)
        is_standard = self._contents and _is_stdlib_package(_get_package(function))
        if is_standard or len(self.functions) == MAX_FUNCTIONS:
            if not self._contents:
                raise CompileError(f"a kernel may use at most {MAX_FUNCTIONS} functions")
            self._used_names.add(function.__name__)
            self.has_opaque_values = True
            return _PROCESS_TOKEN, id(function)
        self.functions.append(function)
        # Tools that reload a module put new code into the old function.
        code = self._watch_value(partial(getattr, function, "__code__"))
        references = find_references(code)
        self._used_names |= references.names
        record = [self._describe_value(code)]
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                record.append((name, self._capture_value(partial(getattr, function, name))))
        if self._contents and vars(function):
            self._defer_attributes(function, [n for n in vars(function) if not _is_dunder(n)])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        variables: dict[str, Any] = {}
        for name, *accessors in references.paths:
            if name not in variables:
                variables[name] = self._watch_value(
                    partial(_get_cell_contents, cells[name])
                    if name in cells
                    else partial(function.__globals__.get, name, _ABSENT)
                )
            record.append(self._describe_path(variables[name], tuple(accessors)))
        if self._contents:
            record += [self._describe_import(function, name) for name in references.imports]
        return record

    def _describe_import(self, function: FunctionType, name: str) -> Any:
        with suppress(ImportError):
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        names = dict.fromkeys([name, name.partition(".")[0]])
        return [self._capture_value(partial(sys.modules.get, key)) for key in names]

    def _describe_path(self, value: Any, accessors: AccessPath) -> Any:
        """Follow `accessors` while they only look values up, and describe the value reached."""
        layouts: list[Any] = []
        for accessor in accessors:
            if isinstance(value, ModuleType) and isinstance(accessor, str):
                if _is_intrinsic(value):
                    break
                value = self._watch_value(partial(getattr, value, accessor, _ABSENT))
            elif not self._contents:
                break
            elif type(value) is np.ndarray:
                if accessor in _ARRAY_METADATA:
                    return layouts, self._watch_layout(value)
                if (view := _select_view(value, accessor)) is None:
                    break
                layouts.append(self._watch_layout(value))
                value = view
            elif isinstance(accessor, Subscript):
                if type(value) not in (dict, list, tuple):
                    break
                value = self._watch_value(partial(_read_or_absent, value.__getitem__, accessor.key))
            elif _is_stored_attribute(value, accessor):
                value = self._watch_value(partial(getattr, value, accessor, _ABSENT))
            elif accessor in _WRITE_ONLY_METHODS and type(value) in (list, set, dict, deque):
                return None
            else:
                break
        return layouts, self._describe_value(value)


def _is_builtin_scalar(value: Any) -> bool:
    is_scalar = isinstance(value, _SCALAR_TYPES) and not isinstance(value, np.void)
    return is_scalar and _is_intrinsic(type(value))


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_stored_attribute(owner: Any, name: str) -> bool:
    """Whether `getattr(owner, name)` returns a stored object, and computes nothing."""
    member = inspect.getattr_static(owner, name, _ABSENT)
    if member is _ABSENT or isinstance(type(owner).__getattribute__, FunctionType):
        return False
    if isinstance(member, MemberDescriptorType):
        return not _is_intrinsic(type(owner))
    is_in_instance = not isinstance(owner, type) and _get_instance_dict(owner).get(name) is member
    return is_in_instance or not hasattr(type(member), "__get__")


def _get_instance_dict(value: Any) -> Mapping[str, Any]:
    try:
        is_class = isinstance(value, type)
        return vars(value) if is_class else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _get_slots(value: Any) -> dict[str, MemberDescriptorType]:
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base)]
    members = (item for base in bases for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _get_instance_names(value: Any) -> list[str]:
    return [name for name in (*_get_instance_dict(value), *_get_slots(value)) if type(name) is str]


def _make_attribute_reader(owner: Any, name: str) -> Callable[[], Any]:
    if isinstance(owner, type | ModuleType):
        return partial(vars(owner).get, name, _ABSENT)
    if name in _get_instance_dict(owner):  # `__dict__` itself can be replaced.
        return lambda: _get_instance_dict(owner).get(name, _ABSENT)
    return partial(_read_or_absent, _get_slots(owner)[name].__get__, owner)


def _select_view(value: np.ndarray[Any, Any], accessor: str | Subscript) -> Any:
    """The view that a constant integer subscript selects; None for any other accessor."""
    if isinstance(accessor, Subscript):
        indices = accessor.key if isinstance(accessor.key, tuple) else (accessor.key,)
        if all(type(index) is int for index in indices):
            with suppress(IndexError):
                return value[(*indices, ...)]
    return None


def _has_items(get_items: Callable[[], Collection[Any]], expected: Sequence[Any]) -> bool:
    actual = get_items()
    return len(actual) == len(expected) and all(map(operator.is_, actual, expected))


def _read_or_absent(read: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return read(argument)
    except (AttributeError, LookupError, TypeError):
        return _ABSENT


def _get_cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
