"""Compares the generated ABI with ONNX Runtime's header."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from ortlab.binding import generate_abi_header
from ortlab.binding.ffi import ffi, lib
from ortlab.schema.element_types import ELEMENT_TYPES
from tests.support import require_dependency


@pytest.fixture
def header():
    path = os.environ.get("ORT_HEADER", "")
    require_dependency(os.path.isfile(path), "ORT_HEADER does not name onnxruntime_c_api.h")
    return Path(path)


def test_committed_header_matches_the_generator(header):
    assert generate_abi_header.generate_header(header) == generate_abi_header.OUTPUT.read_text()


def test_offsets_and_constants_match_the_c_compiler(header, tmp_path):
    """The C compiler verifies the values that the built runtime uses."""
    expressions = {
        f"sizeof(struct {name})": ffi.sizeof(name) for name in generate_abi_header.STRUCTS
    }
    for name in generate_abi_header.STRUCTS:
        fields = [
            (field, info)
            for field, info in ffi.typeof(name).fields
            if not field.startswith("slots_from")
        ]
        expressions |= {f"offsetof(struct {name}, {field})": info.offset for field, info in fields}
    expressions |= {
        name: getattr(lib, name)
        for name in re.findall(r"(\w+) = -?\d+", generate_abi_header.OUTPUT.read_text())
    }
    assert len(expressions) > 140
    lines = [
        f'_Static_assert({expression} == {value}, "{expression}");'
        for expression, value in expressions.items()
    ]
    source = tmp_path / "assertions.c"
    source.write_text("\n".join(["#include <stddef.h>", f'#include "{header}"', *lines]))
    result = subprocess.run(["cc", "-fsyntax-only", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_runtime_element_types_match_the_schema():
    actual = {
        code: (ffi.string(name).decode(), lib.ortlab_get_compute_type(code))
        for code in range(100)
        if (name := lib.ortlab_get_type_name(code))
    }
    assert actual == {
        element.code: (str(element.dtype), element.compute_type.code) for element in ELEMENT_TYPES
    }
