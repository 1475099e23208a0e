"""Reading files for a tab."""

import io
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab.graph.external_data import is_external
from ortlab.graph.lazy_loader import MIN_SKIPPED_BYTES, load_without_weights
from ortlab.graph.source import read_model
from ortlab.graph.weights import embed_weights, read_weight
from ortlab.lab import files, notebook
from tests.graph.support import parse_model

BIG = np.arange(MIN_SKIPPED_BYTES, dtype=np.float32)


def make_weighted_model():
    model = parse_model(
        f"g (float[{BIG.size}] x) => (float[n] y) {{ y = Sum(x, big, small, listed) }}"
    )
    model.graph.initializer.extend(
        [
            onnx.numpy_helper.from_array(BIG, "big"),
            onnx.numpy_helper.from_array(np.float32([3]), "small"),
            onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, BIG.shape, BIG),
        ]
    )
    return model


def test_big_weights_stay_in_the_file_and_can_be_read_and_run(tmp_path):
    onnx.save(make_weighted_model(), tmp_path / "m.onnx")
    source = load_without_weights(tmp_path / "m.onnx")
    initializers = source.proto.graph.initializer
    assert list(map(is_external, initializers)) == [True, False, False]
    np.testing.assert_array_equal(read_weight(source, initializers[0]), BIG)
    np.testing.assert_array_equal(ortlab.Session(source).run(None, {"x": BIG})[0], 3 * BIG + 3)
    embed_weights(source)
    assert source.proto == make_weighted_model()


SERIALIZED = make_weighted_model().SerializeToString()


@settings(max_examples=80)
@given(st.data())
def test_lazy_and_full_loading_agree_on_corrupt_files(tmp_path_factory, data):
    content = bytearray(SERIALIZED)
    # The fields' headers are at the ends of the file and between the two long weights.
    header_offsets = st.sampled_from([0, BIG.nbytes + 60, len(content) - 160])
    offset = data.draw(header_offsets) + data.draw(st.integers(0, 159))
    content[offset : offset + data.draw(st.sampled_from([0, 1, len(content)]))] = data.draw(
        st.binary(max_size=1)
    )
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        expected = read_model(path).proto
    except ortlab.ModelError:
        assert load_without_weights(path) is None
    else:
        actual = files.read_model_file(path).proto
        assert actual.graph.node == expected.graph.node
        for actual_tensor, expected_tensor in zip(
            actual.graph.initializer, expected.graph.initializer, strict=True
        ):
            external_data = {entry.key: entry.value for entry in actual_tensor.external_data}
            if external_data.get("location") == path.name:
                start = int(external_data["offset"])
                assert (
                    content[start : start + int(external_data["length"])]
                    == expected_tensor.raw_data
                )
            else:
                assert actual_tensor.SerializeToString() == expected_tensor.SerializeToString()


def test_a_link_and_a_model_with_external_data_open(tmp_path):
    (tmp_path / "far").mkdir()
    onnx.save(make_weighted_model(), tmp_path / "far/m.onnx")
    (tmp_path / "link.onnx").symlink_to(tmp_path / "far/m.onnx")
    onnx.save(
        make_weighted_model(), tmp_path / "split.onnx", save_as_external_data=True, location="w.bin"
    )
    for name in ("link.onnx", "split.onnx"):
        source = files.read_model_file(tmp_path / name)
        np.testing.assert_array_equal(read_weight(source, source.proto.graph.initializer[0]), BIG)


def test_external_data_in_a_hidden_file_is_rejected(tmp_path):
    onnx.save(
        make_weighted_model(), tmp_path / "m.onnx", save_as_external_data=True, location=".secret"
    )
    with pytest.raises(ortlab.OrtlabError, match="hidden file"):
        files.read_model_file(tmp_path / "m.onnx")
    assert files.read_model_file(tmp_path / "m.onnx", allow_hidden=True).proto.graph.node


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 3)),
        np.float32(2),
        np.asfortranarray(np.eye(3, 4)),
        np.array(["é"]),
        np.arange(4, dtype=">i4"),
    ],
    ids=["empty", "scalar", "fortran", "text", "big-endian"],
)
def test_saved_arrays_round_trip(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)
    for name in ("a.npy", "a.npz"):
        tensors = files.read_arrays(tmp_path / name)
        np.testing.assert_array_equal(tensors.tensors[tensors.first].array, array)
        assert tensors.get_initial_state()["tensor"]["shape"] == array.shape


@settings(max_examples=120)
@given(st.sampled_from([".npy", ".npz"]), st.data())
def test_a_corrupt_array_is_read_or_rejected_by_file_name(tmp_path_factory, suffix, data):
    saved = io.BytesIO()
    (np.save if suffix == ".npy" else np.savez_compressed)(saved, np.eye(3))
    content = bytearray(saved.getvalue())
    offset = data.draw(st.integers(0, len(content) - 1))
    content[offset : offset + data.draw(st.sampled_from([1, 999]))] = data.draw(
        st.binary(max_size=1)
    )
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        initial_state = files.read_arrays(path).get_initial_state()
    except ortlab.OrtlabError as error:
        assert path.name in str(error)
    else:
        assert (
            initial_state["tensor"] or initial_state["note"] or not zipfile.ZipFile(path).namelist()
        )


@pytest.mark.parametrize("corruption", [b"((", b"{[", b"b'"])
def test_an_unparsable_header_is_reported_as_corrupt(tmp_path, corruption):
    np.save(path := tmp_path / "a.npy", np.eye(3))
    path.write_bytes(path.read_bytes().replace(b"{'", corruption))
    with pytest.raises(ortlab.OrtlabError, match="damaged"):
        files.read_arrays(path)


def test_object_arrays_and_oversized_archives_are_rejected(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(ortlab.OrtlabError, match="pickled Python objects"):
        files.read_arrays(tmp_path / "a.npy")
    monkeypatch.setattr(files, "MAX_UNCOMPRESSED_BYTES", 10_000)
    np.savez_compressed(tmp_path / "a.npz", fits=np.zeros(1000), spills=np.zeros(1000))
    initial_state = files.read_arrays(tmp_path / "a.npz").get_initial_state()
    assert [tab["name"] for tab in initial_state["tabs"]] == ["fits"]
    assert initial_state["note"].startswith("spills is left out")


def test_a_generated_notebook_escapes_model_names(tmp_path, monkeypatch):
    unsafe_name, helper = "a'\"\nraise SystemExit #", onnx.helper
    element_types = (
        onnx.TensorProto.FLOAT16,
        onnx.TensorProto.BFLOAT16,
        onnx.TensorProto.STRING,
        onnx.TensorProto.BOOL,
    )
    inputs, outputs = (
        [
            helper.make_tensor_value_info(f"{unsafe_name}{side}{k}", k, [unsafe_name, 3, None])
            for k in element_types
        ]
        for side in ("in", "out")
    )
    nodes = [
        helper.make_node("Identity", [f"{unsafe_name}in{k}"], [f"{unsafe_name}out{k}"])
        for k in element_types
    ]
    graph = helper.make_graph(nodes, unsafe_name, inputs, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / f"{unsafe_name}.onnx")
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell_type, source in notebook.generate_cells(model, f"{unsafe_name}.onnx"):
        if cell_type == "code":
            exec(source, names)
    assert [output.shape for output in names["session"].run(None, names["feeds"])] == [
        (1, 3, 64)
    ] * 4
