"""An op's default does not silently override PyTorch's default of a similar name."""

import numpy as np
import pytest

import ortlab
from ortlab import Float, SignatureError
from tests.support import require_module

torch = require_module("torch")
require_module("onnxscript")

from ortlab.torch import replacing  # noqa: E402

op = ortlab.op(domain="test.torch_defaults")


def test_different_default_under_a_similar_name_raises():
    @op
    def Normalize(x: Float, *, epsilon: float = 0.5) -> Float:
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), epsilon)

    @op
    def Join(a: Float, b: Float, *, axis: int = -1) -> Float:
        return np.concatenate([a, b], axis)

    x = torch.ones(2, 2)
    with replacing({torch.nn.functional.normalize: Normalize, torch.cat: Join}):
        with pytest.raises(SignatureError, match="called with eps=1e-12"):
            torch.nn.functional.normalize(x)
        with pytest.raises(SignatureError, match="called with dim=0"):
            torch.cat([x, x])


def test_an_equal_default_under_a_similar_name_is_accepted():
    @op
    def JoinRows(a: Float, b: Float, *, axis: int = 0) -> Float:
        return np.concatenate([a, b], axis)

    with replacing({torch.cat: JoinRows}):
        assert torch.cat([torch.ones(1), torch.zeros(1)]).tolist() == [1, 0]


def test_a_read_only_array_is_copied_to_a_tensor():
    from ortlab.engine.torch_tensors import to_tensor

    array = np.frombuffer(bytes(8), np.float32)
    assert to_tensor(array, None).add_(1).tolist() == [1, 1]
    assert not array.any()
