"""A generated node's arguments and index inputs give a result or an error, and never a crash."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ortlab
from tests.support import require_module

require_module("torch")

pytestmark = pytest.mark.slow

MATRIX, VECTOR = np.eye(3, dtype=np.float32), np.ones(3, np.float32)
IMAGE, GRID = np.ones((1, 1, 2, 2), np.float32), np.zeros((1, 2, 2, 2), np.float32)
INDICES, PIVOTS = np.array([0, 1, 2**40]), np.array([1, 2, 2**30], np.int32)
SAMPLING = {"input": IMAGE, "grid": GRID, "padding_mode": 0, "align_corners": False}
SCATTERING = {"self": VECTOR, "dim": 0, "index": INDICES}
CASES = [
    ("linalg_eigvals.default", 1, {"self": MATRIX * np.nan}, "must be finite"),
    ("linalg_lstsq.default", 4, {"self": MATRIX, "b": MATRIX[:, :0], "driver": "gelss"}, "column"),
    ("grid_sampler.default", 1, SAMPLING | {"interpolation_mode": 9}, "must be 0, 1 or 2"),
    ("histc.default", 1, {"self": VECTOR, "bins": 2**25}, "must be at most"),
    ("histc.default", 1, {"self": VECTOR, "min": -3e38, "max": 3e38}, "must not overflow"),
    ("adaptive_avg_pool2d.default", 1, {"self": IMAGE, "output_size": [2**62, 4]}, "32 bits"),
    ("lu_unpack.default", 3, {"LU_data": MATRIX, "LU_pivots": PIVOTS[:1]}, "must have the shape"),
    ("lu_unpack.default", 3, {"LU_data": MATRIX, "LU_pivots": PIVOTS}, "pivots"),
    ("linalg_lu_solve.default", 1, {"LU": MATRIX, "pivots": PIVOTS, "B": MATRIX}, "Pivots"),
    ("put.default", 1, {"self": VECTOR, "index": INDICES, "source": VECTOR}, "out of range"),
    ("index_reduce.default", 1, SCATTERING | {"source": VECTOR, "reduce": "prod"}, "out of range"),
    ("scatter_reduce.two", 1, SCATTERING | {"src": VECTOR, "reduce": "mean"}, "out of bounds"),
    ("searchsorted.Scalar", 1, {"sorted_sequence": VECTOR, "self": 1, "sorter": INDICES}, "range"),
]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("name", "output_count", "arguments", "message"), CASES)
def test_an_unsafe_call_raises(name, output_count, arguments, message):
    feeds = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
    encoded = arguments | {key: {"tensor": index} for index, key in enumerate(feeds)}
    outputs = [f"y{index}" for index in range(output_count)]
    attributes = {f"dtype{index}": onnx.TensorProto.FLOAT for index in range(output_count)}
    attributes["arguments"] = json.dumps(encoded)
    node = onnx.helper.make_node(
        f"aten.{name}", feeds, outputs, domain="ortlab.torch", **attributes
    )
    inputs = [
        onnx.helper.make_tensor_value_info(
            key, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
        )
        for key, value in feeds.items()
    ]
    results = [onnx.helper.make_tensor_value_info(output, 1, None) for output in outputs]
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("ortlab.torch", 1)]
    graph = onnx.helper.make_graph([node], "g", inputs, results)
    session = ortlab.Session(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))
    with pytest.raises((ortlab.ModelError, ortlab.KernelError), match=message):
        session.run(None, feeds)


def test_seeded_arguments_crash_no_allowed_operator(pytestconfig):
    command = [sys.executable, "-m", "tests.deployment.torch_fuzzing", "50"]
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True
    )
    assert [line for line in result.stdout.splitlines() if "exits with" in line] == []
