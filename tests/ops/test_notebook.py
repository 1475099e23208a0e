"""In a real ipykernel: the `%%kernel` magic, and recovery from kernel faults."""

import time
from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import IS_X86

SETUP = """
import math, threading, numpy as np, onnxruntime, ortlab
from ortlab import Float, Int64
from ortlab.engine import SessionOverrides

@ortlab.op
def Faulty(x: Int64[...], *, caller: int) -> Int64[...]:
    return x + 1

def create_session(threads):
    x = ortlab.engine.single_op.OpInvocation(Faulty.definition, [np.arange(2)], {"caller": threading.get_native_id()})
    return x.load_session(SessionOverrides(batch_count=2), intra_op_num_threads=threads)

sessions = {"caller": create_session(1), "worker": create_session(2)}

def run_faulty(thread, fault):
    return sessions[thread].run(None, {"input0": np.array([thread == "worker"] * 2) - 2 * fault})[0].tolist()
"""

# With x = -2 the calling thread faults; with x = -1 it waits for a worker thread to fault.
TEMPLATE = """%%kernel Faulty --name faulty --lang {language}
#include <assert.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
{prelude}
static volatile int zero, arrived;
__attribute__((noinline)) static int recurse(volatile int *above) {{ volatile int here[99]; here[0] = *above; return zero ? 0 : recurse(here) + here[0]; }}
KERNEL {{
    *out = x + 1;
    if (x >= 0) {{ arrived = 0; return; }}
    if (x == -1 && syscall(SYS_gettid) == caller) {{ for (int i = 0; i < 30000 && !arrived; i++) usleep(1000); return; }}
    arrived = x == -1;
    {fault}
}}
"""
FAULT_LINE = 16

FAULTS = {
    "bad pointer": ("*(volatile int *)(size_t)(8 + zero) = 1;", "a bad pointer"),
    "bad pointer in libc": ("memset((void *)(size_t)(8 + zero), 0, 999 + zero);", "a bad pointer"),
    "division by zero": ("*out = x / zero;", "integer division by zero"),
    "abort": ("abort();", "abort was called"),
    "abort inside libc": ("raise(SIGABRT);", "abort was called"),
    "assert": ("assert(zero == 1);", "assertion failed: zero == 1"),
    "trap": ("__builtin_trap();", "a trap"),
    "stack overflow": ("*out = recurse(&zero);", "stack overflow"),
    "exit": ("exit(3);", "exit(3) was called"),
    "double free": ("void *p = malloc(5000); free(p); free(p);", "double free"),
    "heap overrun": (
        "char *p = (char *)malloc(9); memset(p, 1, 12 + zero); free(p);",
        "wrote past the end",
    ),
    "free of a tensor": ("free(out);", "free of a tensor"),
    "C++ exception": ('throw std::runtime_error("thrown");', 'a C++ exception, "thrown"'),
    "C++ double delete": ("int *volatile p = new int[999]; delete[] p; delete[] p;", "double free"),
}


@dataclass
class Reply:
    text: str
    error: str
    message: str
    traceback: str = ""


class Notebook:
    def __init__(self):
        self.manager, self.client = start_new_kernel(startup_timeout=300)

    def submit_cell(self, source):
        return self.client.execute(source, stop_on_error=False)

    def wait_for_reply(self, request):
        reply = Reply("", "", "")
        while True:
            message = self.client.get_iopub_msg(timeout=200)
            if message["parent_header"].get("msg_id") != request:
                continue
            content = message["content"]
            reply.text += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            if message["msg_type"] == "error":
                reply.error, reply.message = content["ename"], content["evalue"]
                reply.traceback = "\n".join(content["traceback"])
            if content.get("execution_state") == "idle":
                return reply

    def run_cell(self, source):
        return self.wait_for_reply(self.submit_cell(source))

    def evaluate_cell(self, source):
        reply = self.run_cell(source)
        assert not reply.error, reply.message
        return reply.text

    def has_correct_results(self):
        return (
            self.evaluate_cell('run_faulty("caller", 0), run_faulty("worker", 0)')
            == "([1, 1], [2, 2])"
        )

    def interrupt_cell(self, source):
        """Interrupt a cell that does not terminate, and return its reply."""
        request = self.submit_cell(f"print(flush=True)\n{source}")
        while self.client.get_iopub_msg(timeout=200)["msg_type"] != "stream":
            pass
        time.sleep(0.7)
        self.manager.interrupt_kernel()
        return self.wait_for_reply(request)


