"""The fields of OrtCustomOp, each through a real session. docs/interface.md has the table."""

import gc

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortlab
from ortlab import Bool, DType, Float, Float32, Int, Int64, Number, OrtlabError, Tensor
from ortlab.binding.ffi import ffi, lib
from tests.ops.support import (
    KERNEL_LANGUAGES,
    SESSION_FACTORIES,
    create_inference_session,
    make_model,
    make_single_node_model,
    random_floats,
)

X = random_floats(2, 3)


def get_custom_op_struct(op):
    return op.definition.binding.descriptor.get_overloads()[0]


def add_kernel(op, language, python_kernel, c_source, **settings):
    if language == "python":
        op.kernel(**settings)(python_kernel)
    elif language == "c":
        op.native(c_source, **settings)


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
def test_name_domain_and_types(op, open_session):
    @op(name="Odd-name")
    def compare_greater(x: Float32[...], index: Int64[...]) -> Bool[...]:
        return x > index

    node = compare_greater.node(["x", "i"], ["y"])
    assert node.op_type == "Odd-name"
    feeds = {"x": X, "i": np.zeros(3, np.int64)}
    np.testing.assert_array_equal(
        open_session(make_model([node], feeds, ["y"])).run(None, feeds)[0], X > 0, strict=True
    )
    with pytest.raises(Exception, match="int32"):
        open_session(make_model([node], feeds | {"i": np.zeros(3, np.int32)}, ["y"]))


def test_version_and_the_callbacks_that_cannot_fail(op):
    @op()
    def Same(x: Float[...]) -> Float[...]:
        return x

    struct = get_custom_op_struct(Same)
    empty = {name for name, _ in ffi.typeof("OrtCustomOp").fields if not getattr(struct, name)}
    assert empty == {"CreateKernel", "KernelCompute", "GetMayInplace", "GetAliasMap"}
    assert (struct.version, len(ffi.typeof("OrtCustomOp").fields)) == (18, 26)
    np.testing.assert_array_equal(
        create_inference_session(make_single_node_model(Same, X)).run(None, {"x": X})[0], X
    )


def test_provider_and_input_memory_type(op):
    @op()
    def Take(x: Float["n"], index: Int64[()].on_host()) -> Float[()]:
        return x[index]

    struct = get_custom_op_struct(Take)
    assert [struct.GetInputMemoryType(struct, i) for i in (0, 1)] == [
        lib.OrtMemTypeDefault,
        lib.OrtMemTypeCPUInput,
    ]
    feeds = {"x": X[0], "i": np.array(1)}
    session = ortlab.Session(make_model([Take.node(["x", "i"], "y")], feeds, ["y"]))
    assert session.run(None, feeds)[0] == X[0, 1]
    assert [node.provider for node in session.profile(feeds, runs=1).nodes] == [
        "CPUExecutionProvider"
    ]


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_optional_inputs_and_outputs(op, language):
    @op(outputs=["y", "mean"])
    def Affine(
        x: Float[..., "n"], scale: Float["n"] | None, shift: Float[...] | None = None
    ) -> tuple[Float[..., "n"], Float[...] | None]:
        y = x * (1 if scale is None else scale) + (0 if shift is None else shift[..., None])
        return y, y.mean(-1)

    def python_kernel(x, scale, shift, y):
        for i in range(len(x)):
            y[i] = x[i] if scale is None else x[i] * scale[i]
            if shift is not None:
                y[i] += shift
        return y.mean()

    c_source = """KERNEL {
        T total = 0;
        for (int i = 0; i < n; i++) total += y[i] = x[i] * (scale ? scale[i] : 1) + (shift ? *shift : 0);
        if (mean) *mean = total / n;
    }"""
    add_kernel(Affine, language, python_kernel, c_source)
    feeds = {"x": X, "s": random_floats(3), "b": random_floats(2)}
    nodes = [
        Affine.node(["x"], ["a"]),
        Affine.node(["x", "", "b"], ["c", ""]),
        Affine.node(["x", "s", "b"], ["d", "m"]),
    ]
    for open_session in SESSION_FACTORIES:
        a, c, d, mean = open_session(make_model(nodes, feeds, "acdm")).run(None, feeds)
        np.testing.assert_array_equal(a, X)
        np.testing.assert_allclose(c, X + feeds["b"][:, None], rtol=1e-6)
        np.testing.assert_allclose(d, X * feeds["s"] + feeds["b"][:, None], rtol=1e-5)
        np.testing.assert_allclose(mean, d.mean(-1), rtol=1e-5)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_variadic_inputs_and_outputs(op, language):
    @op()
    def Running(*xs: Float[..., "n"].at_least(2)) -> list[Float[..., "n"].at_least(2)]:
        return list(np.cumsum(np.broadcast_arrays(*xs), axis=0))

    def python_kernel(xs, out):
        for k in range(len(xs)):
            for i in range(len(xs[k])):
                out[k][i] = xs[k][i] + (out[k - 1][i] if k else 0)

    c_source = """KERNEL {
        for (int k = 0; k < xs_count && k < out_count; k++)
            for (int i = 0; i < n; i++) out[k][i] = xs[k][i] + (k ? out[k - 1][i] : 0);
    }"""
    add_kernel(Running, language, python_kernel, c_source)
    feeds = {"a": X, "b": random_floats(3), "c": random_floats(2, 3, seed=1)}
    expected = [X, X + feeds["b"], X + feeds["b"] + feeds["c"]]
    np.testing.assert_allclose(Running(*feeds.values()), expected, rtol=1e-6)
    np.testing.assert_allclose(
        create_inference_session(
            make_model([Running.node(list("abc"), list("pqr"))], feeds, "pqr")
        ).run(None, feeds),
        expected,
        rtol=1e-6,
    )
    for inputs, outputs in (("a", "pq"), ("ab", "p")):
        node = helper.make_node("Running", inputs, outputs, domain=Running.definition.domain)
        for open_session in SESSION_FACTORIES:
            with pytest.raises(Exception, match="at least 2|size 1 not in range"):
                open_session(make_model([node], feeds, outputs))
    with pytest.raises(Exception, match="(?i)type"):
        create_inference_session(
            make_model([Running.node(["a", "b"], ["p", "q"])], {"a": X, "b": X.astype("f8")}, "pq")
        )


