"""Generated nodes for a third party's operators, and the consent that loading them needs."""

import subprocess
import sys

import numpy as np
import pytest

import ortlab
from tests.support import require_module

torch = require_module("torch")

from tests.deployment.test_torch_export_model import Model, create_input, create_model  # noqa: E402

pytestmark = pytest.mark.slow

PACKAGE_SOURCE = """
import torch

@torch.library.custom_op("vendor::scale", mutates_args=())
def scale(x: torch.Tensor, factors: list[float]) -> list[torch.Tensor]:
    return [factor * x for factor in factors]

scale.register_fake(lambda x, factors: [torch.empty_like(x) for _ in factors])
"""
LOADER_SOURCE = """
import sys, numpy, ortlab

def run_model():
    try:
        print(*ortlab.Session("m.onnx").run(None, {"x": numpy.ones(2, "f4")}))
    except ortlab.ModelError as error:
        hint = "allow_operators(torch.ops.vendor.scale.default)"
        print("rejected" if hint in str(error) else error)

run_model()
print("vendor" in sys.modules, "torch" in sys.modules)
import vendor, ortlab.torch
run_model()
ortlab.torch.allow_operators(vendor.scale)
run_model()
"""


def test_a_new_process_needs_the_package_and_consent(tmp_path):
    exec(PACKAGE_SOURCE, package := {"__name__": __name__})
    model = Model(lambda x: package["scale"](x, [2.0, 3.0]))
    report = ortlab.torch.export_model(
        model, (create_input(3),), tmp_path / "m.onnx", dynamic_shapes=[{0: "n"}]
    )
    assert [item.op_type for item in report.ops] == ["vendor.scale.default"]
    assert "allow_operators(torch.ops.vendor.scale.default)" in repr(report)
    outputs = ortlab.Session(report.path).run(None, {"x": np.ones(1, np.float32)})
    np.testing.assert_array_equal(outputs, [[2], [3]])
    (tmp_path / "vendor.py").write_text(PACKAGE_SOURCE)
    output = subprocess.check_output([sys.executable, "-c", LOADER_SOURCE], cwd=tmp_path, text=True)
    assert output.splitlines() == ["rejected", "False False", "rejected", "[2. 2.] [3. 3.]"]


def test_a_file_cannot_name_an_operator_that_is_only_registered():
    calls = []

    @torch.library.custom_op("vendor::record", mutates_args=())
    def record(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    with pytest.raises(ortlab.ModelError, match="allowlist"):
        ortlab.Session(create_model("vendor.record.default", {"x": {"tensor": 0}}))
    assert not calls


def test_an_operator_name_is_not_suggested_as_code():
    with pytest.raises(ortlab.ModelError, match="allowlist") as caught:
        ortlab.Session(create_model("a.b.c);print(1", {}))
    assert "allow_operators" not in str(caught.value)


def test_allow_operators_rejects_what_no_node_may_call():
    @torch.library.custom_op("vendor::clear", mutates_args=["x"])
    def clear(x: torch.Tensor) -> None:
        x.zero_()

    @torch.library.custom_op("vendor::count", mutates_args=())
    def count(x: torch.Tensor) -> int:
        return x.numel()

    for operator, message in [
        (clear, "modifies an argument"),
        (count, "must return tensors"),
        (torch.ops.aten.from_file, "not on the allowlist"),
        (torch.ops.prims.as_strided, "not on the allowlist"),
        (torch.sin, "takes operators of torch.ops"),
        ("vendor.count", "takes operators of torch.ops"),
    ]:
        with pytest.raises(ortlab.OrtlabError, match=message):
            ortlab.torch.allow_operators(operator)
