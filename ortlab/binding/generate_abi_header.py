"""Write `runtime/ort_abi.h` from ONNX Runtime's header.

    python -m ortlab.binding.generate_abi_header path/to/onnxruntime_c_api.h

Only the bare ABI is kept: enums, struct layouts, and the slots of the functions that we call.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

BINDING_DIRECTORY = Path(__file__).parent
OUTPUT = BINDING_DIRECTORY / "runtime" / "ort_abi.h"
STRUCTS = ("OrtApiBase", "OrtAllocator", "OrtCustomOp", "OrtApi")
# ONNX Runtime never returns these to the runtime, so only the members in use are declared.
SPARSE_ENUMS = ("GraphOptimizationLevel", "OrtAllocatorType", "OrtErrorCode", "OrtLoggingLevel")
STANDARD_TYPES = ("bool", "size_t", *(f"{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)))


def find_used_names() -> set[str]:
    """The functions of `OrtApi` and the constants that the runtime or the Python beside it uses."""
    sources = [*BINDING_DIRECTORY.glob("*.py"), *BINDING_DIRECTORY.glob("*/*.c")]
    pattern = r"(?:api->|api\.|\b(?=ORT_|Ort))([A-Z]\w+)"
    return set(re.findall(pattern, "".join(map(Path.read_text, sources))))


def preprocess_header(header: Path) -> str:
    """Return the header as plain C, with empty system headers and no attributes."""
    with tempfile.TemporaryDirectory() as stubs:
        for name in re.findall(r"#include <([\w.]+)>", header.read_text()):
            Path(stubs, name).touch()
        command = ["cc", "-E", "-P", "-w", "-nostdinc", f"-I{stubs}", "-D__attribute__(x)=", header]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout  # type: ignore[arg-type]
    return "".join(f"typedef int {name};" for name in STANDARD_TYPES) + text


def find_nodes(node: Any, node_type: type) -> Iterator[Any]:
    if isinstance(node, node_type):
        yield node
    for child in node:
        yield from find_nodes(child, node_type)


def format_declaration(field: Any) -> str:
    for parameters in find_nodes(field, c_ast.ParamList):
        for declarator in find_nodes(parameters, c_ast.TypeDecl):
            declarator.declname = None
    text = c_generator.CGenerator().visit(field)
    return re.sub(r"\b(?:struct|enum) ", "", text).replace("OrtStatusPtr ", "OrtStatus *")


def format_fields(struct: Any, used_names: set[str] | None) -> Iterator[str]:
    """Yield the struct's fields, with padding for each run of slots not in `used_names`."""
    slots = enumerate(struct.decls)
    for is_used, group in itertools.groupby(
        slots, lambda slot: not used_names or slot[1].name in used_names
    ):
        fields = list(group)
        if is_used:
            yield from (f"  {format_declaration(field)};" for _, field in fields)
        else:
            yield f"  void *slots_from_{fields[0][0]}[{len(fields)}];"


def format_enum(name: str, enum: Any, used_names: set[str]) -> Iterator[str]:
    yield f"typedef enum {name} {{"
    values: dict[str, int] = {}
    value = 0
    for member in enum.values.enumerators:
        if member.value:
            expression = c_generator.CGenerator().visit(member.value)
            value = values[expression] if expression in values else int(expression, 0)
        values[member.name] = value
        if name not in SPARSE_ENUMS or member.name in used_names:
            yield f"  {member.name} = {value},"
        value += 1
    yield f"}} {name};"


def generate_header(header: Path) -> str:
    tree = CParser().parse(preprocess_header(header))
    structs = {struct.name: struct for struct in find_nodes(tree, c_ast.Struct) if struct.decls}
    enums = {enum.name: enum for enum in find_nodes(tree, c_ast.Enum) if enum.values}
    body, used_names = [], find_used_names()
    for name in STRUCTS:
        fields = format_fields(structs[name], used_names if name == "OrtApi" else None)
        body += ["", f"struct {name} {{", *fields, "};"]
    type_names = sorted(set(re.findall(r"\b(?:Ort|ONNX|Graph)\w+", "\n".join(body))))
    (version,) = re.findall(r"#define ORT_API_VERSION (\d+)", header.read_text())
    lines = ["/* Written by ortlab.binding.generate_abi_header. Do not edit. */", "#pragma once"]
    lines.append(f"\nenum {{ ORT_API_VERSION = {version} }};")
    lines += [f"typedef struct {name} {name};" for name in type_names if name not in enums]
    for name in filter(enums.__contains__, type_names):
        lines += ["", *format_enum(name, enums[name], used_names)]
    return "\n".join(lines + body) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(generate_header(Path(sys.argv[1])))
