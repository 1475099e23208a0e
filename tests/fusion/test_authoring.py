"""The cell of a fused op, run as a notebook would run it."""

import runpy

import numpy as np
import pytest

import ortlab
from ortlab.compiler import FUSED_DOMAIN
from ortlab.transforms.fusion.authoring import create_kernel_cell
from tests.fusion.support import assert_close, make_model, random_normal, run_unmodified

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Softmax<axis=0>(x)  s = Sin(a)  p = Mul(s, gain)  y = Add(p, a)",
        "p = MatMul(x, w)  s = Sin(p)  y = Mul(s, gain)",
        "a = MatMul(x, x)  s = Sin(a)  p = Softmax(s)  y = MatMul(p, x)",
    ],
)
def test_an_edited_cell_swaps_the_kernel_of_a_live_session(nodes, tmp_path):
    weights, feeds = (
        {"w": random_normal(40, 40), "gain": np.float32(1.375)},
        {"x": random_normal(40, 40)},
    )
    fused = ortlab.fuse(make_model(nodes, {"x": "float[m,40]"}, weights))
    (function,), session = fused.functions, ortlab.Session(fused)
    expected = run_unmodified(make_model(nodes, feeds, weights), feeds)
    assert_close(session.run(None, feeds), expected, atol=2e-5)
    cell = create_kernel_cell(ortlab.registry.find_definition(FUSED_DOMAIN, function.name))
    assert cell.count("math.sin") == 1
    assert "import plan_blocks" not in cell
    (tmp_path / "cell.py").write_text(cell.replace("math.sin", "math.cos"))
    runpy.run_path(str(tmp_path / "cell.py"))
    expected = run_unmodified(make_model(nodes.replace("Sin", "Cos"), feeds, weights), feeds)
    assert_close(session.run(None, feeds), expected, atol=2e-5)
