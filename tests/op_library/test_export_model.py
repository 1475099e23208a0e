"""`export_model` translates PyTorch's operators to the ops of the library, which then ship."""

import numpy as np
import onnxruntime
import pytest

import ortlab
from tests.support import require_module

pytestmark = pytest.mark.slow

torch = require_module("torch")
require_module("onnxscript")

import ortlab.torch  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def call_linear_algebra(x):
    linalg, square = torch.linalg, x.mT @ x + torch.eye(3)
    factor = linalg.cholesky(square)
    return (
        linalg.inv(square),
        linalg.solve(square, x[0, 0]),
        linalg.solve(square, x, left=False),
        linalg.solve_triangular(square, x, upper=True, left=False),
        *torch.triangular_solve(x.mT, square[0], transpose=True),
        torch.cholesky_solve(x.mT, factor),
        torch.cholesky_inverse(factor.mT, upper=True),
        *linalg.qr(x, mode="complete"),
        *linalg.eigh(x[:, :3], UPLO="U"),
        *linalg.svd(x, full_matrices=False),
        linalg.svdvals(x),
        linalg.pinv(x, rtol=0.5),
        linalg.pinv(x[:, :3], hermitian=True),
        *linalg.slogdet(x[:, :3]),
    )


def call_scans(x):
    return (
        *x.cummax(1),
        *x.cummin(-1),
        x.cumprod(0),
        *x.median(1, keepdim=True),
        x.median(),
        *x.flatten().kthvalue(x.shape[0]),
        torch.searchsorted(x[0, 0], x, sorter=x[0, 0].argsort(), side="right", out_int32=True),
        torch.special.gammaln(x),
        x.tanh().erfinv(),
    )


@pytest.fixture
def skip_library_builds(monkeypatch):
    """The report builds each op for export, which `test_model_ships_without_python` covers."""
    monkeypatch.setattr("ortlab.torch.report.build_op", lambda *_: None)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (call_linear_algebra, "Inverse Solve TriangularSolve Cholesky Qr Eigh Svd Pinv Slogdet"),
        (call_scans, "CumMax CumMin CumProd Median KthValue SearchSorted Lgamma Erfinv"),
    ],
)
def test_operators_become_library_ops(function, names, tmp_path, skip_library_builds):
    torch.manual_seed(0)
    model, path = Model(function).eval(), tmp_path / "model.onnx"
    arguments, shapes = (torch.randn(2, 4, 3),), ({0: torch.export.Dim.DYNAMIC},)
    report = ortlab.torch.export_model(model, arguments, path, dynamic_shapes=shapes)
    assert {(op.domain, op.op_type) for op in report.ops} == {
        ("ortlab.ops", name) for name in names.split()
    }
    x = torch.randn(5, 4, 3)
    for actual, expected in zip(
        ortlab.Session(path).run(None, {"x": x.numpy()}), model(x), strict=True
    ):
        np.testing.assert_allclose(abs(actual), expected.abs(), rtol=1e-3, atol=1e-4)


def test_model_ships_without_python(tmp_path):
    model, path = Model(lambda x: x.cumprod(0).lgamma()).eval(), tmp_path / "model.onnx"
    x = torch.linspace(0.5, 2, 6).reshape(3, 2)
    report = ortlab.torch.export_model(model, (x,), path)
    assert report.ships_without_python and "ortlab.ops::Lgamma" in repr(report)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ortlab.export(path, tmp_path / "libops.so").path))
    [actual] = onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(actual, model(x), rtol=1e-5)


def test_replacement_has_priority_and_other_types_fall_back(tmp_path):
    model = Model(lambda x: (x.lgamma(), x.long().cumprod(0))).eval()
    with ortlab.torch.replacing({torch.ops.aten.lgamma: lambda x: x * 0}):
        report = ortlab.torch.export_model(model, (torch.tensor([1.0, 2]),), tmp_path / "m.onnx")
    assert all(op.domain != "ortlab.ops" for op in report.ops)