def test_variadics_of_mixed_types(op):
    @op()
    def Reverse(*xs: Tensor.mixed()) -> list[Tensor.mixed()]:
        return xs[::-1]

    feeds = {"a": X, "b": np.arange(2)}
    model = make_model([Reverse.node(["a", "b"], ["p", "q"])], feeds, {"p": feeds["b"], "q": X})
    for actual in (Reverse(X, feeds["b"]), create_inference_session(model).run(None, feeds)):
        for one, other in zip(actual, (feeds["b"], X), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_a_variadic_input_can_be_empty_and_an_op_can_have_no_input(op, language):
    @op()
    def Sum(x: Float[...], *rest: Float[...]) -> Float[...]:
        return sum(rest, x)

    @op()
    def Range(*, n: int) -> Int64["n"]:
        return np.arange(n)

    def python_sum(x, *rest):
        for addend in rest:
            x += addend
        return x

    def python_range(out):
        for i in range(len(out)):
            out[i] = i

    add_kernel(
        Sum,
        language,
        python_sum,
        "KERNEL { *out = x; for (int i = 0; i < rest_count; i++) *out += rest[i]; }",
    )
    add_kernel(Range, language, python_range, "KERNEL { for (int i = 0; i < n; i++) out[i] = i; }")
    np.testing.assert_array_equal(Sum(X), X)
    np.testing.assert_allclose(Sum(X, X, X[0]), 2 * X + X[0], rtol=1e-6)
    assert Range(n=3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("language", ["python", "c"])
def test_setup_and_teardown_run_once_per_node(op, language):
    events = []

    @op()
    def Scale(x: Float[..., "n"], weight: Float["n"], *, power: int = 1) -> Float[..., "n"]:
        return x * weight**power

    def pack_weight(weight, power):
        events.append(f"setup {power}")
        yield weight**power, 1.0
        events.append(f"teardown {power}")

    def python_kernel(x, weight, out, *, state):
        packed, one = state
        out[:] = x * packed * one

    c_source = (
        "KERNEL { for (int i = 0; i < n; i++) out[i] = x[i] * ((const T *)state[0].data)[i]; }"
    )
    add_kernel(Scale, language, python_kernel, c_source, setup=pack_weight)
    weight = random_floats(3)
    nodes = [Scale.node(["x", "w"], "h", power=2), Scale.node(["h", "w"], "y", power=3)]
    session = ortlab.Session(make_model(nodes, {"x": X}, ["y"], {"w": weight}))
    for _ in range(3):
        np.testing.assert_allclose(session.run(None, {"x": X})[0], X * weight**5, rtol=1e-5)
    assert events == ["setup 2", "setup 3"]
    Scale.use({"python": "python_kernel", "c": "c"}[language])
    session.run(None, {"x": X})
    assert events[2:] == ["setup 2", "teardown 2", "setup 3", "teardown 3"]
    del session
    gc.collect()
    assert sorted(events[6:]) == ["teardown 2", "teardown 3"]
    for value in (weight, weight + 1):  # Here the weight is not a constant.
        np.testing.assert_allclose(Scale(X, value, power=2), X * value**2, rtol=1e-5)


def test_an_error_at_creation_fails_the_load(op):
    @op()
    def Needs(x: Float[...], *, alpha: float) -> Float[...]:
        return x

    node = helper.make_node("Needs", ["x"], ["y"], "it", domain=Needs.definition.domain)
    for open_session in SESSION_FACTORIES:
        with pytest.raises(Exception, match="node 'it': attribute `alpha` has no default"):
            open_session(make_model([node], {"x": X}, ["y"]))


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
def test_shape_inference(op, open_session):
    @op()
    def Resize(
        x: Float[..., "h", "w"], *, scale: int = 2
    ) -> tuple[Float[..., "h * scale", "w"], Int64["?k"]]: ...

    model = make_model(
        [Resize.node("x", ["y", "z"], scale=3)], {"x": ("f4", ["batch", 5, "width"])}, "yz"
    )
    y, z = open_session(model).get_outputs()
    assert (y.type, y.shape) == ("tensor(float)", ["batch", 15, "width"])
    assert (z.type, len(z.shape)) == ("tensor(int64)", 1)


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
@pytest.mark.parametrize("declared", [None, [None, None], ["a", None], [-1, 3], [2, 3]])
def test_unknown_shapes_are_not_inferred_incorrectly(op, open_session, declared):
    @op()
    def Same(x: Float[...]) -> Float[...]:
        return x

    @op()
    def Positive(x: Float[..., "n"]) -> Float["?k"]:
        return x[x > 0]

    nodes = [
        Same.node("x", "a"),
        Positive.node("a", "b"),
        helper.make_node("Neg", ["a"], ["negated"]),
        Positive.node("negated", "c"),
        *(helper.make_node("Shape", [name], [f"{name}_shape"]) for name in "abc"),
    ]
    session = open_session(
        make_model(nodes, {"x": ("f4", declared)}, ["a_shape", "b_shape", "c_shape"])
    )
    x = np.float32([[1, 2, 3], [4, -5, -6]])
    assert [output.tolist() for output in session.run(None, {"x": x})] == [[2, 3], [4], [2]]


@pytest.mark.parametrize("open_session", SESSION_FACTORIES)
@pytest.mark.parametrize("has_known_shapes", [True, False])
def test_output_type_follows_its_type_variable(op, open_session, has_known_shapes):
    @op()
    def Both(
        x: Float[...], index: Int[...], other: Float.var("U") | None = None
    ) -> tuple[Int[...], Float[...] | None]:
        return index + 1, x + 1

    feeds = {"x": X.astype("f8"), "i": np.ones((2, 3), np.int16), "u": X}
    declared = {
        name: array if has_known_shapes else (array.dtype, None) for name, array in feeds.items()
    }
    nodes = [Both.node(["x", "i"], ["p", "q"]), Both.node(["x", "i", "u"], ["r", "s"])]
    actual = open_session(make_model(nodes, declared, "pqrs")).run(None, feeds)
    assert [output.dtype for output in actual] == [np.int16, np.float64] * 2


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_a_dtype_attribute_names_a_type(op, language):
    @op()
    def Convert(x: Number[...], *, to: DType = np.float32) -> Number.of("to")[...]:
        return x.astype(to)

    def python_kernel(x, *, to):
        return to(x)

    add_kernel(Convert, language, python_kernel, "KERNEL { *out = (out_t)x; }")
    x = np.float64([1.5, -2.5])
    for to in (np.int8, np.float16, ortlab.Int64, 1):
        assert Convert(x, to=to).tolist() == (
            [1, -2] if to in (np.int8, ortlab.Int64) else [1.5, -2.5]
        )
    assert Convert(x).dtype == np.float32
    assert (
        create_inference_session(make_single_node_model(Convert, x, to=np.int16))
        .run(None, {"x": x})[0]
        .dtype
        == np.int16
    )
    with pytest.raises(OrtlabError, match="must be Number"):
        Convert(x, to=bool)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_shape_function(op, language):
    @op()
    def Pad(x: Float, *, pads: list[int]) -> Float:
        return np.pad(x, [(0, pad) for pad in pads])

    @Pad.shape
    def compute_padded_shape(x, *, pads):
        return [size + pad for size, pad in zip(x, pads, strict=True)]

    def python_kernel(x, out):
        out[:] = 0
        out[: x.shape[0], : x.shape[1]] = x

    c_source = """KERNEL {
        for (int i = 0; i < out_shape[0]; i++)
            for (int j = 0; j < out_shape[1]; j++)
                *out++ = i < x_shape[0] && j < x_shape[1] ? x[i * x_shape[1] + j] : 0;
    }"""
    add_kernel(Pad, language, python_kernel, c_source)
    for open_session in SESSION_FACTORIES:
        session = open_session(make_single_node_model(Pad, ("f4", ["rows", 3]), pads=[1, 2]))
        assert session.get_outputs()[0].shape[1] == 5
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], np.pad(X, [(0, 1), (0, 2)]))
    Pad.use("numpy")
    Pad.shape(lambda x: x)
    with pytest.raises(OrtlabError, match="`out` already has another shape"):
        Pad(X, pads=[1, 1])


