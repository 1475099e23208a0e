"""An array that user code keeps has the same values after later runs and after the session ends."""

import gc
import traceback

import numpy as np
import pytest
from onnx.helper import make_node

import ortlab
from ortlab import Float
from tests.ops.support import make_model

SIZES = [6, 300_000]  # Below and above the size from which buffers are reused.
SELECTORS = {
    "array": lambda x: x,
    "slice": lambda x: x[::-1][::-1],
    "memoryview": memoryview,
    "strided": np.lib.stride_tricks.as_strided,
}


def create_session(op, x):
    nodes = [make_node("Neg", ["x"], ["t"]), op.node(["t"], ["u"]), make_node("Neg", ["u"], ["y"])]
    return ortlab.Session(make_model(nodes, {"x": x}, {"y": x}))


def run_three_times(op, size, dtype=np.float32):
    session = create_session(op, np.empty(size, dtype))
    results = [session.run(None, {"x": np.full(size, -value, dtype)})[0] for value in (1, 2, 3)]
    del session
    gc.collect()
    return results


def get_unique_values(arrays):
    return [np.unique(array).tolist() for array in arrays]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("selector", SELECTORS)
def test_kept_input(op, size, dtype, selector):
    retained = []

    @op()
    def Keep(x: Float[...]) -> Float[...]:
        retained.append(SELECTORS[selector](x))
        return x

    assert get_unique_values(run_three_times(Keep, size, dtype)) == [[-1], [-2], [-3]]
    assert get_unique_values(retained) == [[1], [2], [3]]


@pytest.mark.parametrize("size", SIZES)
def test_kept_context_arrays(op, size):
    inputs, outputs = [], []

    @op()
    def Keep(x: Float["n"], *, ctx) -> Float["n"]:
        for previous_output in outputs:
            previous_output += 100  # Must not reach this run's tensors.
        inputs.append(ctx.input(0)[1:])
        outputs.append(ctx.output(0, x.shape)[1:])
        ctx.output(0, x.shape)[:] += x * 2

    assert get_unique_values(run_three_times(Keep, size)) == [[-2], [-4], [-6]]
    assert get_unique_values(inputs) == [[1], [2], [3]]
    assert get_unique_values(outputs) == [[202], [104], [6]]


def test_kept_setup_input(op):
    retained = []

    @op()
    def Keep(x: Float["n"]) -> Float["n"]: ...

    def setup(x):
        retained.append(x[1:])
        return 1

    @Keep.kernel(setup=setup)
    def copy_scaled(x, out, *, state):
        out[:] = x * state

    run_three_times(Keep, SIZES[1])
    assert get_unique_values(retained) == [[1], [2], [3]]


@pytest.mark.parametrize("size", SIZES)
def test_traceback_frames_hold_only_numpy_memory(op, size):
    @op()
    def Fail(x: Float[...]) -> Float[...]:
        tail = x[1:]
        raise ValueError(tail.size)

    session = create_session(Fail, np.empty(size, np.float32))
    errors = []
    for value in (1, 2):
        with pytest.raises(ortlab.KernelError) as raised:
            session.run(None, {"x": np.full(size, -value, np.float32)})
        errors.append(raised.value.__cause__)
    del session
    arrays = [
        [
            value
            for frame, _ in traceback.walk_tb(error.__traceback__)
            for value in frame.f_locals.values()
            if isinstance(value, np.ndarray)
        ]
        for error in errors
    ]
    assert [get_unique_values(frame_arrays) for frame_arrays in arrays] == [[[1], [1]], [[2], [2]]]


def test_a_buffer_is_reused_only_when_no_view_is_alive(op):
    addresses, retained = [], []

    @op()
    def Record(x: Float[...]) -> Float[...]:
        addresses.append(x.ctypes.data)
        # Would take the memory of a buffer that was freed instead of pooled.
        retained.append(x[:1] if x[0] == 2 else np.empty_like(x))
        return x

    run_three_times(Record, SIZES[1])
    assert addresses[0] == addresses[1] != addresses[2]
