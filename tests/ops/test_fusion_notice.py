"""The notice for a fetched tensor names the fusion that the fetch disabled."""

import onnxruntime
import pytest

import ortlab
from ortlab.engine import fusion_regressions
from tests.replace.support import parse_model, random_normal

GELU = """g (float[n, 2] x) => (float[n, 2] y)
    <float[2] bias = {0.1, 0.2}, float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    shifted = Add(x, bias)  scaled = Div(shifted, root)  erf = Erf(scaled)  gate = Add(erf, one)
    product = Mul(shifted, gate)  gelu = Mul(product, half)  constant = Neg(bias)
    y = Sub(gelu, constant) }"""
CONV = """g (float[1, 1, 3, 2] x) => (float[1, 1, 3, 2] y)
    <float[1, 1, 1, 1] w = {2}, float[1] k = {0.5}> {
    conv = Conv(x, w)  y = BatchNormalization(conv, k, k, k, k) }"""


@pytest.mark.parametrize(
    ("name", "expected"),
    [("erf", "no longer makes 1 BiasGelu."), ("shifted", "no longer makes 1 BiasGelu.")],
)
def test_the_notice_names_the_fused_op(name, expected, capsys):
    ortlab.Session(parse_model(GELU, 14)).run([name], {"x": random_normal(3, 2)})
    notice = capsys.readouterr().out
    assert f"{name!r} undid a fusion" in notice
    assert expected in notice


def test_the_notice_names_nodes_that_were_folded(capsys):
    ortlab.Session(parse_model(CONV)).run(["conv"], {"x": random_normal(1, 1, 3, 2)})
    assert "undid a fusion at Conv, BatchNormalization" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gelu", "constant", "bias", "x"])
def test_no_notice_if_no_fusion_is_lost(name, capsys):
    ortlab.Session(parse_model(GELU, 14)).run([name], {"x": random_normal(3, 2)})
    assert capsys.readouterr().out == ""


def test_no_notice_if_the_options_disable_fusions(capsys):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ortlab.Session(parse_model(GELU, 14), options).run(["erf"], {"x": random_normal(3, 2)})
    assert capsys.readouterr().out == ""


def test_a_large_model_is_not_loaded_again(monkeypatch, capsys):
    monkeypatch.setattr(fusion_regressions, "_MAX_WEIGHT_BYTES", 4)
    ortlab.Session(parse_model(GELU, 14)).run(["erf"], {"x": random_normal(3, 2)})
    assert "too large to check" in capsys.readouterr().out
