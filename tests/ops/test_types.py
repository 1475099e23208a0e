"""Element types and attribute kinds."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import ortlab
from ortlab import DType, Float, Float32, Int32, Int64, OrtlabError, String, Tensor
from ortlab.schema.element_types import ELEMENT_TYPES, STRING
from tests.ops.support import (
    KERNEL_LANGUAGES,
    SESSION_FACTORIES,
    create_inference_session,
    make_model,
    make_single_node_model,
    random_floats,
)
from tests.ops.test_custom_op import add_kernel

NUMERIC = [element for element in ELEMENT_TYPES if element is not STRING]
NARROW = [element for element in NUMERIC if element.kind == "float" and element.bits < 32]
WORDS = np.array([["naïve", "", "日本語"], ["a\0b", "🙂", "plain"]], object)
X = np.zeros(1, np.float32)


def enumerate_values(element):
    if element.bits > 16 or element.kind == "bool":
        return (np.arange(-50, 51) % 7).astype(element.dtype)
    return np.arange(1 << element.bits).astype(f"u{element.dtype.itemsize}").view(element.dtype)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype("f8"), expected.astype("f8")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0])
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KERNEL_LANGUAGES)
def test_every_element_type_passes_through(op, kind):
    @op()
    def Flip(x: Tensor[..., "n"]) -> Tensor[..., "n"]:
        return x[..., ::-1]

    def python(x, out):
        for i in range(len(x)):
            out[i] = x[-1 - i]

    add_kernel(Flip, kind, python, "KERNEL { for (int i = 0; i < n; i++) out[i] = x[n - 1 - i]; }")
    for element in NUMERIC:
        values = enumerate_values(element)
        for x in (values, np.resize(values, (5, 3)), values[:0], values[:0].reshape(0, 3)):
            assert_same(
                ortlab.Session(make_single_node_model(Flip, x)).run(None, {"x": x})[0], x[..., ::-1]
            )
    assert Flip(WORDS).tolist() == WORDS[:, ::-1].tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("element", NARROW, ids=str)
def test_narrow_floats_round_as_ml_dtypes_does(op, element):
    @op()
    def Narrow(x: Float32[...], *, to: DType) -> Tensor.of("to")[...]: ...

    Narrow.native("KERNEL { *out = x; }")
    exact = np.unique(enumerate_values(element).astype("f4"))
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] / 2 + exact[:-1] / 2).astype("f4")
    edges = np.float32([np.inf, -np.inf, 3.4e38, -0.0, 1e-45, exact[-1] * 1.03, exact[-1] * 1.2])
    x = np.concatenate(
        [
            exact,
            ties,
            np.nextafter(ties, np.float32(0)),
            np.nextafter(ties, np.float32(np.inf)),
            edges,
        ]
    )
    x = np.append(x, np.float32(np.nan)) if element.bits > 4 else x
    for _ in range(2):
        assert_same(Narrow(x, to=element.dtype), x.astype(element.dtype))


def test_the_body_sees_16_bit_floats_as_float32_and_inputs_as_read_only_copies(op):
    received = []

    @op()
    def Look(x: Float[...]) -> Float[...]:
        received.append((x.dtype, x, x.flags.writeable))
        return x

    x = random_floats(5)
    Look(x), Look(x.astype("f2"))
    assert received[0][::2] == (np.float32, False)
    assert np.array_equal(received[0][1], x) and not np.shares_memory(received[0][1], x)
    assert received[1][0] == np.float32


@pytest.mark.parametrize("kind", KERNEL_LANGUAGES)
def test_scalars_and_misaligned_feeds(op, kind):
    @op()
    def Scale(x: Float[...], by: Float[()]) -> Float[...]:
        return x * by

    add_kernel(Scale, kind, lambda x, by: x * by, "KERNEL { *out = x * by; }")
    np.testing.assert_array_equal(
        Scale(np.float32(2), np.float32(3)), np.array(6, np.float32), strict=True
    )
    misaligned = np.zeros(401, np.uint8)[1:].view(np.float32)
    misaligned[:] = random_floats(100)
    np.testing.assert_array_equal(Scale(misaligned, 2), misaligned * 2)


def test_strings(op):
    @op()
    def Upper(x: String[...]) -> tuple[String[...], Int64[...]]:
        return np.vectorize(str.upper, [object])(x), np.vectorize(len, [int])(x)

    upper, lengths = Upper(WORDS)
    assert upper.tolist() == [["NAÏVE", "", "日本語"], ["A\0B", "🙂", "PLAIN"]]
    assert lengths.tolist() == [[5, 0, 3], [3, 1, 5]]
    assert Upper("é")[0].item() == Upper(np.array("é".encode()))[0].item() == "É"
    assert Upper(WORDS[:0])[0].shape == (0, 3)
    with pytest.raises(OrtlabError, match="NumPy body only"):
        Upper.native("KERNEL {}")


def test_strings_beside_types_that_numpy_lacks(op):
    @op()
    def Length(x: String[...]) -> ortlab.BFloat16[...]:
        return np.vectorize(len)(x)

    assert Length(["ab", "é"]).astype(int).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(3, np.int32), r"has shape \(3,\), which does not fit"),
        (np.zeros((2, 1), np.int32), "does not fit"),
        (0, "does not fit"),
        (np.zeros(2), "returned float64 for `out`, which is Int32"),
        (np.array([1, 2**40]), "output `out` has values outside the range"),
        (np.array(["a", "b"]), "returned <U1"),
        (None, "returned None"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(op, result, message):
    @op()
    def Wrong(x: Float["n"]) -> Int32["n"]:
        return result

    with pytest.raises(OrtlabError, match=message):
        Wrong(random_floats(2))


def test_the_number_of_results_is_checked(op):
    @op()
    def Wrong(x: Float["n"]) -> tuple[Float["n"], Float["n"]]:
        return x

    with pytest.raises(OrtlabError, match="must return 2 outputs"):
        Wrong(random_floats(2))


def test_a_body_cannot_change_its_inputs(op):
    @op()
    def Write(x: Float[...], *, force: bool) -> Float[...]:
        if force:
            x.flags.writeable = True
        x += 1
        return x

    x = random_floats(3)
    for force in (False, True):
        with pytest.raises(OrtlabError, match="read-only|WRITEABLE"):
            Write(x, force=force)
    np.testing.assert_array_equal(x, random_floats(3))


@pytest.mark.parametrize("other", [X, None], ids=["plain", "general"])
def test_an_input_that_a_body_keeps_stays_right(op, other):
    kept = []

    @op()
    def Keep(x: Float[...], other: Float[1] | None, *, part: bool = False) -> Float[...]:
        kept.append(x[1:] if part else x)
        return x

    x = np.float32([1, 2, 3])
    Keep(x, other)
    x[:] = 0
    Keep(x, other)
    assert [item.tolist() for item in kept] == [[1, 2, 3], [0, 0, 0]]
    Keep(x + 5, other, part=True)
    Keep(x, other, part=True)
    assert [view.tolist() for view in kept[2:]] == [[5, 5], [0, 0]]


def test_a_tracebacks_inputs_outlive_the_call(op):
    @op()
    def Fail(x: Float[...]) -> Float[...]:
        raise ValueError

    x = np.float32([1, 2])
    with pytest.raises(OrtlabError) as caught:
        Fail(x)
    x[:] = 0
    frame = caught.value.__cause__.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    assert frame.tb_frame.f_locals["x"].tolist() == [1, 2]


ATTRIBUTES = {
    "i": -(2**40),
    "f": 0.1,
    "b": True,
    "s": 'né"\\',
    "ints": [1, 2, 3],
    "reals": [0.1, 2.0],
    "flags": [True, False],
    "words": ["é", "", "b"],
    "table": np.arange(6, dtype=np.int16).reshape(2, 3),
}
EMPTY = {
    "s": "",
    "ints": [],
    "reals": [],
    "flags": [],
    "words": [],
    "table": np.zeros((0, 3), np.int16),
}


@pytest.fixture
def op_with_attributes(op):
    received = []

    @op()
    def Every(
        x: Float[1],
        *,
        i: int,
        f: float,
        b: bool,
        s: str,
        ints: list[int],
        reals: list[float],
        flags: list[bool],
        words: list[str],
        table: np.ndarray,
        maybe: int | None = None,
    ) -> ortlab.Float64[10]:
        received.append(
            {
                "i": i,
                "f": f,
                "b": b,
                "s": s,
                "ints": ints,
                "reals": reals,
                "flags": flags,
                "words": words,
                "table": table,
            }
        )
        return [
            i,
            f,
            b,
            s == "",
            sum(ints),
            sum(reals),
            sum(flags),
            len(words),
            table.sum(),
            maybe is None,
        ]

    return Every, received


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
@pytest.mark.parametrize("attributes", [ATTRIBUTES, ATTRIBUTES | EMPTY], ids=["full", "empty"])
def test_every_attribute_kind_reaches_the_body(op_with_attributes, open_session, attributes):
    every, received = op_with_attributes
    open_session(make_single_node_model(every, X, **attributes)).run(None, {"x": X})
    assert repr(received[0]) == repr(attributes)


@pytest.mark.parametrize("kind", ["python", "c"])
def test_every_attribute_kind_reaches_compiled_kernels(op_with_attributes, kind):
    every, _ = op_with_attributes

    def python(x, out, *, i, f, b, s, ints, reals, flags, words, table, maybe):
        out[0], out[1], out[2], out[3], out[4], out[5] = i, f, b, s == "", ints.sum(), reals.sum()
        out[6], out[7], out[8], out[9] = flags.sum(), len(words), table.sum(), maybe is None

    c = """
    #define SUM(items, count) ({ double sum = 0; for (int k = 0; k < count; k++) sum += items[k]; sum; })
    KERNEL {
        out[0] = i, out[1] = f, out[2] = b, out[3] = !*s, out[4] = SUM(ints, ints_count);
        out[5] = SUM(reals, reals_count), out[6] = SUM(flags, flags_count), out[8] = SUM(table, table_size);
        out[7] = words_count && words[2][0] != 'b' ? -1 : words_count, out[9] = !has_maybe;
    }"""
    cases = [ATTRIBUTES, ATTRIBUTES | EMPTY | {"maybe": 0}]
    expected = [every(X, **attributes) for attributes in cases]
    add_kernel(every, kind, python, c)
    np.testing.assert_array_equal([every(X, **attributes) for attributes in cases], expected)


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("i", 1.5),
        ("f", 1),
        ("ints", [1.5]),
        ("ints", 1),
        ("ints", ["a"]),
        ("reals", [1]),
        ("s", ["a"]),
        ("words", "a"),
        ("b", 2),
        ("table", 1),
    ],
)
def test_a_mistyped_attribute_is_an_error_that_names_the_node(
    op_with_attributes, open_session, name, value
):
    model = make_single_node_model(op_with_attributes[0], X, **ATTRIBUTES)
    (attribute,) = (item for item in model.graph.node[0].attribute if item.name == name)
    attribute.CopyFrom(helper.make_attribute(name, value))
    with pytest.raises(Exception, match=f"node 'it': attribute `{name}` must be"):
        open_session(model)


def test_an_undeclared_attribute_is_an_error_that_names_the_node(op_with_attributes):
    model = make_single_node_model(op_with_attributes[0], X, **ATTRIBUTES)
    model.graph.node[0].attribute.add(name="tabel", type=AttributeProto.INT)
    with pytest.raises(
        OrtlabError, match="node 'it': the op has no attribute `tabel`; did you mean `table`"
    ):
        ortlab.Session(model)


def test_string_lists_that_differ_between_nodes(op):
    @op()
    def Count(x: Int64[...], *, words: list[str] = ()) -> Int64[...]:
        words.append("changed by the body")
        return x * 10 + len(words) - 1

    nodes = [
        Count.node("x", "a", words=["a"]),
        Count.node("a", "b"),
        Count.node("b", "y", words=["a", "b"]),
    ]
    x = np.array(0)
    session = ortlab.Session(make_model(nodes, {"x": x}, ["y"]))
    assert [session.run(None, {"x": x})[0] for _ in range(2)] == [102, 102]
    with pytest.raises(Exception, match="different lists for `words`"):
        create_inference_session(make_model(nodes, {"x": x}, ["y"]))
    assert (
        create_inference_session(make_model(nodes[:2], {"x": x}, ["b"])).run(None, {"x": x})[0]
        == 10
    )
