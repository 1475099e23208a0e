"""A model with a memory-bound chain beside a large MatMul, and a profile with recorded times."""

from unittest import mock

import numpy as np
import onnx

import ortlab
from ortlab.profiling import recording
from ortlab.profiling.profile import Profile
from ortlab.profiling.roofline import machine_limits
from tests.profiling.sleep_op import make_thread_options, parse_graph

CHAIN = "negate", "square", "shift", "magnitude", "scale", "rectify"
# In nanoseconds, from one thread of a desktop CPU, whose limits follow.
NODE_TIMES = {"product": 2_200_000, **dict.fromkeys(CHAIN, 180_000)}
FLOPS_PER_SECOND, BYTES_PER_SECOND = 130e9, 60e9


def create_model():
    model = parse_graph("""g (float[1024, 1024] x, float[512, 512] a) => (y, p) {
        ["negate"] t0 = Neg(x)
        ["square"] t1 = Mul(t0, t0)
        ["shift"] t2 = Sub(t1, x)
        ["magnitude"] t3 = Abs(t2)
        ["scale"] t4 = Mul(t3, x)
        ["rectify"] y = Relu(t4)
        ["product"] p = MatMul(a, w)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(512, dtype="f4"), "w"))
    return model, {"x": np.ones((1024, 1024), "f4"), "a": np.ones((512, 512), "f4")}


class RecordedLimits(machine_limits.MachineLimits):
    def get_peak_rate(self, arithmetic_type):
        return FLOPS_PER_SECOND

    def get_transfer_seconds(self, byte_count):
        return 2e-6 + byte_count / BYTES_PER_SECOND


def make_recorded_profile(run_durations=(3_300_000,) * 4):
    """The shapes come from a real run. The times are fixed, so load cannot reorder them."""
    model, feeds = create_model()
    session = ortlab.Session(model, make_thread_options(1))
    record = recording.record_runs(session, feeds, len(run_durations))
    times = np.array([NODE_TIMES[name] for name in record.buffer.node_indices])
    samples = record.buffer.samples
    for index, duration in enumerate(run_durations):
        samples[index] = samples[index]._replace(self_ns=times, duration_ns=duration)
    with mock.patch("ortlab.profiling.profile.MachineLimits", RecordedLimits):
        return Profile(session, feeds, record)