def test_versions(op):
    def define_op(version):
        @op(version=version)
        def Versioned(x: Float[...]) -> Float[...]:
            return x * 0 + version

        return Versioned

    old, new = define_op(2), define_op(4)

    def make_versioned_model(version):
        return make_model([old.node("x", "y")], {"x": X}, ["y"], version=version)

    for version, expected in ((2, 2), (3, 2), (4, 4), (1000, 4)):
        assert (
            ortlab.Session(make_versioned_model(version)).run(None, {"x": X})[0][0, 0] == expected
        )
    assert (old(X)[0, 0], new(X)[0, 0]) == (2, 4)
    with pytest.raises(OrtlabError, match="from version 2, but the model imports version 1"):
        ortlab.Session(make_versioned_model(1))
    with pytest.raises(Exception, match="Versioned"):  # Not silently the newest.
        create_inference_session(make_versioned_model(3))
    session = onnxruntime.InferenceSession(
        make_versioned_model(3).SerializeToString(), ortlab.register(model=make_versioned_model(3))
    )
    assert session.run(None, {"x": X})[0][0, 0] == 2


def make_model_with_intermediates(op, x):
    """With an intermediate on each side, which is where ONNX Runtime shares memory."""
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        op.node("a", "b"),
        helper.make_node("Neg", ["b"], ["y"]),
    ]
    return make_model(nodes, {"x": x}, ["y"])


