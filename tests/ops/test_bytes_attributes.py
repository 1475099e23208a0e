"""Attributes annotated as `bytes` and `list[bytes]`."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float32, Int64, OrtlabError
from tests.deployment.support import run_exported
from tests.ops.support import create_inference_session, make_model, make_single_node_model

X = np.zeros(1, np.float32)
PAYLOAD = b"\x00\x0a\xff\x00\x80tail\x00"
received = []


@ortlab.op(domain="test.bytes")
def Record(x: Float32, *, table: bytes, items: list[bytes] | None = None) -> Float32:
    received.append((table, items))
    return x


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.binary(max_size=5), st.lists(st.binary(max_size=3), max_size=3))
@example(PAYLOAD, [PAYLOAD, b"", b"\x00"])
def test_a_numpy_body_receives_the_exact_bytes(table, items):
    received.clear()
    model = make_single_node_model(Record, X, table=table, items=items)
    Record(X, table=np.bytes_(table), items=items)
    ortlab.Session(model).run(None, {"x": X})
    options = ortlab.register(model=model)
    onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": X})
    assert received == [(table, items)] * 3


def test_a_stock_session_needs_the_model_for_item_boundaries():
    create_inference_session(make_single_node_model(Record, X, table=PAYLOAD)).run(None, {"x": X})
    assert received[-1] == (PAYLOAD, None)
    with pytest.raises(Exception, match=r"item boundaries of `items`.*model="):
        create_inference_session(
            make_single_node_model(Record, X, table=b"", items=[b"first\x00second"])
        )


def test_other_values_are_rejected():
    with pytest.raises(OrtlabError, match="`table` must be bytes, not 3"):
        Record(X, table=3)


def test_replace_passes_binary_data_on():
    node = onnx.helper.make_node("Other", "x", "y", domain="test.other", table=PAYLOAD)
    edited = ortlab.replace(make_model([node], {"x": X}, {"y": X}), "test.other::Other", Record)
    assert edited.graph.node[0].attribute[0].s == PAYLOAD


def compute_checksum(content):
    return sum((index + 1) * (byte + 1) for index, byte in enumerate(content))


@pytest.mark.parametrize("language", ["python", "c"])
def test_kernels_and_libraries_read_bytes(op, tmp_path, language):
    @op
    def Checksum(x: Float32[1], *, table: bytes = PAYLOAD) -> Int64[1]: ...

    if language == "c":
        Checksum.native("""KERNEL {
            *out = 0;
            for (int i = 0; i < table_size; i++) *out += (i + 1) * (table[i] + 1);
        }""")
    else:

        @Checksum.kernel
        def add_bytes(x, out, *, table):
            out[0] = 0
            for i in range(len(table)):
                out[0] += (i + 1) * (int(table[i]) + 1)

    library = ortlab.export(Checksum, tmp_path / "library.so")
    for attributes in ({}, {"table": b""}, {"table": b"\x00"}, {"table": b"\xff\x00\xfe"}):
        expected = [compute_checksum(attributes.get("table", PAYLOAD))]
        assert Checksum(X, **attributes).tolist() == expected
        assert run_exported(library, Checksum, X, **attributes).tolist() == expected


@pytest.mark.parametrize("language", ["python", "c"])
def test_kernels_read_lists_of_bytes(op, tmp_path, language):
    @op
    def Checksums(x: Float32["n"], *, items: list[bytes]) -> Int64["n"]: ...

    if language == "c":
        Checksums.native("""KERNEL {
            for (int k = 0; k < items_count; k++) {
              out[k] = 0;
              for (int i = 0; i < items_sizes[k]; i++) out[k] += (i + 1) * (items[k][i] + 1);
            }
        }""")
    else:

        @Checksums.kernel
        def add_bytes(x, out, *, items):
            for k in range(len(items)):
                out[k] = 0
                for i in range(len(items[k])):
                    out[k] += (i + 1) * (int(items[k][i]) + 1)

    for items in ([PAYLOAD, b"", b"\x00"], [b"\xff"], []):
        actual = Checksums(np.zeros(len(items), np.float32), items=items)
        assert actual.tolist() == list(map(compute_checksum, items))
    with pytest.raises(OrtlabError, match="cannot give a node's list of strings"):
        ortlab.export(Checksums, tmp_path / "library.so")


def test_a_stub_declares_binary_data_as_bytes(domain):
    attributes = {"table": b"\xff", "items": [b"a", b"\x00"], "label": "\u00e9"}
    node = onnx.helper.make_node("Lookup", "x", "y", domain=domain, **attributes)
    (item,) = ortlab.missing(make_model([node], {"x": X}, {"y": X}))
    for parameter in ("table: bytes", "items: list[bytes]", "label: str"):
        assert parameter in item.stub


def test_a_library_does_not_truncate_a_str_at_a_nul(op, tmp_path):
    @op
    def IsDefault(x: Float32[1], *, mode: str = "a") -> Int64[1]: ...

    @IsDefault.kernel
    def compare_mode(x, out, *, mode):
        out[0] = 1 if mode == "a" else 0

    library = ortlab.export(IsDefault, tmp_path / "library.so")
    assert run_exported(library, IsDefault, X, mode="a") == 1
    with pytest.raises(Exception, match="`mode` contains a NUL; declare it as bytes"):
        run_exported(library, IsDefault, X, mode="a\0b")
