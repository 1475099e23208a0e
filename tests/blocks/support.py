"""Helpers for the tests of block kernels."""

import ml_dtypes
import numpy as np

from ortlab.binding import SessionOverrides
from ortlab.engine.single_op import OpInvocation

FLOAT_DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]  # They share one build.


def make_integral_array(shape, dtype, seed=0, has_nan=False):
    """Return small integer values, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    array = np.asarray(rng.integers(-4, 5, shape)).astype(dtype)
    if has_nan and array.size:
        array.flat[rng.integers(array.size)] = np.nan
    return array


def run_kernel(operation, kernel, inputs, batch_count=0, thread_count=2, guard_pages=None):
    invocation = OpInvocation.from_arguments(operation.definition, inputs, {})
    overrides = SessionOverrides({operation.definition: kernel}, batch_count, None, guard_pages)
    session = invocation.load_session(
        overrides,
        config={"session.intra_op.allow_spinning": "0"},
        intra_op_num_threads=thread_count,
    )
    return session.run(None, invocation.feeds)


def assert_kernels_match_reference(operation, inputs, batch_count=0):
    """Each kernel runs twice, since the first run of a C kernel on a shape is guarded."""
    widened = [x if x.dtype.kind in "iub" else x.astype(np.float64) for x in inputs]
    expected = operation.definition.reference.function(*widened)
    expected = expected if isinstance(expected, tuple) else [expected]
    for name, kernel in operation.kernels.items():
        for _ in range({"numpy": 0, "c": 2}.get(name, 1)):
            outputs = run_kernel(operation, kernel, inputs, batch_count)
            for actual, reference in zip(outputs, expected, strict=True):
                rounded = np.asarray(reference).astype(actual.dtype).astype(np.float64)
                np.testing.assert_array_equal(
                    actual.astype(np.float64), rounded, strict=True, err_msg=name
                )
