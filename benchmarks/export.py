"""An exported library against the same kernels in the notebook: `python -m benchmarks.export`."""

import tempfile
from pathlib import Path

import numpy as np

import ortlab
from benchmarks.common import create_session_factory, measure_medians, print_table
from benchmarks.ops import OPS
from ortlab.engine.single_op import OpInvocation
from ortlab.profiling.timing import format_duration

SHAPES = ((1, 768), (128, 768), (2048, 4096))


def make_invocation(op, row_count, width):
    random, inputs = np.random.default_rng(0), []
    for port in op.definition.signature.inputs:
        size = width // 2 if [dim.text for dim in port.dims] == ["h"] else width
        shape = (row_count, size) if port.type.loops else (size,)
        inputs.append(random.standard_normal(shape, np.float32))
    return OpInvocation.from_arguments(op.definition, inputs, {})


def measure_op(op, shape, library):
    """Both sides run in an `InferenceSession`, so only the op's implementation differs."""
    invocation = make_invocation(op, *shape)
    model, feeds = invocation.build_model().SerializeToString(), invocation.feeds
    factories = {path: create_session_factory(model, feeds, library=path) for path in (library, "")}
    np.testing.assert_allclose(*(factory()() for factory in factories.values()), 1e-4, 1e-4)
    exported, notebook = measure_medians(factories, 0.6, 6).values()
    cells = format_duration(exported), format_duration(notebook), f"{exported / notebook:.2f}"
    return [op.__name__, f"{shape[0]} x {shape[1]}", *cells, "at most 1.05"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        models = [make_invocation(op, 1, 2).build_model() for op in OPS]
        library_path = ortlab.export(models, Path(directory, "lib.so")).path
        rows = [measure_op(op, shape, library_path) for op in OPS for shape in SHAPES]
    print_table(["Op", "Shape", "Library", "Notebook", "Ratio", "Target"], rows)
