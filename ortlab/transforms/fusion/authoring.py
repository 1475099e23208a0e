"""Turns a fused op into a notebook cell that redefines it, with a kernel to edit."""

import ast
import inspect
import sys
from types import FunctionType, ModuleType

from ortlab.errors import OrtlabError
from ortlab.kernels.python_kernel import PythonKernel
from ortlab.registry import OpDefinition
from ortlab.schema.signature import Signature

_LIBRARY_PACKAGE = "ortlab.ops."


def create_kernel_cell(definition: OpDefinition) -> str:
    """Return a cell with the op's generated kernel, and each library function that it calls.

    The cell declares the op again with an equal signature, so live sessions swap its kernel.
    """
    kernel = definition.kernels.get("fused")
    if not isinstance(kernel, PythonKernel):
        raise OrtlabError(f"{definition} has no kernel named `fused`")
    collector = _SourceCollector()
    for function in (kernel.setup, kernel.function):
        if isinstance(function, FunctionType):
            collector.add_function(function)
    signature = definition.signature
    types = {port.type.elements[0].name for port in signature.inputs + signature.outputs}
    imports = [*sorted(collector.imports), f"from ortlab import {', '.join(sorted(types))}"]
    *helpers, source = collector.functions.values()
    options = [f'domain="{definition.domain}"', f"name={definition.name!r}"]
    declaration = (
        f"@ortlab.op({', '.join(options + _format_options(signature))})\n"
        f"def FusedOp{signature}: ...\n"
    )
    loops = {"over": kernel.convention.over, "tile": dict(kernel.convention.blocks.tile)}
    arguments = [f"{name}={value}" for name, value in loops.items() if value]
    arguments += ["setup=setup"] * bool(kernel.setup)
    decorator = "@FusedOp.kernel" + f"({', '.join(arguments)})" * bool(arguments)
    header = "\n".join([*imports, "", *collector.constants.values()]).strip() + "\n"
    return "\n\n".join([header, declaration, *helpers, f"{decorator}\n{source}"])


def _format_options(signature: Signature) -> list[str]:
    inputs, outputs = ([port.name for port in x] for x in (signature.inputs, signature.outputs))
    pairs = {inputs[source]: outputs[target] for source, target in signature.inplace}
    return [f"outputs={outputs}", *[f"inplace={pairs}"] * bool(pairs)]


class _SourceCollector:
    """Collects definitions by name, each after those that it uses."""

    def __init__(self) -> None:
        self.imports = {"import ortlab"}
        self.constants: dict[str, str] = {}
        self.functions: dict[str, str] = {}
        self._values: dict[str, object] = {}

    def add_function(self, function: FunctionType) -> None:
        if function.__name__ in self.functions:
            return
        self._values[function.__name__] = function
        source = inspect.getsource(function)
        names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for name in sorted((names - local_names) & function.__globals__.keys()):
            self._add_global(name, function.__globals__[name], function)
        self.functions[function.__name__] = source

    def _add_global(self, name: str, value: object, user: FunctionType) -> None:
        if name in self._values:
            if self._values[name] is not value and self._values[name] != value:
                raise OrtlabError(f"two modules of the kernel define `{name}` differently")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            alias = f" as {name}" * (name != value.__name__)
            self.imports.add(f"import {value.__name__}{alias}")
        elif isinstance(value, FunctionType) and _is_editable(value, name):
            self.add_function(value)
        elif isinstance(value, int | float | str):
            self.constants[name] = f"{name} = {value!r}"
        else:
            module = getattr(value, "__module__", "")
            is_exported = getattr(sys.modules.get(module), name, None) is value
            self.imports.add(f"from {module if is_exported else user.__module__} import {name}")


def _is_editable(function: FunctionType, name: str) -> bool:
    is_own = function.__module__ == "generated" or function.__module__.startswith(_LIBRARY_PACKAGE)
    return is_own and function.__name__ == name
