"""`Session` accepts the calls, options and types that `InferenceSession` accepts."""

import inspect
import queue

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import InferenceSession, OrtValue, SessionOptions

import ortlab
from ortlab import Float

X = np.float32([1, 2, 3])
CPU = "CPUExecutionProvider"
DATA_DIRECTORY_OPTION = "session.model_external_initializers_file_folder_path"


def parse_model(text, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "test.api": 1]> g {text}'
    )


def create_scale_session():
    @ortlab.op(domain="test.api")
    def Scale(x: Float[...]) -> Float[...]:
        return 2 * x

    options = SessionOptions()
    options.intra_op_num_threads = 2  # `run_async` needs a thread pool.
    model = parse_model("(float[n] x) => (float[n] y) { t = test.api.Scale(x) y = Identity(t) }")
    return ortlab.Session(model, options)


def run_asynchronously(session, feeds):
    results = queue.Queue()
    session.run_async(None, feeds, lambda *arguments: results.put(arguments), "user data")
    outputs, user_data, message = results.get(timeout=60)
    assert user_data == "user data"
    return outputs, message


def test_has_every_public_method():
    names = [name for name, _ in inspect.getmembers(InferenceSession, inspect.isfunction)]
    assert not [name for name in names if name[0] != "_" and not hasattr(ortlab.Session, name)]
    session = create_scale_session()
    assert session.get_modelmeta().graph_name == "g"
    assert session.get_session_options().intra_op_num_threads == 2


def test_every_run_method_follows_hot_swaps_and_raises_kernel_errors():
    session = create_scale_session()
    binding, values = session.io_binding(), {"x": OrtValue.ortvalue_from_numpy(X)}
    binding.bind_cpu_input("x", X.astype(">f4"))
    binding.bind_output("y")

    def assert_results(expected):
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], expected)
        for name in ("y", "t"):
            (value,) = session.run_with_ort_values([name], values)
            np.testing.assert_array_equal(value.numpy(), expected)
        outputs, message = run_asynchronously(session, {"x": X.astype(">f4")})
        assert not message
        np.testing.assert_array_equal(outputs[0], expected)

    assert_results(2 * X)

    @ortlab.op(domain="test.api")
    def Scale(x: Float[...]) -> Float[...]:
        return 3 * x

    assert_results(3 * X)

    @ortlab.op(domain="test.api")
    def Scale(x: Float[...]) -> Float[...]:
        raise ValueError("invalid scale")

    with pytest.raises(ortlab.KernelError, match="invalid scale"):
        session.run_with_iobinding(binding)
    with pytest.raises(ortlab.KernelError, match="invalid scale"):
        session.run_with_ort_values(None, values)
    message = run_asynchronously(session, {"x": X})[1]
    assert message.startswith("kernel `numpy`") and "invalid scale" in message
    with pytest.raises(ortlab.ModelError, match="the feed 'x' is missing"):
        run_asynchronously(session, {})


def test_binding_is_rejected_after_a_reload_and_by_another_session():
    session = create_scale_session()
    binding = session.io_binding()
    with pytest.raises(ortlab.ModelError, match="this session's"):
        create_scale_session().run_with_iobinding(binding)

    @ortlab.op(domain="test.api")
    def Scale(x: Float[...], *, factor: float = 5.0) -> Float[...]:
        return factor * x

    with pytest.raises(ortlab.ModelError, match="reloaded"):
        session.run_with_iobinding(binding)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 5 * X)


def test_provider_options_and_set_providers():
    model = parse_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    session = ortlab.Session(model, None, [CPU], [{}])
    with pytest.raises(ortlab.ModelError, match="a dict for each"):
        session.set_providers([CPU], [{}, {}])
    binding = session.io_binding()
    session.set_providers([CPU], provider_options=[{}])
    with pytest.raises(ortlab.ModelError, match="reloaded"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)


