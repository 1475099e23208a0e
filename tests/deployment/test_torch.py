"""Ops in eager PyTorch, and through `torch.onnx.export`."""

import pickle

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import DType, Float, Float32, Int64, Number, SignatureError, Tensor
from tests.support import require_module

torch = require_module("torch")
require_module("onnxscript")

import ortlab.torch  # noqa: E402
from ortlab.torch.adapters import adapt_op  # noqa: E402

op = ortlab.op(domain="in.torch", version=2)
torch.manual_seed(0)


@op
def Affine(
    x: Float[..., "n"], w: Float["n"] | None, b: Float["n"] | None = None, *, gain: float = 1.0
) -> Float[..., "n"]:
    return (x if w is None else x * w) * gain + (0 if b is None else b)


@op
def Svd(
    a: Float[..., "m", "n"], *, full_matrices: bool
) -> tuple[Float[..., "m", "min(m, n)"], Float[..., "min(m, n)"], Float[..., "min(m, n)", "n"]]:
    assert not full_matrices
    return np.linalg.svd(a, full_matrices=False)


@op
def Search(edges: Number["n"], x: Number[...], *, right: bool = False) -> Int64[...]:
    return np.searchsorted(edges, x, "right" if right else "left")


@op
def Positives(x: Float32["n"]) -> Float32["?k"]:
    return x[x > 0]


class Model(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, x):
        return self.function(x)


def export_model(forward, example):
    dynamic = [dict.fromkeys(range(example.ndim), torch.export.Dim.AUTO)]
    program = torch.onnx.export(
        Model(forward).eval(), (example,), dynamic_shapes=dynamic, verbose=False
    )
    return program.model_proto


def get_custom_nodes(model):
    return [node for node in model.graph.node if node.domain == "in.torch"]


