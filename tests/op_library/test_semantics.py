"""The ops of the library agree with PyTorch, on ordinary and on degenerate inputs."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ortlab
from ortlab import ops
from tests.support import require_module

pytestmark = pytest.mark.slow

torch = require_module("torch")

from benchmarks import op_library_cases as cases  # noqa: E402

NAN, INF = np.nan, np.inf
CASES = [
    *cases.create_matrix_cases(3, 11),
    *cases.create_matrix_cases(5, 3),
    *cases.create_row_cases(5, 37),
    cases.create_scan_case(5, 131),
    *(cases.create_distance_case(99, d, p) for d, p in [(3, 2), (19, 2), (3, 0), (3, 1), (3, 1.5)]),
    cases.create_distance_case(5, 3, INF),
    *cases.create_box_cases(60),
    cases.create_sampling_case(2, 50, 9),
    cases.create_attention_case(7, 8, heads=2, d=5),
    *cases.create_convolution_cases(3, 11),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, np.asarray(expected), tolerance, tolerance, strict=True)


def test_every_op_has_a_case():
    assert {case.op for case in CASES} == set(dir(ops))


@each_case
def test_kernel_and_reference_match_pytorch(case):
    op = getattr(ops, case.op)
    cases.assert_results_match(case, op(*case.inputs, **case.attributes))
    with op.use("numpy"):
        cases.assert_results_match(case, op(*case.inputs, **case.attributes))


@pytest.mark.skipif(not os.environ.get("ORTLAB_SWEEP"), reason="builds every type; takes minutes")
@each_case
def test_op_passes_check_and_exports(case, tmp_path):
    op = getattr(ops, case.op)
    op.check(*case.inputs, **case.attributes)
    signature = op.definition.signature
    feeds = {port.name: x for port, x in zip(signature.inputs, case.inputs, strict=False)}
    outputs = [port.name for port in signature.outputs]
    inputs = [
        onnx.helper.make_tensor_value_info(
            k, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for k, x in feeds.items()
    ]
    node = op.node(list(feeds), outputs, **case.attributes)
    graph = onnx.helper.make_graph(
        [node], "g", inputs, [onnx.ValueInfoProto(name=n) for n in outputs]
    )
    opsets = [onnx.helper.make_opsetid("ortlab.ops", 1)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(ortlab.export(model, tmp_path / "libop.so").path))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    cases.assert_results_match(case, session.run(None, feeds))


@st.composite
def draw_degenerate_matrices(draw):
    """Small integers give zero rows, repeated singular values and deficient ranks."""
    shape = draw(st.tuples(st.integers(0, 5), st.integers(0, 5)))
    return draw(arrays(np.float32, shape, elements=st.sampled_from([0, 1, -1, 2])))


@settings(max_examples=150)
@given(draw_degenerate_matrices(), st.sampled_from([0, 1]))
def test_factorizations_of_degenerate_matrices(a, is_full):
    tensor, k = torch.from_numpy(a).double(), min(a.shape)
    u, s, vh = ops.Svd(a, full_matrices=is_full)
    q, r = ops.Qr(a, complete=is_full)
    values, vectors = ops.Eigh(a[:k, :k])
    assert [u.shape, s.shape, vh.shape] == [
        x.shape for x in torch.linalg.svd(tensor, bool(is_full))
    ]
    assert_close(u[:, :k] * s @ vh[:k], a)
    assert_close(q @ r, a)
    assert_close(vectors * values @ vectors.T, np.tril(a[:k, :k]) + np.tril(a[:k, :k], -1).T)
    for basis in (u, vh.T, q, vectors):
        assert_close(basis.T @ basis, np.eye(basis.shape[1], dtype=np.float32))
    with ops.Svd.use("numpy"), ops.Eigh.use("numpy"):  # The vectors are canonical.
        expected = *ops.Svd(a, full_matrices=is_full), *ops.Eigh(a[:k, :k])
    for pair in zip((u, s, vh, values, vectors), expected, strict=True):
        assert_close(*pair)
    inverse, b = torch.linalg.pinv(tensor, rtol=1e-6).float(), np.ones((len(a), 2), np.float32)
    assert_close(ops.Pinv(a), inverse)
    assert_close(ops.Lstsq(a, b), inverse.numpy() @ b)


def test_singular_and_nonfinite_matrices():
    singular, invalid = (
        np.float32([[49, 3, 1], [49, 3, 1], [2, 5, 7]]),
        np.float32([[1, 2], [NAN, 1]]),
    )
    with pytest.raises(ortlab.KernelError, match="singular"):
        ops.Inverse(singular)
    with pytest.raises(ortlab.KernelError, match="singular"):
        ops.Solve(singular, singular)
    for a in (singular, invalid):
        with pytest.raises(ortlab.KernelError, match="not positive definite"):
            ops.Cholesky(a)
        for pair in zip(ops.Slogdet(a), torch.linalg.slogdet(torch.from_numpy(a)), strict=True):
            assert_close(*pair)
    for op in (ops.Svd, ops.Eigh, ops.Pinv):
        with pytest.raises(ortlab.KernelError, match="NaN"):
            op(invalid)
    assert np.isnan(ops.Inverse(invalid)).all()


def test_batches_broadcast():
    a, b = cases.draw_normal(2, 1, 3, 3), cases.draw_normal(4, 3, 6)
    tensors = torch.from_numpy(a), torch.from_numpy(b)
    assert_close(ops.Solve(a, b), torch.linalg.solve(*tensors), 1e-3)
    options = {"upper": True, "unitriangular": True}
    assert_close(
        ops.TriangularSolve(a, b, **options), torch.linalg.solve_triangular(*tensors, **options)
    )


@settings(max_examples=100)
@given(st.data())
def test_ties_and_nan_in_order_statistics(data):
    shape, elements = (2, data.draw(st.integers(1, 9))), st.sampled_from([0, 1, 2, INF, -INF, NAN])
    x = data.draw(arrays(np.float32, shape, elements=elements, fill=st.nothing()))
    tensor, k = torch.from_numpy(x), data.draw(st.integers(1, shape[1]))
    order = tensor.sort(stable=True)
    for actual, expected in [
        (ops.CumMax(x), tensor.cummax(-1)),
        (ops.CumMin(x, dim=0), tensor.cummin(0)),
        (ops.Median(x), tensor.median(-1)),
        (ops.KthValue(x, k), (tensor.kthvalue(k).values, order.indices[:, k - 1])),
    ]:
        assert_close(actual[0], expected[0], 0)
        assert_close(actual[1], expected[1], 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_special_functions_over_their_domains(dtype, tolerance):
    small = np.geomspace(1e-30, 1, 500)
    edges = [0, 1, -1, 2, -3, INF, -INF, NAN, 1 - np.finfo(dtype).epsneg, 1e30, -1e30]
    x = np.r_[edges, small, -small, 1 - small, 1 + small, np.linspace(-9.1, 40, 500)].astype(dtype)
    for op, function in [(ops.Lgamma, torch.lgamma), (ops.Erfinv, torch.erfinv)]:
        expected = function(torch.from_numpy(x).double()).numpy()
        # Near 1, the erfinv of PyTorch loses digits in float64.
        is_compared = (op is ops.Lgamma) | ~((abs(x) < 1) & (abs(x) > 0.99)) | (dtype == np.float32)
        absolute = 1e-14 * (op is ops.Lgamma)
        np.testing.assert_allclose(op(x)[is_compared], expected[is_compared], tolerance, absolute)
    with ops.Erfinv.use("numpy"):
        expected = ops.Erfinv(x)
    np.testing.assert_allclose(ops.Erfinv(x), expected, tolerance)


def test_distances_of_close_points_far_from_the_origin():
    x = 1000 + cases.draw_normal(30, 20)
    assert_close(ops.Cdist(x, x), np.linalg.norm(x[:, None] - x, axis=-1))
