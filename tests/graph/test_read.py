import gzip
import io
import os
import pickle
import re
import struct
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortlab.errors import ModelError
from ortlab.graph import limits
from ortlab.graph.source import LoadedModel, read_model
from ortlab.graph.traversal import walk_bodies
from ortlab.graph.validation import find_validation_issues
from ortlab.graph.weights import load
from tests.graph.support import parse_model, run_model

TEXT = """\
<ir_version: 10, opset_import: ["": 21], doc_string: "Größe">
shift (float[N] x) => (float[N] y) <float[1] w = {0.5}> {
    y = Add(x, w)
}
"""
MODEL = onnx.parser.parse_model(TEXT)
BINARY = MODEL.SerializeToString()


def make_nested_model(depth):
    model = parse_model("g (bool c) => (bool y) { y = Identity(c) }")
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=5).g
        graph.name = "body"
    return model


@pytest.mark.parametrize(
    "convert", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load]
)
def test_all_source_types_give_the_same_model(tmp_path, convert):
    path = tmp_path / "m.onnx"
    path.write_bytes(BINARY)
    assert read_model(convert(path)).proto == MODEL


def test_an_onnx_ir_model_is_read():
    x = np.ones(2, np.float32)
    assert run_model(onnx_ir.from_proto(onnx.load_from_string(BINARY)), x=x)[0].tolist() == [
        1.5,
        1.5,
    ]


def test_the_result_is_a_copy():
    original = onnx.load_from_string(BINARY)
    for model in (original, LoadedModel(original), onnx_ir.from_proto(original)):
        proto = read_model(model).proto
        proto.graph.initializer[0].float_data[0] = 9
        del proto.graph.node[:]
    assert original == MODEL


def test_reading_does_not_import_optional_packages():
    code = (
        f"import sys; from ortlab.graph.source import read_model; read_model({BINARY!r}); "
        "assert not {'onnx_ir', 'rten_convert'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["m.onnxtxt", "M.ONNXTXT", "m.txt", "m.onnx"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        "\n# A comment\n" + TEXT,
        TEXT.rstrip(),
        ("# A comment\n" + TEXT).replace("\n", "\r"),
    ],
)
def test_text_encodings_and_line_endings(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load(tmp_path / name) == MODEL


@pytest.mark.parametrize("name", ["m.textproto", "m.json"])
def test_protobuf_text_formats(tmp_path, name):
    onnx.save(MODEL, tmp_path / name)
    assert load(tmp_path / name) == MODEL


def make_zip(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member, b"data")
    return file.getvalue()


def make_tar():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return file.getvalue()


INVALID_FILES = {
    "is empty": b"",
    "truncated or damaged": BINARY[:40],
    "holds no graph": BINARY[:2],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "PyTorch checkpoint": make_zip("archive/data.pkl"),
    "torch.onnx.export": pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2),
    "Python pickle": pickle.dumps({"weight": [1.0]}),
    "ZIP archive": make_zip("model.onnx"),
    "compressed": gzip.compress(BINARY),
    "tar archive": make_tar(),
    "safetensors": struct.pack("<Q", 16) + b'{"a":{}}        ',
    "weights without a graph": struct.pack("<Q", 0x121008) + b'{"a":{}}',
    "web page": b"\n<!DOCTYPE html><html>",
    "UTF-16": TEXT.encode("utf-16"),
    "line 1 is not UTF-8": TEXT.encode("cp1252"),
    "line 3, column 17, near 'y = Add(x, w}'": TEXT.replace("w)\n", "w}\n").encode(),
    "not an ONNX model": b"name,size\nx,3\n",
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_an_invalid_file_reports_its_format(tmp_path, cause):
    path = tmp_path / "model.onnx"
    path.write_bytes(INVALID_FILES[cause])
    for model in (path, INVALID_FILES[cause]):
        with pytest.raises(ModelError, match=re.escape(cause)) as raised:
            read_model(model)
        assert ("model.onnx" in str(raised.value)) == (model is path)


def test_an_ort_file_is_recognized(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(BINARY, options)
    with pytest.raises(ModelError, match=r"\.ort format"):
        read_model(tmp_path / "m.ort")


def test_a_source_that_is_not_a_regular_file_raises(tmp_path):
    (tmp_path / "m.onnx").write_bytes(BINARY)
    os.mkfifo(tmp_path / "pipe")
    for model, cause in [
        (tmp_path / "absent.onnx", "no such file"),
        (tmp_path, "directory. Name a file in it: m.onnx"),
        (tmp_path / "pipe", "not a regular file"),
        (MODEL.graph, "got GraphProto"),
    ]:
        with pytest.raises(ModelError, match=cause):
            read_model(model)


@pytest.mark.parametrize(
    ("start", "size", "cause"),
    [(BINARY, 2**31, "at most 2 GB"), (TEXT.encode(), limits.MAX_TEXT_BYTES + 1, "256 MB")],
)
def test_a_file_over_the_size_limit_raises(tmp_path, start, size, cause):
    path = tmp_path / "m.onnx"
    path.write_bytes(start)
    os.truncate(path, size)
    with pytest.raises(ModelError, match=cause):
        read_model(path)


def test_node_count_limit():
    empty_nodes = b"\x0a\x00" * (limits.MAX_NODES + 1)
    data = onnx.ModelProto(ir_version=10, graph=onnx.GraphProto.FromString(empty_nodes))
    with pytest.raises(ModelError, match="more than 2,000,000 nodes"):
        read_model(data.SerializeToString())


def test_nesting_depth_limit():
    deepest = make_nested_model(limits.MAX_NESTING)
    for model in (deepest, deepest.SerializeToString()):
        assert len(list(walk_bodies(read_model(model).proto))) == limits.MAX_NESTING + 1
    for model in (make_nested_model(32), make_nested_model(40).SerializeToString()):
        with pytest.raises(ModelError, match="nested more than 31 deep"):
            read_model(model)


@settings(max_examples=300)
@given(st.sampled_from([BINARY, TEXT.encode()]), st.data())
def test_a_corrupt_file_parses_or_raises_model_error(data, draw):
    offset = draw.draw(st.integers(0, len(data) - 1))
    damaged = (
        data[:offset]
        + draw.draw(st.binary(max_size=3))
        + data[offset + draw.draw(st.integers(0, 200)) :]
    )
    try:
        proto = read_model(damaged).proto
    except ModelError as error:
        assert str(error).startswith("Cannot read the model: ")
    else:
        assert all(issue.message for issue in find_validation_issues(proto))


def test_a_misspelled_file_name_gets_a_suggestion(tmp_path):
    (tmp_path / "modèle.onnx").touch()
    with pytest.raises(ModelError, match=r"such file or directory\. The nearest is 'modèle"):
        read_model(tmp_path / "modele.onnx")
    with pytest.raises(ModelError, match=r"no such file or directory\.$"):
        read_model(tmp_path / "absent" / "modele.onnx")
