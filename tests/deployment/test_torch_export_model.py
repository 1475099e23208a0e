"""`export_model`, and loading the nodes that it generates."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float
from ortlab.engine.torch_allowlist import ALLOWED_OVERLOADS
from tests.support import require_module

torch = require_module("torch")
require_module("onnxscript")

import ortlab.torch  # noqa: E402
from ortlab.engine.torch_operators import get_operator  # noqa: E402

op = ortlab.op(domain="torch.exported")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def create_input(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def get_op_types(report):
    return {item.op_type for item in report.ops}


def call_unsupported_operators(x):
    return (
        torch.linalg.matrix_exp(x),
        torch.linalg.inv_ex(x + 3 * torch.eye(3)).inverse,
        *torch.mode(x, 0),
        torch.digamma(x),
        torch.nonzero_static(x, size=x.shape[0]),  # A dynamic size as an argument.
        torch.linalg.eigvals(x).abs().sum(-1),  # A complex output.
        x * torch.kaiser_window(3),  # Constant arguments only.
        torch.nan_to_num(x),  # Has a decomposition.
    )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    model, x = Model(call_unsupported_operators), create_input(4, 3, 3)
    return ortlab.torch.export_model(model, (x,), path, dynamic_shapes=[{0: "batch"}])


def test_generated_nodes_match_pytorch_for_another_batch_size(report):
    names = (
        *("linalg_matrix_exp", "linalg_inv_ex", "linalg_eigvals"),
        *("mode", "digamma", "nonzero_static"),
    )
    assert get_op_types(report) == {f"aten.{name}.default" for name in names}
    assert not report.ships_without_python
    assert ortlab.missing(report.path) == []
    x, session = create_input(7, 3, 3), pickle.loads(pickle.dumps(ortlab.Session(report.path)))
    outputs = session.run(None, {"x": x.numpy()})
    for actual, expected in zip(outputs, call_unsupported_operators(x), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5, strict=True)


def test_a_library_cannot_contain_a_generated_op(report, tmp_path):
    with pytest.raises(ortlab.ExportError, match="it calls PyTorch"):
        ortlab.export(report.path, tmp_path / "library.so")


def test_the_model_runs_in_a_new_process(report):
    source = (
        "import sys, numpy, ortlab; x = numpy.full((2, 3, 3), 3, 'f4');"
        "print(ortlab.Session(sys.argv[1]).run(None, {'x': x})[4].max())"
    )
    output = subprocess.check_output([sys.executable, "-c", source, report.path], text=True)
    assert float(output) == pytest.approx(1.5 - np.euler_gamma)


def test_the_report_is_a_cell_that_defines_usable_replacements(report):
    exec(repr(report), {})
    [cell] = [item.cell for item in report.ops if "mode" in item.op_type]
    body = "return x0.min(dim), np.zeros(x0.shape[1:], np.int64)"
    exec(cell.replace("...  # The NumPy body goes here.", body), namespace := {"np": np})
    x = create_input(4, 3, 3)
    with ortlab.torch.replacing(namespace["replacements"]):
        values, indices = torch.ops.aten.mode(x, 0)
    assert torch.equal(values, x.mode(0).values)  # The smallest, since all values differ.
    assert not indices.any()


def test_a_type_without_a_kernel_gets_a_node(tmp_path):
    model = Model(lambda x: torch.nn.functional.conv1d(x, x[:1]) + 1)
    result = ortlab.torch.export_model(
        model, (create_input(2, 1, 4).double(),), tmp_path / "m.onnx"
    )
    assert get_op_types(result) == {"aten.convolution.default"}


def test_a_replacement_takes_precedence_over_a_registered_operator(tmp_path):
    @torch.library.custom_op("export_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    @op
    def Triple(x: Float[...]) -> Float[...]:
        return 3 * x

    triple.register_fake(torch.empty_like)
    arguments = Model(triple), (create_input(3),), tmp_path / "m.onnx"
    with ortlab.torch.replacing({triple: Triple}):
        result = ortlab.torch.export_model(*arguments)
    assert get_op_types(result) == {"Triple"}
    assert result.ships_without_python


def test_an_incorrect_replacement_raises_and_writes_no_file(tmp_path):
    @op
    def Negated(x: Float[...]) -> Float[...]:
        return -np.tanh(x)

    model = Model(lambda x: (torch.rand_like(x), torch.tanh(x)))
    with (
        ortlab.torch.replacing({torch.tanh: Negated}),
        pytest.raises(ortlab.CheckError, match="'second'"),
    ):
        ortlab.torch.export_model(
            model, (create_input(3),), tmp_path / "m.onnx", output_names=["first", "second"]
        )
    assert not list(tmp_path.iterdir())


def test_factorizations_match_up_to_sign_and_random_outputs_by_shape(tmp_path):
    @op
    def Qr(a: Float["n", "n"]) -> tuple[Float["n", "n"], Float["n", "n"]]:
        q, r = np.linalg.qr(a)
        q[:, 1] *= -1
        r[1] *= -1
        return q, r

    model = Model(
        lambda x: (
            *torch.linalg.qr(x),
            torch.poisson(99 * x),
            torch.poisson(99 * x),
            torch.randperm(9),
        )
    )
    with ortlab.torch.replacing({torch.linalg.qr: Qr}):
        result = ortlab.torch.export_model(model, (create_input(3, 3),), tmp_path / "m.onnx")
    assert get_op_types(result) == {"Qr", "aten.poisson.default", "aten.randperm.default"}
    assert not any(item.ships_without_python for item in result.ops)
    outputs = ortlab.Session(result.path).run(None, {"x": np.ones((3, 3), np.float32)})
    assert not np.array_equal(outputs[2], outputs[3])


def create_model(op_type, arguments):
    node = onnx.helper.make_node(
        op_type, ["x"], ["y"], domain="ortlab.torch", arguments=json.dumps(arguments), dtype0=1
    )
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [2]) for name in "xy")
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("ortlab.torch", 1)]
    graph = onnx.helper.make_graph([node], "g", [x], [y])
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(
    "name", ["from_file", "save", "_print", "_reshape_alias", "as_strided", "_unsafe_index"]
)
def test_an_operator_outside_the_allowlist_is_rejected_at_load(name):
    model = create_model(f"aten.{name}.default", {})
    for load in (ortlab.Session, ortlab.missing, lambda model: ortlab.register(model=model)):
        with pytest.raises(ortlab.ModelError, match="allowlist"):
            load(model)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        {"out": {"tensor": 0}},
        {"self": {"tensor": 1}},
        {"self": {"module": 0}},
        {"dtype": 99},
        {"dim": [[0]]},
    ],
)
def test_invalid_arguments_are_rejected_at_load(arguments):
    with pytest.raises(ortlab.ModelError, match="invalid `arguments`"):
        ortlab.Session(create_model("aten.cumprod.default", arguments))


def test_allowed_overloads_return_only_new_tensors():
    recent = {f"aten.linalg_{name}.default" for name in ("matrix_sqrth", "polar")}
    for name in sorted(ALLOWED_OVERLOADS - (recent if torch.__version__ < "2.14" else set())):
        schema = get_operator(name)._schema
        assert not schema.is_mutable, name
        assert {str(item.type) for item in schema.returns} <= {"Tensor", "List[Tensor]"}, name
        assert not any(item.alias_info for item in schema.returns), name
