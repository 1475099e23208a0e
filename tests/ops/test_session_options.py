"""The caller's `SessionOptions`, the byte order of feeds, and `register`."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import ortlab
from ortlab import Float, OrtlabError, SignatureError
from ortlab.api.pickling import serialize_options
from ortlab.engine.option_overrides import get_config_entry
from ortlab.graph.session_serialization import DATA_DIRECTORY_OPTION
from tests.ops.support import make_model, make_single_node_model, run_script

ZEROS = np.zeros(1024, np.float32)


def save_model(directory, weight, *nodes):
    directory.mkdir()
    nodes = [onnx.helper.make_node("Add", "xw", "y"), *nodes]
    model = make_model(nodes, {"x": ZEROS}, "y", {"w": ZEROS + weight})
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="weights")
    return str(directory / "model.onnx")


@pytest.mark.parametrize("initial", [None, "/previous/directory"])
def test_options_are_restored_after_load_failure_and_reload(tmp_path, op, capfd, initial):
    @op(name="Step")
    def first_version(x: Float[...]) -> Float[...]:
        return x

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    if initial:
        options.add_session_config_entry(DATA_DIRECTORY_OPTION, initial)
    expected = serialize_options(options), initial or ""

    def get_state():
        return serialize_options(options), get_config_entry(options, DATA_DIRECTORY_OPTION) or ""

    session = ortlab.Session(save_model(tmp_path / "a", 1, first_version.node("y", "z")), options)
    assert get_state() == expected

    @op(name="Step")
    def second_version(x: Float[...], *, offset: float = 2.0) -> Float[...]:
        return x + offset

    assert session.run(["z"], {"x": ZEROS})[0][0] == 3
    assert get_state() == expected
    unknown = onnx.helper.make_node("Unknown", "y", "z")
    with pytest.raises(OrtlabError, match="Unknown"):
        ortlab.Session(save_model(tmp_path / "b", 1, unknown), options)
    assert get_state() == expected
    assert "overwritten" not in capfd.readouterr().err


def test_later_inference_session_reads_its_own_weights(tmp_path):
    options = onnxruntime.SessionOptions()
    session = ortlab.Session(save_model(tmp_path / "a", 1), options)
    session.get_optimized_model()
    session.load_session(config={"session.intra_op.allow_spinning": "0"})
    assert get_config_entry(options, "session.intra_op.allow_spinning") == "1"
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    inference_session = onnxruntime.InferenceSession(save_model(tmp_path / "b", 2), options)
    assert inference_session.run(None, {"x": ZEROS})[0][0] == 2
    assert not (tmp_path / "weights").exists()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "u4", "i8", ml_dtypes.bfloat16])
def test_feeds_of_either_byte_order(dtype):
    native = np.arange(6).reshape(2, 3).astype(dtype)
    swapped = native.byteswap().view(native.dtype.newbyteorder())
    cast = onnx.helper.make_node("Cast", "x", "t", to=onnx.TensorProto.FLOAT)
    session = ortlab.Session(
        make_model([cast, onnx.helper.make_node("Neg", "t", "y")], {"x": native}, "y")
    )
    feeds, expected = {"x": swapped}, native.astype(np.float32)
    np.testing.assert_array_equal(session.run(None, feeds)[0], -expected)
    np.testing.assert_array_equal(session.run(["t"], feeds)[0], expected)
    np.testing.assert_array_equal(session.load_session().make_timed_call(feeds)()[0], -expected)
    assert feeds["x"] is swapped


def test_sequence_and_string_feeds_of_either_byte_order():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (seq(float[n]) x, string[1] s) => (float[m] y, string[1] t)
        { y = ConcatFromSequence<axis = 0>(x)  t = Identity(s) }""")
    feeds = {"x": [np.array([1], ">f4"), np.array([2], "<f4")], "s": np.array(["ab"], ">U2")}
    assert [output.tolist() for output in ortlab.Session(model).run(None, feeds)] == [
        [1, 2],
        ["ab"],
    ]


def test_compare_and_profile_take_big_endian_feeds(op):
    received = []

    @op
    def Record(x: Float[...]) -> Float[...]:
        received.append(x.tolist())
        return x

    feeds, model = {"x": np.array([1, 2], ">f4")}, make_single_node_model(Record, (np.float32, [2]))
    assert ortlab.compare(model, model, feeds).first is None
    ortlab.Session(model).profile(feeds, runs=1)
    Record(feeds["x"])
    assert received
    assert all(values == [1, 2] for values in received)


@pytest.mark.parametrize("is_in_function", [False, True])
def test_register_rejects_an_undeclared_attribute(op, domain, is_in_function):
    @op
    def Scale(x: Float[...], *, factor: float = 1.0) -> Float[...]:
        return x * factor

    node, functions = onnx.helper.make_node("Scale", "x", "y", domain=domain, factr=2.0), []
    if is_in_function:
        imports = [onnx.helper.make_opsetid(domain, 1)]
        functions = [onnx.helper.make_function("local", "F", "x", "y", [node], imports)]
        node = onnx.helper.make_node("F", "x", "y", domain="local")
    with pytest.raises(SignatureError, match="no attribute `factr`; did you mean `factor`"):
        ortlab.register(model=make_model([node], {"x": ZEROS}, "y", functions=functions))


def test_equal_nodes_are_not_merged_in_inference_session(tmp_path):
    run_script(
        """
        from onnx.helper import make_node
        from tests.ops.support import make_model
        from tests.deployment.support import create_inference_session

        @op(domain="")
        def Counter(x: Float32[()]) -> Float32[()]: ...

        Counter.native("KERNEL { static int count; *out = ++count; }")
        x = np.ones((), np.float32)
        nodes = [Counter.node("x", "a"), Counter.node("x", "b"), make_node("Sub", "ab", "y")]
        model = make_model(nodes, {"x": x}, "y")
        key = "optimization.disable_specified_optimizers"
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry(key, "ConstantFolding")
        registered = onnxruntime.InferenceSession(model.SerializeToString(), register(options))
        assert "ConstantFolding" in options.get_session_config_entry(key)
        for session in (registered, create_inference_session(model, export(Counter, __file__ + ".so"))):
            assert abs(session.run(None, {"x": x})[0]) == 1
        """,
        tmp_path,
    )


def test_inference_session_never_runs_newer_version_than_imported(op):
    @op(name="Step", version=1)
    def first_version(x: Float[...]) -> Float[...]:
        return x + 1

    @op(name="Step", version=2)
    def second_version(x: Float[...]) -> Float[...]:
        return x + 2

    model = make_single_node_model(first_version, ZEROS).SerializeToString()
    with pytest.raises(Exception, match="Step"):
        onnxruntime.InferenceSession(model, ortlab.register())
    session = onnxruntime.InferenceSession(model, ortlab.register(model=model))
    assert session.run(None, {"x": ZEROS})[0][0] == 1
