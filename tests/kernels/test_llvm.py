"""Compiling and loading LLVM IR."""

import ctypes
import gc
import pickle
from pathlib import Path

import pytest

from ortlab.compiler.targets.cpu import CpuTarget, get_host_target
from ortlab.errors import CompileError
from tests.deployment.support import run_python

HOST = get_host_target()
UNARY = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)


def make_calling_module(callee, name="entry"):
    return f"""
declare double @"{callee}"(double)
define double @"{name}"(double %x) {{
  %y = call double @"{callee}"(double %x)
  ret double %y
}}"""


def compile_entry(*modules, target=HOST):
    return target.compile_modules(modules, entry="entry", exact=False)


def test_only_reachable_modules_are_linked():
    broken = "define void @unused() { nonsense }"
    result = compile_entry(
        make_calling_module("cbrt", "helper"), broken, make_calling_module("helper")
    )
    assert HOST.get_undefined_symbols(result.object_code) == ["cbrt"]
    assert "helper" not in result.assembly
    assert not result.vectorised
    code = HOST.load_object(result.object_code, "entry", {})
    assert UNARY(code.address)(8) == 2


def test_symbol_overrides_apply_to_one_load():
    object_code = compile_entry(make_calling_module("cbrt")).object_code
    double = UNARY(lambda x: 2 * x)
    overridden = HOST.load_object(
        object_code, "entry", {"cbrt": ctypes.cast(double, ctypes.c_void_p).value}
    )
    default = HOST.load_object(object_code, "entry", {})
    assert (UNARY(overridden.address)(8), UNARY(default.address)(8)) == (16, 2)


def test_a_missing_symbol_is_named():
    with pytest.raises(CompileError, match=r"nothing defines nowhere$"):
        HOST.load_object(compile_entry(make_calling_module("nowhere")).object_code, "entry", {})
    with pytest.raises(CompileError, match="absent"):
        HOST.load_object(compile_entry(make_calling_module("cbrt")).object_code, "absent", {})


@pytest.mark.parametrize("length", [0, 30, 100, -10])
def test_truncated_object_is_rejected(length):
    with pytest.raises(CompileError, match="damaged"):
        HOST.load_object(
            compile_entry(make_calling_module("cbrt")).object_code[:length], "entry", {}
        )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (make_calling_module("cbrt", "other"), "No module defines"),
        ("define void @entry() { nonsense }", "expected instruction"),
        ("define i8 @entry() {\n %a = add i8 %a, 1\n ret i8 %a\n}", "reference their own value"),
    ],
)
def test_invalid_ir_is_rejected(module, message):
    with pytest.raises(CompileError, match=message):
        compile_entry(module)


def test_code_is_unmapped_with_its_owner():
    def is_executable(address):
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1]]
        return any(start <= address < stop for start, stop in spans)

    code = HOST.load_object(compile_entry(make_calling_module("cbrt")).object_code, "entry", {})
    address, code.cycle = code.address, code
    gc.collect()
    assert is_executable(address)
    del code
    gc.collect()
    assert not is_executable(address)


def test_noalias_holds_for_pointers_that_pass_through_memory():
    module = """
define internal i8 @inner(ptr noalias %a, ptr noalias %b) {
  %slot = alloca ptr
  store ptr %b, ptr %slot
  %same = load ptr, ptr %slot
  store i8 7, ptr %a
  store i8 8, ptr %same
  %result = load i8, ptr %a
  ret i8 %result
}
define i8 @entry(ptr %a, ptr %b) {
  %result = call i8 @inner(ptr %a, ptr %b)
  ret i8 %result
}"""
    assert "load" not in compile_entry(module).ir


def test_cache_key_distinguishes_cpu_levels():
    targets = [HOST, *map(HOST.with_level, HOST.get_levels())]
    assert len({repr(target.cache_key) for target in targets}) == len(targets)


def test_target_description_does_not_import_llvmlite():
    script = """
import sys
from ortlab.compiler.targets import get_host_target
get_host_target().cache_key, get_host_target().get_levels()
print("llvmlite" in sys.modules)
"""
    assert run_python(script).strip() == "False"


def test_passes_skip_string_constants():
    text = "call float @llvm.pow.f32(float %x, float %y) @ortlab.no.f32(, !llvm.loop !{}"
    module = f"""
@text = constant [{len(text) + 1} x i8] c"{text}\\00"
define ptr @entry() {{
  ret ptr @text
}}"""
    code = HOST.load_object(compile_entry(module).object_code, "entry", {})
    assert ctypes.CFUNCTYPE(ctypes.c_char_p)(code.address)().decode() == text


def test_a_build_is_reproducible_plain_data():
    result = compile_entry(make_calling_module("sin"))
    assert pickle.loads(pickle.dumps(result)) == result == compile_entry(make_calling_module("sin"))


@pytest.mark.skipif(HOST.architecture != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "features", "has_fma"),
    [
        ("x86-64", "", False),
        ("x86-64-v3", "", True),
        ("x86-64-v3", "-fma", False),
        ("x86-64-v4", "", True),
    ],
)
def test_fma_follows_target_features(cpu, features, has_fma):
    result = compile_entry(make_calling_module("exp"), target=CpuTarget("x86_64", cpu, features))
    assert ("vfmadd" in result.assembly) == has_fma
    assert HOST.get_undefined_symbols(result.object_code) == []
