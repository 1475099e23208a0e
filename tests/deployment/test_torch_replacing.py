"""`replacing` for operators, autograd functions, modules and Python functions."""

import concurrent.futures

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float, Int64
from tests.support import require_module

torch = require_module("torch")
require_module("onnxscript")

import ortlab.torch  # noqa: E402

op = ortlab.op(domain="torch.replacing")
OFFSET = 100  # Distinguishes an op's result from that of the code that it replaces.


@op
def Scaled(x: Float[...], *, factor: float) -> Float[...]:
    return x * factor + OFFSET


@op
def Shifted(
    x: Float[..., "n"], gain: Float["n"] | None, shift: Float["n"] | None
) -> Float[..., "n"]:
    return x * (1 if gain is None else gain) + (0 if shift is None else shift) + OFFSET


@op
def Normed(
    x: Float[..., "n"], bias: Float["n"], weight: Float["n"], *, eps: float
) -> Float[..., "n"]:
    return x * weight + bias + eps


@torch.library.custom_op("replacing_test::scale", mutates_args=())
def scale_operator(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scale_operator.register_fake(lambda x, factor: torch.empty_like(x))
PACKET = torch.ops.replacing_test.scale


class ScaleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor


class ScaleModule(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def create_closure(sign):
    def scale(x, factor=2.0):
        return sign * x * factor

    return scale


class Model(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.submodules = function, torch.nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x)


scale_function, apply_alias, scale_module = create_closure(1), ScaleFunction.apply, ScaleModule(2.0)
CASES = [
    (PACKET, lambda x: scale_operator(x, 2.0)),
    (PACKET.default, lambda x: PACKET(x, factor=2.0)),
    (scale_operator, lambda x: PACKET.default(x, 2.0)),
    (ScaleFunction, lambda x: ScaleFunction.apply(x, 2.0)),
    (ScaleFunction, lambda x: apply_alias(x, 2.0)),
    (ScaleModule, scale_module),
    (scale_module, scale_module),
    (scale_function, scale_function),
]


def export_and_run(model, path, x, *, dynamo):
    """Export with a batch of 2, and return the custom op types and the outputs for `x`."""
    axes = {"dynamic_shapes": [{0: "b"}]} if dynamo else {"dynamic_axes": {"x": {0: "b"}}}
    example = (torch.ones(2, x.shape[1]),)
    torch.onnx.export(model.eval(), example, path, dynamo=dynamo, input_names=["x"], **axes)
    op_types = [node.op_type for node in onnx.load(path).graph.node if node.domain]
    return op_types, ortlab.Session(path).run(None, {"x": x.numpy()})


@pytest.mark.parametrize(("key", "call"), CASES)
def test_eager_calls_are_replaced_only_within_the_context(key, call):
    with ortlab.torch.replacing({key: Scaled}):
        assert call(torch.ones(1)).item() == 2 + OFFSET
    assert call(torch.ones(1)).item() == 2


def test_a_local_alias_of_apply_is_replaced(tmp_path):
    alias, x = ScaleFunction.apply, torch.randn(5, 3)
    with ortlab.torch.replacing({ScaleFunction: Scaled}):
        model = Model(lambda x: alias(x, 2.0))
        op_types, (actual,) = export_and_run(model, tmp_path / "model.onnx", x, dynamo=True)
    assert op_types == ["Scaled"]
    np.testing.assert_allclose(actual, 2 * x + OFFSET, 1e-6)


@pytest.mark.parametrize("dynamo", [True, False])
def test_every_key_type_exports(dynamo, tmp_path):
    layer, x = torch.nn.LayerNorm(3, eps=0.5), torch.randn(5, 3)

    def forward(x):
        scaled = [call(x + index) for index, (_, call) in enumerate(CASES)]
        return torch.stack(scaled), layer(x), torch.cumsum(x, 1)

    @op
    def Marked(x: Float[...], *, dim: int) -> Float[...]:
        return x + dim

    table = {key: Scaled for key, _ in CASES} | {torch.nn.LayerNorm: Normed, torch.cumsum: Marked}
    with ortlab.torch.replacing(table):
        op_types, outputs = export_and_run(
            Model(forward, layer), tmp_path / "m.onnx", x, dynamo=dynamo
        )
    assert sorted(op_types) == ["Marked", "Normed", *["Scaled"] * len(CASES)]
    expected = [
        torch.stack([(x + index) * 2 + OFFSET for index in range(len(CASES))]),
        x + 0.5,
        x + 1,
    ]
    for actual, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual, values, rtol=1e-6)


def test_an_aten_operator_is_replaced_where_a_function_calls_it(tmp_path):
    x = torch.rand(4, 3)
    aten = torch.ops.aten
    model = Model(lambda x: (torch.lgamma(x), aten.sin(x), torch.linalg.inv(x[:, :1, None])))
    table = {
        aten.lgamma: Shifted,
        aten.sin.default: lambda x: aten.sin(x) + 1,
        aten.linalg_inv: Shifted,
    }
    with ortlab.torch.replacing(table):
        op_types, outputs = export_and_run(model, tmp_path / "m.onnx", x, dynamo=True)
    assert op_types == ["Shifted"] * 2
    np.testing.assert_allclose(outputs[0], x + OFFSET)
    np.testing.assert_allclose(outputs[1], x.sin() + 1, rtol=1e-6)


def test_torchscript_export_of_absent_inputs_attributes_and_several_outputs(tmp_path):
    @op
    def Described(
        x: Float["m", "n"], *, text: str, sizes: list[int], table: np.ndarray
    ) -> tuple[Float["m", "n"], Int64[2]]:
        return x + table.sum(), np.array([len(text), sum(sizes)])

    def forward(x):
        y = ortlab.torch.function(Shifted)(x, None, torch.ones(3))
        return ortlab.torch.function(Described)(y, text="abc", sizes=[2, 5], table=torch.ones(2))

    x = torch.zeros(4, 3)
    _, (y, counts) = export_and_run(Model(forward), tmp_path / "m.onnx", x, dynamo=False)
    assert y.tolist() == [[OFFSET + 3] * 3] * 4
    assert counts.tolist() == [3, 7]


def test_torchscript_export_requires_the_version_of_the_op(tmp_path):
    @ortlab.op(domain="torch.versioned", version=3)
    def Negated(x: Float[...]) -> Float[...]:
        return -x

    arguments = Model(ortlab.torch.function(Negated)), (torch.ones(1),), tmp_path / "m.onnx"
    with pytest.raises(ortlab.ExportError, match="custom_opsets"):
        torch.onnx.export(*arguments, dynamo=False)
    torch.onnx.export(
        *arguments, dynamo=False, input_names=["x"], custom_opsets={"torch.versioned": 3}
    )
    assert ortlab.Session(arguments[2]).run(None, {"x": np.float32([2])})[0] == -2


def test_parameters_with_other_names_are_passed_in_order():
    layer = torch.nn.LayerNorm(2)
    torch.nn.init.constant_(layer.bias, 5)
    with ortlab.torch.replacing({layer: Shifted}):
        assert layer(torch.tensor([1.0, 2.0])).tolist() == [6 + OFFSET, 7 + OFFSET]
        assert torch.nn.LayerNorm(2)(torch.ones(2)).tolist() == [0, 0]
    with (
        ortlab.torch.replacing({layer: Scaled}),
        pytest.raises(ortlab.SignatureError, match="weight, bias"),
    ):
        layer(torch.ones(2))


def test_none_keeps_the_position_of_later_tensors():
    def shift(x, w=None, b=None):
        raise NotImplementedError

    with ortlab.torch.replacing({shift: Shifted}):
        assert shift(torch.ones(1), b=torch.tensor([5.0])).item() == 6 + OFFSET


def test_a_replacement_and_other_threads_call_the_original():
    x = torch.ones(1)
    table = {
        scale_function: lambda x: scale_function(x) + 1,
        ScaleModule: lambda module, x: -module(x),
    }
    with ortlab.torch.replacing(table), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (scale_function(x), scale_module(x)) == (3, -2)
        assert pool.submit(scale_function, x).result() == 2


def test_a_mutating_operator_is_rejected_and_earlier_patches_are_undone():
    with pytest.raises(ortlab.OrtlabError, match="changes its tensor"):
        ortlab.torch.replacing({scale_function: Scaled, torch.ops.aten.relu_: Scaled}).__enter__()
    assert scale_function(torch.ones(1)) == 2