@pytest.mark.parametrize("inplace", ["x", None])
def test_in_place_shares_memory(op, inplace):
    @op(inplace=inplace)
    def Shares(x: Float["n"]) -> Float["n"]: ...

    Shares.native("KERNEL { out[0] = ctx->inputs[0].origin == ctx->outputs[0].origin; }")
    assert create_inference_session(make_model_with_intermediates(Shares, X[0])).run(
        None, {"x": X[0]}
    )[0][0] == -bool(inplace)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
@pytest.mark.parametrize(
    "x",
    [random_floats(7), random_floats(40, 70), random_floats(40, 70, dtype="f2")],
    ids=["row", "rows", "half"],
)
def test_in_place_is_safe_for_a_kernel_that_reads_what_it_has_overwritten(op, language, x):
    @op(inplace="x")
    def Flip(x: Float[..., "n"]) -> Float[..., "n"]:
        return x[..., ::-1]

    def python_kernel(x, out):
        for i in range(len(x)):
            out[i] = x[-1 - i]

    add_kernel(
        Flip,
        language,
        python_kernel,
        "KERNEL { for (int i = 0; i < n; i++) out[i] = x[n - 1 - i]; }",
    )
    before = x.copy()
    for session in (
        create_inference_session(make_model_with_intermediates(Flip, x)),
        create_inference_session(make_single_node_model(Flip, x)),
    ) * 2:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], before[..., ::-1])
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("language", KERNEL_LANGUAGES)
def test_an_alias_is_a_read_only_view(op, language):
    @op(alias="x")
    def Flatten(x: Float["r", "c"]) -> tuple[Float["r * c"], Float[()]]:
        return x.ravel(), x.sum()

    @op()
    def Inspect(x: Float["n"]) -> tuple[Float["n"], Int64[()]]: ...

    Inspect.native(
        "KERNEL { for (int i = 0; i < n; i++) out0[i] = x[i];"
        " *out1 = (int64_t)ctx->inputs[0].origin; }"
    )

    def python_kernel(x):
        return x.sum()

    add_kernel(
        Flatten,
        language,
        python_kernel,
        "KERNEL { *out1 = 0; for (int i = 0; i < r * c; i++) *out1 += x[i]; }",
    )
    flat, total = Flatten(X)
    np.testing.assert_array_equal(flat, X.ravel())
    assert not np.shares_memory(flat, X)
    np.testing.assert_allclose(total, X.sum(), rtol=1e-5)
    nodes = [Flatten.node("x", ["flat", "total"]), Inspect.node("flat", ["y", "address"])]
    y, address = create_inference_session(make_model(nodes, {"x": X}, ["y", "address"])).run(
        None, {"x": X}
    )
    np.testing.assert_array_equal(y, X.ravel())
    assert address == X.ctypes.data


def test_alias_with_different_values_is_an_error(op):
    @op(alias="x")
    def Double(x: Float["n"]) -> Float["n"]:
        return x * 2

    with pytest.raises(OrtlabError, match="is an alias"):
        Double(X[0])
