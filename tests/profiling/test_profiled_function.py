"""Profiling a function that runs a session many times."""

import contextlib

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float

TOKEN = np.ones((1, 4), np.float32)
FEEDS = {"past": TOKEN, "token": TOKEN}


@pytest.fixture(scope="module")
def session():
    @ortlab.op(domain="test.generation")
    def Double(x: Float[...]) -> Float[...]:
        return 2 * x

    @Double.kernel
    def compiled(x):
        return 2 * x

    return ortlab.Session(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "test.generation": 1]>
        g (float[n, 4] past, float[1, 4] token) => (float[m, 4] present) {
            [append] joined = Concat<axis=0>(past, token)
            [scale] present = test.generation.Double(joined) }""")
    )


def generate(session):
    binding = session.io_binding()
    for name, array in FEEDS.items():
        binding.bind_cpu_input(name, array)
    for _ in range(3):
        binding.bind_output("present")
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("past", binding.get_outputs()[0])
    assert binding.copy_outputs_to_cpu()[0][:, 0].tolist() == [8, 8, 4, 2]


def test_each_step_with_a_bound_cache_is_one_run(session):
    generate(session)
    profile = session.profile(generate, runs=2)
    assert profile.runs == 6
    assert {node.name: node.calls for node in profile.nodes} == {"append": 1, "scale": 1}
    assert [batch.total for batch in profile.batches] == [8, 12, 16] * 2
    assert [point.batches for point in profile.sweep("scale", [1])] == [1]


def ignore_failed_run(session):
    with contextlib.suppress(ortlab.ModelError):
        session.run(None, {})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda session: None, "must run the session"),
        (lambda session: session.run(["joined"], FEEDS), "only the model's outputs"),
        (lambda session: session.run_async(None, FEEDS, print, None), "run_async"),
        (ignore_failed_run, "failed run"),
    ],
)
def test_unsupported_function_is_rejected(session, function, message):
    with pytest.raises(ortlab.ModelError, match=message):
        session.profile(function)
