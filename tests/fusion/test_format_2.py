"""Format 2 as it was first written, with a group of each kind. The file must never be changed."""

import json
from pathlib import Path

import onnx
import pytest

from ortlab.graph.traversal import walk_tensors
from tests.fusion.support import assert_close, random_normal, run_compiled, run_unmodified


@pytest.mark.slow
def test_format_2_loads_and_runs_compiled():
    stored = json.loads(Path(__file__).with_name("format_2.json").read_text())
    model = onnx.parser.parse_model("\n".join(stored["model"]))
    for function, doc_string in zip(model.functions, stored["doc_strings"], strict=True):
        function.doc_string = doc_string
    for tensor in walk_tensors(model):  # The text format does not write `raw_data`.
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    for name, shape in {"filters": (4, 4, 3), "w": (8, 8)}.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random_normal(*shape) / 4, name)
        )
    feeds = {"x": random_normal(1, 4, 8)}
    assert_close(run_compiled(model, feeds), run_unmodified(model, feeds), atol=1e-4)
