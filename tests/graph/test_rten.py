import struct
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from rten_convert import schema_generated as schema

from ortlab.errors import ModelError
from ortlab.graph.external_data import is_external
from ortlab.graph.rten.container import get_enum_names
from ortlab.graph.source import read_model
from ortlab.graph.traversal import walk_nodes
from ortlab.graph.weights import load, read_weight
from tests.graph.support import (
    convert_to_rten_bytes,
    convert_to_rten_graph,
    create_session,
    parse_model,
    run_model,
)

RANDOM = np.random.default_rng(0)


def random_normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def make_convnet():
    model = parse_model("""g (float[N, 2, 8] x) => (float[N, 4] y, int64[N] best) {
        [conv] c = Conv(x, w, b)  [relu] r = Relu(c)  m = ReduceMean<axes = [2], keepdims = 0>(r)
        y = Softmax<axis = 1>(m)  best = ArgMax<axis = 1, keepdims = 0>(y)
    }""", opset=17)  # fmt: skip
    for name, array in {"w": random_normal(4, 2, 3), "b": random_normal(4)}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


CONVNET = make_convnet()


def walk_operators(graph):
    """Yield the operators of an rten-convert graph and of its subgraphs."""
    for node in graph.nodes:
        if hasattr(node, "op_type"):
            yield node
            for field in vars(node.attrs).values() if node.attrs else ():
                if hasattr(field, "graph"):
                    yield from walk_operators(field.graph)


def assert_same_outputs(model, converted, **feeds):
    for actual, expected in zip(
        run_model(converted, **feeds), run_model(model, **feeds), strict=True
    ):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_both_versions_run_from_a_file_and_from_bytes(tmp_path, version):
    data = convert_to_rten_bytes(CONVNET, version, license="MIT", description="Tiny")
    (tmp_path / "blob").write_bytes(data)
    (tmp_path / "in").mkdir()
    (path := tmp_path / "in" / "m.rten").symlink_to(tmp_path / "blob")
    loaded = load(path)
    onnx.checker.check_model(loaded, full_check=True)
    for model in (data, path, loaded):
        assert_same_outputs(CONVNET, model, x=random_normal(3, 2, 8))
    assert (loaded.doc_string, loaded.metadata_props[0].value) == ("Tiny", "MIT")
    assert loaded.graph.input == CONVNET.graph.input


def test_the_tensor_segment_is_read_on_demand(tmp_path):
    (tmp_path / "m.rten").write_bytes(convert_to_rten_bytes(CONVNET))
    source = read_model(tmp_path / "m.rten")
    tensor = source.proto.graph.initializer[0]
    assert is_external(tensor)
    expected = numpy_helper.to_array(CONVNET.graph.initializer[0])
    np.testing.assert_array_equal(read_weight(source, tensor), expected)


def convert_to_arrays(value):
    if isinstance(value, list):
        return [convert_to_arrays(item) for item in value]
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def is_case_correct(case, data):
    inputs, outputs = (convert_to_arrays(list(values)) for values in case.data_sets[0])
    inference = create_session(data)
    feeds = {}
    for declared, value in zip(inference.get_inputs(), inputs, strict=True):
        dtype = declared.type.split("(")[-1].rstrip(")").replace("float", "float32")
        cast = [item.astype(dtype) for item in value] if isinstance(value, list) else None
        feeds[declared.name] = value.astype(dtype) if cast is None else cast
    for actual, expected in zip(inference.run(None, feeds), outputs, strict=True):
        for left, right in (
            zip(actual, expected, strict=True)
            if isinstance(expected, list)
            else [(actual, expected)]
        ):
            left, right = left.astype(float), right.astype(float)
            if left.shape != right.shape or not np.allclose(
                left, right, case.rtol, case.atol, equal_nan=True
            ):
                return False
    return True


# The tables that no node case both converts and matches with.
OTHER_TABLES = [
    "y = Einsum<equation = \"aij,akj->aik\">(x, x)",
    "y = RandomNormal<shape = [2, 3], mean = 2.0, scale = 3.0, seed = 1.0>()",
    "y = RandomNormalLike<mean = 2.0, scale = 3.0, seed = 2.0>(x)",
    "y = RandomUniform<shape = [2, 3], low = -2.0, high = 3.0, seed = 3.0>()",
    "y = RandomUniformLike<low = -2.0, high = 3.0, seed = 4.0>(x)",
    "e = SequenceEmpty<dtype = 1>() s = SequenceInsert(e, x) t = SequenceInsert(s, x) "
    "y = ConcatFromSequence<axis = 1, new_axis = 1>(t)",
    "n = Constant<value_int = 4>() y = STFT<onesided = 0>(x, n, , n)",
]  # fmt: skip


def make_model(nodes):
    return parse_model(f"g (float[2, 8, 1] x) => (y) {{ {nodes} }}")


@pytest.mark.parametrize("nodes", OTHER_TABLES)
def test_attribute_tables_without_a_node_case(nodes):
    assert_same_outputs(
        make_model(nodes), convert_to_rten_bytes(make_model(nodes)), x=random_normal(2, 8, 1)
    )


