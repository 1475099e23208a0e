"""Tests that need a subprocess: the cache, memory, signals, exit and import."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ops.support import run_script
from tests.support import require_module

DEFINE_OP = """
@op
def Twice(x: Float[...]) -> Float[...]:
    return x * 2
x = np.ones(9, np.float32)
"""
PYTHON_AND_C_KERNELS = f"""{DEFINE_OP}
@Twice.kernel
def fast(x):
    return x * 2
assert (Twice(x) == 2).all()
Twice.native("KERNEL {{ *out = x * 2; }}")
assert (Twice(x) == 2).all()
import sys
print("numba" in sys.modules)
"""


def test_builds_are_shared_through_the_cache(tmp_path):
    cache = tmp_path / "cache é"
    env = {"ORTLAB_CACHE_DIR": str(cache)}

    def run_in_directory(name, source=PYTHON_AND_C_KERNELS):
        (tmp_path / name).mkdir()
        return run_script(source, tmp_path / name, env=env).stdout.strip()

    def get_cache_inodes():
        return {path.name: path.stat().st_ino for path in cache.iterdir()}

    with ThreadPoolExecutor(2) as pool:
        assert "True" in pool.map(run_in_directory, "ab")
    inodes = get_cache_inodes()
    assert len(inodes) == 2
    assert run_in_directory("moved", "\n\n\n" + PYTHON_AND_C_KERNELS) == "False"
    assert get_cache_inodes() == inodes
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:500])
    assert run_in_directory("damaged") == "True"


def test_unwritable_cache_does_not_fail_the_build(tmp_path):
    (tmp_path / "file").touch()
    source = f'{DEFINE_OP}Twice.native("KERNEL {{ *out = x * 3; }}"); assert Twice(x)[0] == 3'
    run_script(source, tmp_path, env={"ORTLAB_CACHE_DIR": str(tmp_path / "file" / "cache")})


def test_changed_header_triggers_rebuild(op, tmp_path):
    from ortlab import Float

    @op()
    def Scale(x: Float[...]) -> Float[...]: ...

    for factor in (2, 3):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}\n")
        Scale.native('#include "factor.h"\nKERNEL { *out = x * FACTOR; }', flags=[f"-I{tmp_path}"])
        assert Scale(1.0) == factor


def test_without_a_compiler(tmp_path):
    source = f"""{DEFINE_OP}
import sys
Twice.kernel(lambda x: x * 5)
assert Twice(x)[0] == 5
sys.modules["ziglang"] = None
Twice.native("KERNEL {{ *out = x; }}")
"""
    result = run_script(source, tmp_path, env={"PATH": str(tmp_path), "CC": ""}, check=False)
    assert "no C compiler was found" in result.stderr and "pip install ziglang" in result.stderr


def test_ziglang_is_the_fallback_compiler(tmp_path):
    require_module("ziglang")
    source = f"""{DEFINE_OP}
kernel = Twice.native("KERNEL {{ *out = expf(x); }}")
assert np.allclose(Twice(x), math.e) and kernel.vectorised
Twice.native("#include <stdlib.h>\\nKERNEL {{ exit(1); }}")
try:
    Twice(x)
except KernelError as error:
    print(error)
"""
    assert (
        "exit(1) was called"
        in run_script(source, tmp_path, env={"PATH": str(tmp_path), "CC": ""}).stdout
    )


MEMORY_SCRIPT = """
import gc, os
from tests.ops.support import make_single_node_model

def measure_growth_mb(action, repeat_count):
    def get_resident_mb():
        gc.collect()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

    for i in range(10):
        action(i)
    before = get_resident_mb()
    for i in range(repeat_count):
        action(i)
    return get_resident_mb() - before

def define_op(i):
    captured_array = np.ones(50_000)

    @op
    def Plus(x: Float["n"]) -> Float["n"]:
        return x + i * captured_array[0]

    return Plus

def python(x, out, *, ctx):
    out[:] = x + np.ones(len(x)) + ctx.scratch(len(x)) * 0

LEAKY = "#include <stdlib.h>\\nKERNEL { volatile T *p = malloc(9999); for (int i = 0; i < n; i++) out[i] = p[i] = x[i]; }"
x = np.ones(1000, np.float32)
plus = define_op(0)
session = Session(make_single_node_model(plus, x))
run = lambda _=None: session.run(None, {"x": x})
print(measure_growth_mb(lambda i: (define_op(i), run(), plus(x)), 1000))
for action in (lambda: None, lambda: plus.kernel(python), lambda: plus.native(LEAKY)):
    action()
    print(measure_growth_mb(run, 100_000))
