"""Every SIGINT arrives as one KeyboardInterrupt, whenever it is sent."""

import pytest

from tests.ops.support import run_script

# The sender is a process: a thread could send only while the main thread has released the GIL.
PRELUDE = """
import collections, os, random, signal, sys, time
from tests.ops.support import make_single_node_model, make_model, create_inference_session

signal.signal(signal.SIGINT, signal.default_int_handler)
reader, writer = os.pipe()
if os.fork() == 0:
    os.close(writer)
    while delay := os.read(reader, 1):
        time.sleep(delay[0] / 5000)
        os.kill(os.getppid(), signal.SIGINT)
    os._exit(0)

def count_outcomes(action, trial_count):
    outcomes, generator = collections.Counter(), random.Random(0)
    for _ in range(trial_count):
        try:
            os.write(writer, bytes([generator.randrange(5, 60)]))
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                action()
            sys.exit("the interrupt was lost")
        except (KeyboardInterrupt, Exception) as error:
            outcomes[type(error).__name__] += 1
    return dict(outcomes)

@op
def Triple(x: Float32[...]) -> Float32[...]:
    return x * 3

x = np.ones(4, np.float32)
model = make_single_node_model(Triple, x)
"""


def run_with_sender(source, tmp_path):
    result = run_script(PRELUDE + source, tmp_path)
    assert result.stderr == ""
    return result.stdout.splitlines()


def test_runs_loads_and_direct_calls(tmp_path):
    source = """
@op
def Tasks(x: Float32["n"], *, ctx) -> Float32["?k"]:
    ctx.parallel_for(lambda index: None, 4)
    return x

Tasks.shape(lambda x: x)
session, tasks = Session(model), make_single_node_model(Tasks, x)
for action in (
    lambda: session.run(None, {"x": x}),
    lambda: Session(tasks).run(None, {"x": x}),
    lambda: Triple(x),
    lambda: Tasks(x),
):
    action()
    print(count_outcomes(action, 40))
print(session.run(None, {"x": x})[0][0])
"""
    assert run_with_sender(source, tmp_path) == ["{'KeyboardInterrupt': 40}"] * 4 + ["3.0"]


def test_redefining_an_op(tmp_path):
    source = """
def define_op():
    @op
    def Negate(x: Float32[...]) -> Float32[...]:
        return -x

    assert Negate(x)[0] == -1

print(count_outcomes(define_op, 100))
define_op()
"""
    assert run_with_sender(source, tmp_path) == ["{'KeyboardInterrupt': 100}"]


def test_compiling(tmp_path):
    source = """
def compile_kernel():
    factor = random.random()
    Triple.kernel(lambda x: x * factor)
    assert np.allclose(Triple(x), factor)

print(count_outcomes(compile_kernel, 8))
compile_kernel()
"""
    assert run_with_sender(source, tmp_path) == ["{'KeyboardInterrupt': 8}"]


def test_a_short_body_in_a_plain_inference_session(tmp_path):
    source = """
@op
def Signal(x: Float32[...]) -> Float32[...]:
    if x[0] > 0:
        signal.raise_signal(signal.SIGINT)
    return -x

nodes = [Signal.node(["x"], ["t"]), Signal.node(["t"], ["y"])]
session = create_inference_session(make_model(nodes, {"x": x}, ["y"]))
session.run(None, {"x": 0 * x})
try:
    session.run(None, {"x": x})
except KeyboardInterrupt as interrupt:
    print(interrupt.__context__)

calls = []
signal.signal(signal.SIGINT, lambda *_: calls.append(1))
time.sleep(0.02)
print(session.run(None, {"x": x})[0][0], calls)
"""
    assert run_with_sender(source, tmp_path) == ["None", "1.0 [1]"]


@pytest.mark.parametrize("statement", ["while True: pass", "time.sleep(999)"])
def test_endless_user_code(tmp_path, statement):
    source = f"""
import traceback

def block_forever(x):
    signal.raise_signal(signal.SIGINT)
    {statement}

@op
def Body(x: Float32[...]) -> Float32[...]:
    return block_forever(x)

@op
def Shape(x: Float32["n"]) -> Float32["?k"]:
    return x

Shape.shape(block_forever)
model = make_single_node_model(Shape, x)
for action in (lambda: Body(x), lambda: Shape(x), lambda: Session(model)):
    try:
        action()
    except KeyboardInterrupt as interrupt:
        print(traceback.extract_tb(interrupt.__traceback__)[-1].name)
"""
    assert run_with_sender(source, tmp_path) == ["block_forever"] * 3


def test_an_endless_kernel_after_the_interrupted_node(tmp_path):
    source = """
@op
def Signal(x: Float32[...]) -> Float32[...]:
    if x[0] > 0:
        signal.raise_signal(signal.SIGINT)
    return x

Triple.native("KERNEL { for (volatile int on = x > 0; on;); *out = x; }")
nodes = [Signal.node(["x"], ["t"]), Triple.node(["t"], ["y"])]
session = Session(make_model(nodes, {"x": x}, ["y"]))
session.run(None, {"x": -x})
try:
    session.run(None, {"x": x})
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_with_sender(source, tmp_path) == ["interrupted"]


def test_finalizers_and_ctypes_callbacks(tmp_path):
    source = """
import ctypes, weakref

def send_interrupt(*_):
    signal.raise_signal(signal.SIGINT)

class Finalized:
    __del__ = send_interrupt

class Failing:
    def __del__(self):
        raise ValueError

sys.unraisablehook = lambda unraisable: print(unraisable.exc_type.__name__)
Session(model)
for action in (
    Finalized,
    lambda: weakref.finalize(set(), send_interrupt),
    ctypes.CFUNCTYPE(None)(send_interrupt),
    Failing,
):
    try:
        action()
        time.sleep(0)
    except KeyboardInterrupt:
        print("interrupted")
"""
    assert run_with_sender(source, tmp_path) == ["interrupted"] * 3 + ["ValueError"]