def test_onnxs_node_cases_and_every_attribute_table():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    converted, failed = 0, []
    checked = [convert_to_rten_graph(make_model(nodes)) for nodes in OTHER_TABLES]
    for index, case in enumerate(cases):
        for node in walk_nodes(case.model):
            # The converter would write axis 0, indistinguishable from an explicit 0.
            if node.op_type in ("Softmax", "LogSoftmax") and not node.attribute:
                node.attribute.append(onnx.helper.make_attribute("axis", -1))
        try:
            graph = convert_to_rten_graph(case.model)
            data = convert_to_rten_bytes(graph, version=1 + index % 2)
        except Exception:
            continue
        converted += 1
        proto = read_model(data).proto
        try:
            is_right = is_case_correct(case, proto)
        except Exception:
            is_right = False
        if is_right:
            checked.append(graph)
        else:
            failed.append(case.name)

    # 940 of the 998 that convert with onnx 1.24; other releases have other cases.
    assert converted > 500
    assert (converted - len(failed)) / converted >= 940 / 998, failed
    tables = {type(node.attrs).__name__[:-1] for graph in checked for node in walk_operators(graph)}
    assert set(get_enum_names(schema.OperatorAttrs).values()) - tables == {"NONE"}


def test_booleans_and_captures_in_control_flow():
    model = parse_model("""g (int64 n, float[2] x) => (float[2] y, float[K, 2] all)
        <int64 three = {3}, float two = {2}, bool yes = {1}> {
        y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[2] v)
                                        => (bool more, float[2] w, float[2] each) {
            more = Less(i, three)
            odd = Cast<to = 9>(i)
            w = If(odd) <then_branch = t () => (float[2] a) { a = Mul(v, two) },
                         else_branch = e () => (float[2] a) { a = Add(v, x) }>
            each = Where(more, w, x)
        }>
    }""")
    assert_same_outputs(model, convert_to_rten_bytes(model), n=np.array(9), x=random_normal(2))


def test_inputs_of_an_old_file_get_their_types_from_use():
    model = parse_model("""g (int64[N] ids, int64[N] mask, float[N] x) => (float[N] y)
        <float[3] table = {1, 2, 3}, int64 one = {1}> {
        same = Identity(ids)  e = Gather(table, same)  off = Sub(one, mask)  f = Cast<to = 1>(off)
        y = Sum(e, f, x)
    }""")
    graph = convert_to_rten_graph(model)
    for index in graph.inputs:
        graph.nodes[index].dtype = None
    feeds = {"ids": np.array([2, 0]), "mask": np.array([1, 0]), "x": random_normal(2)}
    assert_same_outputs(model, convert_to_rten_bytes(graph), **feeds)


def test_float_mod_is_floored_or_truncated():
    x, y = np.float32([-4.5, 4.5, 6, -1e-30]), np.float32([2, -2, -3, 1e-30 / 0.7])
    for fmod, expected in enumerate([np.mod(x, y), np.fmod(x, y)]):
        model = parse_model(f"g (float[4] x, float[4] y) => (z) {{ z = Mod<fmod = {fmod}>(x, y) }}")
        np.testing.assert_array_equal(
            run_model(convert_to_rten_bytes(model), x=x, y=y)[0], expected
        )


class NewerConvAttrs(schema.ConvAttrsT):
    def Pack(self, builder):
        builder.StartObject(6)
        builder.PrependInt32Slot(5, 1, 0)
        return builder.EndObject()


NewerConvAttrs.__name__ = "ConvAttrsT"


@pytest.mark.parametrize(
    ("mutate", "cause"),
    [
        (lambda node: setattr(node, "attrs", NewerConvAttrs()), "attributes that are not known"),
        (lambda node: setattr(node, "attrs", schema.EluAttrsT()), "'alpha' of another operator"),
        (lambda node: setattr(node.attrs, "autoPad", 7), "auto_pad has the unknown value 7"),
        (lambda node: setattr(node, "inputs", [999]), "a tensor that does not exist"),
        (lambda node: setattr(node, "inputs", node.inputs[:1]), "input size 1"),
        (lambda node: setattr(node, "inputs", node.outputs), "before anything produces it"),
    ],
)
def test_a_translation_error_names_its_node(mutate, cause):
    graph = convert_to_rten_graph(CONVNET)
    mutate(next(walk_operators(graph)))
    with pytest.raises(ModelError, match=f"Conv node 'conv'.*{cause}"):
        read_model(convert_to_rten_bytes(graph))


def test_an_operator_of_a_newer_schema_raises(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema.OperatorType, "Relu", 140)
        data = convert_to_rten_bytes(CONVNET)
    with pytest.raises(ModelError, match="node 'relu' has the unknown operator 140"):
        read_model(data)


def test_a_newer_version_or_a_truncated_file_raises():
    data = convert_to_rten_bytes(CONVNET)
    for damaged, cause in [
        (data[:4] + struct.pack("<I", 3) + data[8:], "version 3"),
        (data[:-1], "truncated: weight 'w'"),
        (data[:200], "truncated"),
        (data[:10], "truncated"),
        (convert_to_rten_bytes(CONVNET, 1)[:200], "truncated"),
    ]:
        with pytest.raises(ModelError, match=cause):
            read_model(damaged)


@settings(max_examples=300)
@given(
    st.sampled_from([convert_to_rten_bytes(CONVNET, 1), convert_to_rten_bytes(CONVNET, 2)]),
    st.randoms(),
)
def test_a_corrupt_file_parses_or_raises_model_error(data, random):
    damaged = bytearray(data)
    for _ in range(2):
        damaged[random.randrange(len(data))] = random.choice([0, 1, 4, 16, 127, 255])
    try:
        proto = read_model(damaged).proto
    except ModelError as error:
        assert str(error).startswith("Cannot read the model: ")
    else:
        assert proto.opset_import[0].version == 21
