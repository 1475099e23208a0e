"""An op whose input sets its duration, for profiler tests."""

import numpy as np
import onnx
import onnxruntime

import ortlab
from ortlab import Int64

SOURCE = """
#include <sys/syscall.h>
int usleep(unsigned);
long syscall(long, ...);
KERNEL {
    if (microseconds) usleep(microseconds);
    *out = syscall(SYS_gettid);
}
"""


def define_sleep_op():
    """`Nap` sleeps for each element's microseconds, and returns the executing thread's ID."""

    @ortlab.op(domain="naps")
    def Nap(microseconds: Int64[...]) -> Int64[...]: ...

    Nap.native(SOURCE, name="sleep")
    return Nap


def parse_graph(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "naps": 1]> {graph}')


def make_thread_options(thread_count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return options


def create_sleep_session(thread_count=2):
    model = parse_graph("""g (int64[n] x) => (int64[n] y) {
        ["/front/Abs"] size = Abs(x)
        ["/middle/nap"] ids = naps.Nap(size)
        ["/middle/Neg"] y = Neg(ids)
    }""")
    return ortlab.Session(model, make_thread_options(thread_count))


def make_one_slow_item_feeds(slow_index=37, microseconds=30_000):
    x = np.zeros(64, np.int64)
    x[slow_index] = microseconds
    return {"x": x}
