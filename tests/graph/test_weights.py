import os
import tempfile

import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import numpy_helper

from ortlab.errors import ModelError
from ortlab.graph.external_data import get_byte_size, is_external, set_external_location
from ortlab.graph.session_serialization import serialize_for_session
from ortlab.graph.source import LoadedModel, read_model
from ortlab.graph.traversal import walk_tensors
from ortlab.graph.weights import embed_weights, load, locate_external_weights, read_weight
from tests.graph.support import create_session, parse_model, run_model

W = np.arange(1024, dtype=np.float32)
X = np.ones(1024, np.float32)
EXPECTED = (X + W + 2 * W).reshape(32, 32)


def save_external_model(directory):
    """Save a model with a large, a small and an attribute tensor as external data."""
    model = parse_model("""g (float[1024] x) => (float[A, B] y) {
        k = Constant<value = float {0}>()  t = Sum(x, w, k)  y = Reshape(t, shape)
    }""")
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(2 * W, "k"))
    for name, array in {"w": W, "shape": np.array([32, 32])}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    directory.mkdir(parents=True, exist_ok=True)
    options = {"location": "m.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, **options)
    return directory / "m.onnx"


def read_with_entries(path, **entries):
    source = read_model(path)
    for entry in source.proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    return source


def test_external_data_runs_from_every_source_type(tmp_path):
    path = save_external_model(tmp_path)
    for model in (path, load(path), onnx_ir.load(path)):
        np.testing.assert_array_equal(run_model(model, x=X)[0], EXPECTED)
    assert not any(map(is_external, walk_tensors(load(path))))


def test_a_relative_path_is_resolved_before_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(save_external_model(tmp_path / "a").parent)
    source = read_model("m.onnx")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(run_model(source, x=X)[0], EXPECTED)


def test_serialization_does_not_modify_the_source(tmp_path):
    source = read_model(save_external_model(tmp_path))
    with serialize_for_session(source) as (_, directory):
        assert directory == tmp_path
    assert source == read_model(tmp_path / "m.onnx")


def test_one_weight_is_read_on_demand(tmp_path):
    source = read_model(save_external_model(tmp_path))
    tensor = source.proto.graph.initializer[0]
    np.testing.assert_array_equal(read_weight(source, tensor), W)
    assert is_external(tensor)
    assert get_byte_size(tensor) == W.nbytes


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, np.float16, np.bool_])
def test_packed_and_small_types_without_a_stated_length(tmp_path, dtype):
    array = np.array([1, 0, 3]).astype(dtype)
    tensor = numpy_helper.from_array(array, "w")
    (tmp_path / "w").write_bytes(b"pad" + tensor.raw_data + b"more")
    set_external_location(tensor, "w", 3, 0)
    tensor.ClearField("raw_data")
    actual = read_weight(LoadedModel(onnx.ModelProto(), tmp_path), tensor)
    assert (actual.dtype, actual.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"\0" * 100, "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_model_opens_without_its_weights_but_does_not_load(tmp_path, content, cause):
    path = save_external_model(tmp_path)
    (tmp_path / "m.data").unlink()
    if content:
        (tmp_path / "m.data").write_bytes(content)
    assert len(read_model(path).proto.graph.node) == 3
    for operation in (load, create_session):
        with pytest.raises(ModelError, match=f"weight 'w' from 'm.data'.*{cause}"):
            operation(path)


def test_a_proto_does_not_resolve_external_data_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="Pass its path"):
        create_session(onnx.load(save_external_model(tmp_path), load_external_data=False))


@pytest.mark.parametrize(
    "location", ["../secret", "sub/../../secret", "{secret}", "link", "directory_link/secret"]
)
def test_locations_outside_the_model_directory_raise(tmp_path, location):
    path, secret = save_external_model(tmp_path / "model"), tmp_path / "secret"
    secret.write_bytes(bytes(10_000))
    (path.parent / "link").symlink_to(secret)
    (path.parent / "directory_link").symlink_to(tmp_path)
    source = read_with_entries(path, location=location.format(secret=secret))
    tensor = source.proto.graph.initializer[0]
    for operation in (create_session, embed_weights, lambda source: read_weight(source, tensor)):
        with pytest.raises(ModelError, match="leaves the model's directory"):
            operation(source)


@pytest.mark.parametrize(
    "entries", [{"offset": "-1"}, {"offset": "x"}, {"length": "9" * 30}, {"location": "a\0"}]
)
def test_invalid_external_data_entries_raise(tmp_path, entries):
    with pytest.raises(ModelError, match="Cannot read weight 'w'"):
        locate_external_weights(read_with_entries(save_external_model(tmp_path), **entries))


@pytest.mark.parametrize("shared", [False, True])
def test_a_hugging_face_cache(tmp_path, shared):
    repository = tmp_path / "models--acme--m"
    path = save_external_model(repository / "snapshots" / "abc" / "onnx")
    for store in (repository / "blobs", tmp_path / "blobs" / "ab"):
        store.mkdir(parents=True)
    for name, digest in (("m.onnx", "1111"), ("m.data", "2222")):
        blob = (path.parent / name).rename(repository / "blobs" / digest)
        (path.parent / name).symlink_to(f"../../../blobs/{digest}")
        if shared:
            blob.symlink_to(blob.rename(tmp_path / "blobs" / "ab" / digest))
    for model in (path, load(path)):
        np.testing.assert_array_equal(run_model(model, x=X)[0], EXPECTED)

    (tmp_path / "token").write_bytes(bytes(10_000))
    (path.parent / "link").symlink_to(tmp_path / "token")
    with pytest.raises(ModelError, match="leaves the model's directory"):
        locate_external_weights(read_with_entries(path, location="link"))


@pytest.mark.slow
def test_a_model_over_2_gb_loads_and_runs_from_memory(tmp_path, monkeypatch):
    # Many weights of a moderate size, so that their temporary copies can reuse the same memory.
    rows, width, names = 2**10, 2**12, [f"w{index}" for index in range(129)]
    size = rows * width * 4
    assert size * len(names) > 2**31
    model = parse_model(
        """g (int64[N] i) => (float[N, W] y) {{ {} y = Sum(c, {}) }}""".format(
            " ".join(f"{name}_row = Gather({name}, i)" for name in names),
            ", ".join(f"{name}_row" for name in names),
        )
    )
    # In a typed field, not in raw_data.
    model.graph.initializer.append(onnx.helper.make_tensor("c", 1, [width], [10.0] * width))
    with open(tmp_path / "m.data", "wb") as file:
        for index, name in enumerate(names):
            tensor = model.graph.initializer.add(name=name, data_type=1, dims=[rows, width])
            set_external_location(tensor, "m.data", index * size, size)
            file.seek((index + 1) * size - 4)
            file.write(np.float32(index + 1).tobytes())
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))

    loaded = load(tmp_path / "m.onnx")
    (tmp_path / "m.data").unlink()
    (y,) = create_session(LoadedModel(loaded)).run(None, {"i": np.array([rows - 1])})
    assert y[0, -2:].tolist() == [10, 10 + sum(range(1, 130))]
    assert not os.listdir(tmp_path / "scratch")