print(measure_growth_mb(lambda _: (plus.kernel(python), run()), 1000))
print(measure_growth_mb(lambda _: (plus.native(LEAKY), run()), 1000))
print(measure_growth_mb(lambda _: Session(make_single_node_model(plus, x)).run(None, {"x": x}), 1000))
"""


def test_redefinitions_and_runs_do_not_grow_memory(tmp_path):
    growths = list(map(float, run_script(MEMORY_SCRIPT, tmp_path).stdout.split()))
    assert len(growths) == 7 and max(growths) < 50, growths


def test_c_allocation_stored_in_static_persists(op):
    from ortlab import Float

    @op()
    def Table(x: Float[...]) -> Float[...]: ...

    Table.native("""#include <stdlib.h>
        KERNEL {
            static volatile T *saved;
            if (!saved) *(saved = malloc(64)) = 7;
            volatile T *other = malloc(64);
            *other = 1, *out = *saved;
            free((void *)other);
        }""")
    assert [Table(0.0) for _ in range(3)] == [7, 7, 7]


def test_exit_is_clean_with_sessions_alive(tmp_path):
    source = f"""{DEFINE_OP}
import atexit, builtins, os
from tests.ops.support import create_inference_session, make_single_node_model
builtins.sessions = [action(make_single_node_model(Twice, x)) for action in (Session, create_inference_session)]
sessions.append(sessions)
for action in (lambda: None, lambda: Twice.kernel(lambda x: x * 2), lambda: Twice.native("KERNEL {{ *out = x * 2; }}")):
    action()
    assert all(session.run(None, {{"x": x}})[0][0] == 2 for session in sessions[:2])
atexit.register(lambda: print(sessions[0].run(None, {{"x": x}})[0][0]))
"""
    result = run_script(source, tmp_path)
    assert (result.stdout, result.stderr) == ("2.0\n", "")


@pytest.mark.parametrize("order", ["before", "after"])
def test_unrelated_signals_reach_previous_handlers(tmp_path, order):
    source = f"""{DEFINE_OP}
import ctypes, faulthandler, os, signal
signal.signal(signal.SIGINT, lambda *_: print("mine", flush=True))
signal.signal(signal.SIGURG, lambda *_: print("urgent", flush=True))
if {order == "before"}: faulthandler.enable()
Twice.native("KERNEL {{ *out = x > 0 ? x : *(volatile int *)8; }}")
Twice(x)
if {order == "after"}: faulthandler.enable()
try:
    Twice(-x)
except KernelError:
    print("survived", flush=True)
if {order == "after"}: faulthandler.disable(), faulthandler.enable()
os.kill(os.getpid(), signal.SIGINT), os.kill(os.getpid(), signal.SIGURG)
Twice(x)
ctypes.string_at(8)
"""
    result = run_script(source, tmp_path, check=False)
    assert result.stdout.split() == ["survived", "mine", "urgent"]
    assert result.returncode == -signal.SIGSEGV
    assert "in string_at" in result.stderr


def test_import_is_lazy_and_disables_telemetry(tmp_path):
    import subprocess

    source = (
        "import ortlab, os, sys; heavy = {'numba', 'llvmlite', 'matplotlib', 'ipywidgets', 'onnx_ir', 'IPython', 'torch'};"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], heavy & sys.modules.keys())"
    )
    for value, expected in ((None, "1"), ("true", "true")):
        env = {name: text for name, text in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
        env |= {"ORT_DISABLE_TELEMETRY": value} if value else {}
        assert (
            subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
            == f"{expected} set()\n"
        )


@pytest.mark.parametrize(
    "run", ["Spin(x)", "Session(make_single_node_model(Spin, x)).run(None, {'x': x})"]
)
def test_an_interrupt_shows_no_error_of_onnx_runtime(tmp_path, run):
    script = f"""
        from tests.ops.support import make_single_node_model

        @op
        def Spin(x: Float32[...]) -> Float32[...]: ...

        Spin.native("#include <signal.h>\\nKERNEL {{ raise(SIGINT); for (volatile int on = 1; on;); }}")
        x = np.ones(1, np.float32)
        try:
            {run}
        except KeyboardInterrupt as interrupt:
            print(interrupt.__context__)
    """
    assert run_script(script, tmp_path).stdout == "None\n"