@pytest.fixture(scope="module")
def notebook():
    notebook = Notebook()
    notebook.evaluate_cell(SETUP)
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


def make_faulty_cell(fault):
    is_cpp = "throw" in fault or "delete" in fault
    return TEMPLATE.format(
        fault=fault, language="c++" if is_cpp else "c", prelude="#include <stdexcept>" * is_cpp
    )


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_recoverable_in_caller_and_worker(notebook, name):
    if name == "division by zero" and not IS_X86:
        pytest.skip("Arm's integer division does not trap")
    fault, message = FAULTS[name]
    notebook.evaluate_cell(make_faulty_cell(fault))
    for thread in ("caller", "worker") * 2:  # First with guard pages, then without.
        reply = notebook.run_cell(f'run_faulty("{thread}", 1)')
        assert reply.error == "KernelError"
        assert "kernel `faulty` of Faulty" in reply.message and message in reply.message
        assert (
            "recurse(here)" if name == "stack overflow" else f"Line {FAULT_LINE}\n    {fault}"
        ) in reply.message
        assert thread == "caller" or notebook.has_correct_results()


@pytest.mark.parametrize("thread", ["caller", "worker"])
@pytest.mark.parametrize(
    "loop", ["for (;;);", "for (;;) free(malloc(99 + zero));", "for (;;) sleep(9);"]
)
def test_interrupt_stops_infinite_c_loop(notebook, thread, loop):
    notebook.evaluate_cell(make_faulty_cell(loop))
    assert notebook.interrupt_cell(f'run_faulty("{thread}", 1)').error == "KeyboardInterrupt"
    assert notebook.has_correct_results()


INFINITE_LOOPS = {
    "compiled": "@Spin.kernel\ndef spin(x):\n    while x[0] > 0:\n        y = np.zeros(9) + math.exp(x[0])\n    return x[0]",
    "compiled tasks": "@Spin.kernel\ndef spin(x, *, ctx):\n    ctx.parallel_for(loop_forever, 4, args=(x,))\n    return x[0]",
    "numpy": "",
}


@pytest.mark.parametrize("name", INFINITE_LOOPS)
@pytest.mark.parametrize(
    "session", ["ortlab.Session(model)", "onnxruntime.InferenceSession(model, ortlab.register())"]
)
def test_interrupt_stops_infinite_python_loop(notebook, name, session):
    notebook.evaluate_cell(f"""
def loop_forever(i, x):
    while x[0] > 0:
        pass

@ortlab.op
def Spin(x: Float["n"], *, ctx) -> Float[()]:
    ctx.parallel_for(loop_forever, 4, args=(x,))
    return x[0]
{INFINITE_LOOPS[name]}
one = np.ones(1, np.float32)
model = ortlab.engine.single_op.OpInvocation(Spin.definition, [one], {{}}).build_model().SerializeToString()
session = {session}
session.run(None, {{"input0": -one}})
""")
    reply = notebook.interrupt_cell('session.run(None, {"input0": one})')
    assert "KeyboardInterrupt" in reply.error + reply.message
    assert notebook.evaluate_cell('session.run(None, {"input0": -one})[0].item()') == "-1.0"
    assert notebook.interrupt_cell("import time; time.sleep(999)").error == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "for (int i = 0; i <= n; i++) out[i] = 0;",
            "element 5 of `out` is out of bounds, as it has 5",
        ),
        ("out[0] = x[n];", "element 5 of `x` is out of bounds"),
        ("out[-1] = 0;", "element -1 of `out` is out of bounds"),
        ("((T *)x)[2] = 0;", "a write to element 2 of the input `x`"),
    ],
)
def test_the_first_run_of_a_build_is_guarded(notebook, body, message):
    notebook.evaluate_cell(
        '@ortlab.op\ndef Row(x: Float["n"]) -> Float["n"]: ...\nx = np.ones(5, np.float32)'
    )
    notebook.evaluate_cell(f"%%kernel Row\nKERNEL {{ {body} }}")
    for _ in range(2):
        assert message in notebook.run_cell("Row(x)").message
    assert notebook.evaluate_cell("x.tolist()") == "[1.0, 1.0, 1.0, 1.0, 1.0]"


