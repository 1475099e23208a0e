"""`compare` finds a difference that only ONNX Runtime's own fusions cause."""

import numpy as np
import onnxruntime

import ortlab
from tests.replace.support import parse_model


def test_outputs_that_differ_only_after_fusion_are_reported():
    # ONNX Runtime rewrites 1 / x * z as z / x, which does not overflow for a subnormal x.
    model = parse_model("""g (float[1] x, float[1] z) => (float[1] y) <float one = {1}> {
        inverse = Div(one, x)  [multiply] y = Mul(inverse, z) }""")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feeds = {"x": np.float32([1e-40]), "z": np.float32([1e-40])}

    comparison = ortlab.compare(ortlab.Session(model, options), model, feeds)
    assert comparison.first == "multiply"
    assert [value.tolist() for value in comparison.values("y")] == [[np.inf], [1]]
    assert "after ONNX Runtime's optimizations" in repr(comparison)
    assert ortlab.compare(model, model, feeds).first is None