def save_external_model(directory, size, value=1):
    directory.mkdir(exist_ok=True)
    model = parse_model(f"(float[{size}] x) => (float[{size}] y) {{ y = Add(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, value, "f4"), "w"))
    path = directory / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


@pytest.mark.parametrize("size", [4, 1024])
@pytest.mark.parametrize("source", ["path", "path without weights", "bytes"])
def test_external_initializers_from_options(tmp_path, size, source):
    path, weights = save_external_model(tmp_path, size), np.full(size, 7, "f4")
    if source == "path without weights":
        (tmp_path / "w.bin").unlink()
        with pytest.raises(ortlab.ModelError, match="no such file"):
            ortlab.Session(path, SessionOptions())
    options, value = SessionOptions(), OrtValue.ortvalue_from_numpy(weights)
    options.add_external_initializers(["w"], [value])
    session = ortlab.Session(path.read_bytes() if source == "bytes" else path, options)
    feeds = {"x": np.zeros(size, "f4")}
    np.testing.assert_array_equal(session.run(None, feeds)[0], weights)
    assert session.profile(feeds, runs=1).nodes[0].op_type == "Add"


def test_missing_op_is_reported_if_options_provide_the_weights(tmp_path):
    model = onnx.load(save_external_model(tmp_path, 1024), load_external_data=False)
    model.graph.node[0].domain, model.graph.node[0].op_type = "test.api", "Undefined"
    options, value = SessionOptions(), OrtValue.ortvalue_from_numpy(np.ones(1024, "f4"))
    options.add_external_initializers(["w"], [value])
    with pytest.raises(ortlab.ModelError, match="def Undefined"):
        ortlab.Session(model, options)


def test_options_do_not_bypass_location_validation(tmp_path):
    path = save_external_model(tmp_path / "model", 1024)
    (tmp_path / "model/w.bin").rename(tmp_path / "w.bin")
    (tmp_path / "model/w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(ortlab.ModelError, match="leaves the model's directory"):
        ortlab.Session(path, SessionOptions())


@pytest.mark.parametrize("is_bytes", [False, True])
def test_data_directory_from_options_applies_to_a_model_without_one(tmp_path, is_bytes):
    path = save_external_model(tmp_path / "first", 1024)
    save_external_model(tmp_path / "second", 1024, value=2)
    options = SessionOptions()
    options.add_session_config_entry(DATA_DIRECTORY_OPTION, str(tmp_path / "second"))
    model, feeds = path.read_bytes() if is_bytes else path, {"x": np.zeros(1024, "f4")}
    (result,) = ortlab.Session(model, options).run(None, feeds)
    assert (result == (2 if is_bytes else 1)).all()


@pytest.mark.parametrize("has_format_entry", [False, True])
def test_ort_format_output(tmp_path, has_format_entry):
    options = SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    if has_format_entry:
        options.add_session_config_entry("session.save_model_format", "ORT")
    session = ortlab.Session(save_external_model(tmp_path, 1024), options)
    feeds = {"x": np.zeros(1024, "f4")}
    assert session.profile(feeds, runs=1).nodes[0].op_type == "Add"
    assert (tmp_path / "model.ort").read_bytes()[4:8] == b"ORTM"
    assert (InferenceSession(tmp_path / "model.ort").run(None, feeds)[0] == 1).all()


@pytest.mark.parametrize(
    ("type_name", "opset"),
    [("bfloat16", 21), ("float8e5m2", 21), ("int4", 21), ("float8e8m0", 24), ("uint2", 25)],
)
def test_element_types_round_trip(type_name, opset):
    if type_name == "float8e8m0" and onnxruntime.__version__.startswith("1.24."):
        pytest.skip("ONNX Runtime 1.24 does not support float8e8m0")
    code = getattr(onnx.TensorProto, type_name.upper())
    text = f"""({type_name}[n] x) => (float[n] y, {type_name}[n] z)
        {{ y = Cast<to=1>(x) t = Abs(y) z = Cast<to={code}>(t) }}"""
    session = ortlab.Session(parse_model(text, opset))

    @given(st.lists(st.sampled_from([1, 2]), max_size=9))
    def check_values(values):
        array = np.array(values, onnx.helper.tensor_dtype_to_np_dtype(code))
        binding = session.io_binding()
        binding.bind_cpu_input("x", array)
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        y, z = session.run(None, {"x": array})
        assert y.tolist() == session.run(["y"], {"x": array})[0].tolist() == values
        for result in (z, *binding.copy_outputs_to_cpu()):
            assert result.dtype == array.dtype and result.tolist() == values

    check_values()


@pytest.mark.parametrize("sequence", [[], [X, X[:1]]])
def test_sequences_and_lists_with_a_bfloat16_output(sequence):
    text = """(seq(float[]) s, float[n] x) => (seq(float[]) y, bfloat16[n] z)
        { y = SequenceInsert(s, x) z = Cast<to=16>(x) }"""
    session, feeds = ortlab.Session(parse_model(text)), {"s": sequence, "x": [4.0]}
    y, z = session.run(None, feeds)
    for result in (y, session.run(["y"], feeds)[0]):
        assert [array.tolist() for array in result] == [*(a.tolist() for a in sequence), [4]]
    assert z.dtype == ml_dtypes.bfloat16 and z.tolist() == [4]
    with pytest.raises(ortlab.ModelError, match="bfloat16"):
        run_asynchronously(session, feeds)