def assert_matches_torch(model, forward, *shapes):
    onnx.checker.check_model(model, full_check=True)
    session = ortlab.Session(model)
    for x in map(torch.randn, shapes):
        [result] = session.run(None, {"x": x.numpy()})
        np.testing.assert_allclose(result, forward(x).detach(), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_eager_call(dtype):
    x, b = torch.randn(5, 3).to(dtype).T, torch.randn(5).to(dtype).requires_grad_()
    result = ortlab.torch.function(Affine)(x, None, b=b, gain=2)
    torch.testing.assert_close(result, x * 2 + b)


def test_scalars_types_and_tensors_as_attributes():
    @op
    def Pick(x: Int64[()], *, to: DType, table: np.ndarray) -> Tensor.of("to")[()]:
        return table[x].astype(to)

    pick = ortlab.torch.function(Pick)
    result = pick(torch.tensor(1), to=torch.int16, table=torch.tensor([3.0, 4.0]))
    torch.testing.assert_close(result, torch.tensor(4, dtype=torch.int16))


def test_invalid_calls_and_gradients_raise():
    affine = ortlab.torch.function(Affine)
    with pytest.raises(SignatureError, match="`w` has shape"):
        affine(torch.ones(3), torch.ones(4))
    with pytest.raises(SignatureError, match="`x` must be a tensor"):
        affine([1.0])
    with pytest.raises(SignatureError, match="did you mean `gain`"):
        affine(torch.ones(3), gains=1)
    with pytest.raises(RuntimeError, match="autograd"):
        affine(torch.ones(3, requires_grad=True)).sum().backward()


def test_export_with_dynamic_shapes_and_an_absent_input():
    affine = ortlab.torch.function(Affine)

    def forward(x):
        return affine(x, None, x[0, 0], gain=0.1).flatten(1)

    model = export_model(forward, torch.randn(2, 3, 4))
    [node] = get_custom_nodes(model)
    assert (node.op_type, node.input[1], node.attribute[0].name) == ("Affine", "", "gain")
    assert ("in.torch", 2) in [(opset.domain, opset.version) for opset in model.opset_import]
    assert_matches_torch(model, forward, (2, 3, 4), (5, 1, 7))


def test_data_dependent_sizes_and_variadic_outputs():
    @op
    def Halves(x: Float32["n"]) -> list[Float32]:
        return [x[: len(x) // 2], x[len(x) // 2 :]]

    Halves.shape(lambda x: [(x[0] // 2,), (x[0] - x[0] // 2,)])

    def forward(x):
        first, second = ortlab.torch.function(Halves)(x)
        kept = ortlab.torch.function(Positives)(second)
        return torch.cat([first, kept * kept.shape[0]])

    assert_matches_torch(export_model(forward, torch.randn(10)), forward, 9, 40)


def test_svd_exports_with_no_edit_of_forward():
    def forward(x):
        parts = torch.linalg.svd(x, full_matrices=False)
        return (parts.U * parts.S.sqrt()[..., None, :]) @ parts.Vh + parts.S.shape[-1]

    with pytest.raises(torch.onnx.OnnxExporterError):
        export_model(forward, torch.randn(2, 5, 3))
    with ortlab.torch.replacing({torch.linalg.svd: Svd}):
        model = export_model(forward, torch.randn(2, 5, 3))
    assert [node.op_type for node in get_custom_nodes(model)] == ["Svd"]
    assert_matches_torch(model, forward, (2, 5, 3), (3, 2, 6))


def test_output_shapes_that_differ_from_pytorch_raise():
    @op
    def Thin(a: Float["m", "n"]) -> tuple[Float["m", "n"], Float["n"], Float["n", "n"]]:
        return np.linalg.svd(a, full_matrices=False)

    pattern = r"linalg_svd gives torch.float32\[5, 5\].*Thin gives torch.float32\[5, 3\]"
    with ortlab.torch.replacing({torch.linalg.svd: Thin}):
        with pytest.raises(SignatureError, match=pattern):
            torch.linalg.svd(torch.randn(5, 3))
        with pytest.raises(torch.onnx.OnnxExporterError, match=pattern):
            export_model(lambda x: torch.linalg.svd(x).U, torch.randn(5, 3))


def test_searchsorted_and_its_arguments():
    edges = torch.linspace(-1, 1, 5)

    def forward(x):
        return torch.searchsorted(edges, x.round(), right=True)

    with ortlab.torch.replacing({torch.searchsorted: Search}):
        model = export_model(forward, torch.randn(2, 3))
        with pytest.raises(SignatureError, match="out_int32=True, but Search has no attribute"):
            torch.searchsorted(edges, edges, out_int32=True)
        with pytest.raises(SignatureError, match="sorter"):
            torch.searchsorted(edges, edges, sorter=torch.arange(5))
    assert [node.op_type for node in get_custom_nodes(model)] == ["Search"]
    assert_matches_torch(model, forward, (4, 9))


def test_replacing_methods_python_functions_and_by_a_function():
    @op
    def Marked(x: Float32[...], *, dim: int | None = None) -> Float32[...]:
        return x * 0 + dim

    marked, x = ortlab.torch.function(Marked), torch.ones(1, 1, 1)
    table = {
        torch.Tensor.cumsum: Marked,
        torch.nn.functional.softmax: Marked,
        torch.flip: lambda x, dims: marked(x, dim=dims[0]),
    }
    with ortlab.torch.replacing(table):
        results = x.cumsum(2), torch.nn.Softmax(-1)(x), torch.flip(x, [0]), torch.cumsum(x, 2)
    assert [result.item() for result in results] == [2, -1, 0, 1]
    assert x.cumsum(2).item() == 1
    with pytest.raises(ortlab.OrtlabError, match="does not let 'len' be replaced"):
        ortlab.torch.replacing({len: Marked}).__enter__()


def test_tensors_bind_to_the_correct_inputs_for_every_overload():
    @op
    def Clamp(x: Float[...], low: Float[...] | None, high: Float[...] | None) -> Float[...]:
        return np.clip(x, low, high)

    @op
    def Largest(x: Float["m", "n"], *, dim: int) -> tuple[Float["m"], Int64["m"]]:
        return x.max(dim), x.argmax(dim)

    @op
    def Shifted(x: Float[...], w: Float[...] | None, b: Float[...] | None) -> Float[...]:
        return x * (1 if w is None else w) + b

    def shifted(x, w=None, b=None):  # Unannotated, like some PyTorch functions.
        return x + b

    x, y = torch.randn(2, 3, 4)
    expected = torch.clamp(x, max=y), x.max(1), x + y
    with ortlab.torch.replacing({torch.clamp: Clamp, torch.Tensor.max: Largest}):
        actual = torch.clamp(x, max=y), x.max(1), adapt_op(shifted, Shifted)(x, b=y)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["add_", "__iadd__", "__setitem__"])
def test_op_cannot_replace_an_in_place_function(name):
    with pytest.raises(ortlab.OrtlabError, match="changes its tensor"):
        ortlab.torch.replacing({getattr(torch.Tensor, name): Affine}).__enter__()


def test_model_with_an_op_is_picklable():
    model = pickle.loads(pickle.dumps(Model(ortlab.torch.function(Positives))))
    assert model(torch.tensor([-1.0, 2.0])).tolist() == [2]


def test_lazily_negated_and_sparse_tensors():
    positives, x = ortlab.torch.function(Positives), torch.tensor([-1j, 2j])
    assert positives(x.conj().imag).tolist() == [1]
    with pytest.raises(SignatureError, match="must be a dense tensor"):
        positives(x.imag.to_sparse())
