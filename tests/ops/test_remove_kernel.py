"""`Op.remove_kernel`."""

import numpy as np
import onnx
import pytest

import ortlab
from ortlab import Float32

X = np.float32([1, 2])


def define_op(name, has_reference=True):
    def reference(x: Float32[...]) -> Float32[...]:
        return x

    def signature(x: Float32[...]) -> Float32[...]: ...

    op = ortlab.op(domain="removal", name=name)(reference if has_reference else signature)
    op.native("KERNEL { *out = x; }", name="right")
    op.native("KERNEL { *out = -x; }", name="wrong")
    return op


def create_session(op):
    header = '<ir_version: 10, opset_import: ["": 21, "removal": 1]>'
    graph = f"g (float[2] x) => (float[2] y) {{ y = removal.{op.__name__}(x) }}"
    return ortlab.Session(onnx.parser.parse_model(header + graph))


@pytest.mark.parametrize(("has_reference", "successor"), [(True, "numpy"), (False, "right")])
def test_a_live_session_stops_running_a_removed_kernel(has_reference, successor):
    op = define_op(f"Live{has_reference}", has_reference)
    session = create_session(op)
    assert session.run(None, {"x": X})[0].tolist() == [-1, -2]
    with pytest.raises(ortlab.CheckError):
        op.check()
    op.remove_kernel("wrong")
    assert "wrong" not in op.kernels and f"{successor} (current)" in repr(op)
    assert session.run(None, {"x": X})[0].tolist() == [1, 2]
    op.check()


def test_removing_another_kernel_keeps_the_selection_and_use_does_not_restore_it():
    op = define_op("Selected")
    with op.use("numpy"):
        op.remove_kernel(op.kernels["wrong"])
    assert op(X).tolist() == [1, 2]
    op.native("KERNEL { *out = -x; }", name="wrong")
    op.remove_kernel("right")
    assert "wrong (current)" in repr(op)


def test_an_op_without_its_last_kernel_raises():
    op = define_op("Emptied", has_reference=False)
    op.tune(X, sizes=[2])
    op.remove_kernel("wrong")
    op.remove_kernel("right")
    with pytest.raises(ortlab.KernelError, match="no kernel yet"):
        op(X)


def test_the_reference_and_an_unknown_name_are_rejected():
    op = define_op("Rejecting")
    with pytest.raises(ortlab.OrtlabError, match="is the reference"):
        op.remove_kernel("numpy")
    with pytest.raises(ortlab.OrtlabError, match="no kernel `nope`; it has: numpy, right, wrong"):
        op.remove_kernel("nope")