def test_magic_accepts_block_options(notebook):
    notebook.evaluate_cell(
        '@ortlab.op(inplace={"x": "out0"})\n'
        'def Clear(x: Float["n"]) -> tuple[Float["n"], Float[()]]: ...'
    )
    body = "KERNEL { *out1 += x[0]; x[0] = 0; }"
    for reduction in ("sum", "out1=sum"):
        notebook.evaluate_cell(
            f"%%kernel Clear --tile n=2,3 --reduce {reduction} --mutates x\n{body}"
        )
        result = notebook.evaluate_cell("[y.tolist() for y in Clear([1.0, 2.0, 3.0])]")
        assert result == "[[0.0, 2.0, 0.0], 4.0]"
    for options in ("--tile 2", "--tile n=x", "--reduce sum max"):
        assert "usage: %%kernel" in notebook.run_cell(f"%%kernel Clear {options}\n{body}").message


def test_magic_accepts_options_and_reports_cell_lines(notebook):
    notebook.evaluate_cell('@ortlab.op\ndef Rows(x: Float["a", "b"]) -> Float["a", "b"]: ...')
    notebook.evaluate_cell(
        '%%kernel Rows --name mine --flags "-DBY=3 -O2" --over a,b\nKERNEL { *out = x * BY; ortlab_log(ctx, "here"); }'
    )
    assert (
        notebook.evaluate_cell("Rows([[1.0]]).tolist(), list(Rows.kernels)")
        == "[Rows] here\n([[3.0]], ['mine'])"
    )
    reply = notebook.run_cell("%%kernel Rows --name mine\nKERNEL {\n    out[0] = y;\n}")
    assert (reply.error, "Line 3\n    out[0] = y;" in reply.message) == ("CompileError", True)
    reply = notebook.run_cell(
        "# A comment.\n@Rows.kernel\ndef mine(x, out):\n    out[0, 0] = x.nothing"
    )
    assert "Line 4\n    out[0, 0] = x.nothing" in reply.message
    for cell, message in [
        ("%%kernel Nothing\nKERNEL {}", "`Nothing` is not defined"),
        ("%%kernel np\nKERNEL {}", "not an op"),
        ("%%kernel Rows --nam\nKERNEL {}", "usage: %%kernel"),
        ("%%kernel Rows --lang rust\nKERNEL {}", "one of c, c++"),
        ("%%kernel Rows --flags '-O2\nKERNEL {}", "No closing quotation\nusage: %%kernel"),
        ("%%kernel Rows --over a,b\nKERNEL { return x; }", "as in `*out = ...;`"),
        ("%%kernel Rows --over a,b --lang c++\nKERNEL { return x; }", "as in `*out = ...;`"),
        ("%%kernel Rows\nKERNEL { *out = std::abs(*x); }", "--lang c++"),
        ("%%kernel Rows\n__global__ void f() {}\nKERNEL { f<<<1, 1>>>(); }", "--lang cuda"),
        ('%%kernel Rows\nKERNEL { ortlab_log(ctx, "é");\u00a0*out = 0; }', "U+00A0"),
        ("%%kernel Rows\nvoid f() {}", "KERNEL { ... }"),
        ("%%kernel Rows\nKERNEL {", "`}` missing"),
        ("%%kernel Rows\nKERNEL { x[0] = 1; }", "read-only"),
        ("%%kernel Rows\nvoid nowhere(void);\nKERNEL { nowhere(); }", "nowhere"),
    ]:
        reply = notebook.run_cell(cell)
        assert message in reply.message and "argparse" not in reply.traceback
    assert notebook.evaluate_cell("Rows([[1.0]]).tolist()").endswith("[[3.0]]")


def test_inference_session_follows_changed_global(notebook):
    notebook.evaluate_cell("""
GAIN, TABLE = 2.0, [1.0]
@ortlab.op
def Gain(x: Float[...]) -> Float[...]: ...
Gain.kernel(setup=lambda: TABLE[0])(lambda x, *, state: x * GAIN * state)
feeds = {"input0": np.ones(1, np.float32)}
model = ortlab.engine.single_op.OpInvocation(Gain.definition, [*feeds.values()], {}).build_model().SerializeToString()
inference_session = onnxruntime.InferenceSession(model, ortlab.register())
""")
    for change, expected in (("", "2.0"), ("GAIN = 3.0", "3.0"), ("TABLE[0] = 10.0", "30.0")):
        notebook.evaluate_cell(change)
        assert notebook.evaluate_cell("inference_session.run(None, feeds)[0].item()") == expected
