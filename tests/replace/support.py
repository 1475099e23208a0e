"""Small models, and the check that an edit preserves their outputs."""

from collections import Counter

import numpy as np
import onnx

import ortlab
from ortlab.graph.traversal import walk_nodes
from ortlab.graph.validation import find_validation_issues
from tests.graph.support import run_model


def parse_model(text, opset=18):
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")


def random_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def count_op_types(model):
    return dict(Counter(node.op_type for node in walk_nodes(model)))


def assert_same_outputs(original, edited, **feeds):
    """Compare `edited` in ortlab with `original` in plain ONNX Runtime."""
    assert find_validation_issues(edited) == []
    results = zip(
        ortlab.Session(edited).run(None, feeds), run_model(original, **feeds), strict=True
    )
    for actual, expected in results:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
