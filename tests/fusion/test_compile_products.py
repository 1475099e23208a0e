"""`Op.compile` of matrix products, reshapes and transposes, and the tiles that it selects."""

import ast
import functools
import inspect
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortlab
from ortlab import Float, Float32, Int32
from ortlab.compiler.frontend.numpy.numpy_frontend import generate_kernel_source
from tests.fusion.support import assert_close, random_normal
from tests.fusion.test_compile import define_op

Queries, Keys = Float32[..., "s", "d"], Float32[..., "t", "d"]
ROW_COUNTS = st.sampled_from([0, 1, 2, 63, 64, 65, 131])


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(q: Queries, k: Keys, v: Keys, *, causal: bool = False) -> Queries:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        is_visible = np.arange(q.shape[-2])[:, None] >= np.arange(k.shape[-2])
        scores = np.where(is_visible, scores, -np.inf)
    return softmax(scores) @ v


def multi_head_attention(q: Queries, k: Keys, v: Keys, *, heads: int = 2) -> Queries:
    def split_heads(x):
        return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)

    weights = softmax(split_heads(q) @ split_heads(k).mT)
    return (weights @ split_heads(v)).swapaxes(-2, -3).reshape(q.shape)


def assert_matches_reference(op, reference, *inputs, **attributes):
    assert op.definition.current.name != "numpy"
    assert_close([op(*inputs, **attributes)], [reference(*inputs, **attributes)], atol=2e-5)


def test_attention_is_tiled_and_its_source_can_be_pasted():
    op = define_op(attention)
    source = op.compile().source
    assert source.startswith('# tile={"s": (64, 32, 128)}\n')
    assert " = q @ k.T\n" in source and "s_start + i" in source

    @settings(max_examples=15)
    @given(ROW_COUNTS, st.integers(1, 70), st.integers(1, 20), st.booleans())
    def compare_with_numpy(s, t, d, causal):
        k = random_normal(2, t, d)
        assert_matches_reference(op, attention, random_normal(2, s, d), k, np.cos(k), causal=causal)

    compare_with_numpy()
    assert op.kernels["compiled"].vectorised
    namespace = {"math": math, "np": np}
    exec(source.replace("compiled", "pasted"), namespace)
    op.kernel(tile=ast.literal_eval(source.splitlines()[0][7:]))(namespace["pasted"])
    q, k = random_normal(131, 8), random_normal(70, 8)
    q[100, 3] = np.nan
    assert_matches_reference(op, attention, q, k, -k, causal=True)


def test_heads_are_views_of_the_inputs():
    op = define_op(multi_head_attention)
    source = op.compile().source
    assert source.startswith("# tile=") and "q[:, " in source and "k[:, " in source

    @settings(max_examples=15)
    @given(ROW_COUNTS, st.integers(1, 40), st.integers(1, 3), st.integers(1, 9))
    def compare_with_numpy(s, t, heads, width):
        q, k = random_normal(s or 3, heads * width), random_normal(t, heads * width)
        assert_matches_reference(op, multi_head_attention, q, k, np.cos(k), heads=heads)

    compare_with_numpy()
    with pytest.raises(ortlab.KernelError, match="number of elements"):
        op(random_normal(2, 5), random_normal(3, 5), random_normal(3, 5), heads=2)


def interpret_source(source, tensors, sizes):
    """Run a kernel as plain Python, since a build per case would be slow."""
    namespace = {"math": math, "np": np}
    exec(source, namespace)
    kernel = namespace["compiled"]
    kernel(*tensors, **{name: sizes[name] for name in inspect.getfullargspec(kernel).kwonlyargs})


def get_positions(x):
    return np.arange(x.shape[-2]).astype(np.float32)[:, None]


# Each maps a[m, k] and b[k, n] to [m, n], with the dimension that is tiled.
PRODUCTS = {
    "plain": (lambda a, b: a @ b, "m"),
    "dot and epilogue": (lambda a, b: np.tanh(np.dot(a * 2, b) + b[0]), "m"),
    "transposes": (lambda a, b: (b.T @ a.transpose()).transpose(1, 0), "n"),
    "slices": (lambda a, b: a[:, 1:] @ b[:-1] + a[:, ::2] @ b[::2] + a[:, ::-1] @ b, "m"),
    "positions and size": (lambda a, b: (a + get_positions(a) / a.shape[0]) @ b, "m"),
    "outer product": (lambda a, b: a.sum(1, keepdims=True) @ b.sum(0)[None] + a @ b, "m"),
    "vector on the left": (lambda a, b: b[:, 0] @ b + a @ b, "m"),
    "mixed types": (lambda a, b: ((a > 0) @ b.astype(np.float64)).astype(np.float32), "m"),
    "batched": (lambda a, b: (np.stack([a, a * a]) @ b).sum(0), "m"),
    "rotated axes": (lambda a, b: (np.stack([a, -a], 2).transpose(2, 0, 1) @ b).max(0), "m"),
    "unit axes": (lambda a, b: (a.reshape(len(a), 1, -1) @ b).reshape(len(a), -1), None),
    "mean of rows": (lambda a, b: (a - a.mean(0)) @ b, None),
    "first row": (lambda a, b: (a - a[0]) @ b, None),
    "reversed rows": (lambda a, b: a[::-1] @ b, None),
    "rotated rows": (lambda a, b: np.concatenate([a[1:], a[:1]]) @ b, None),
    "rows twice": (lambda a, b: a @ a.T @ a @ b / 50, None),
    "contracted rows": (lambda a, b: a @ (a.T @ a) @ b / 50, None),
    "reshaped rows": (lambda a, b: a.T.reshape(a.shape) @ b, None),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_generated_source_matches_numpy_block_by_block(name):
    reference, dimension = PRODUCTS[name]

    @define_op
    def op(a: Float32["m", "k"], b: Float32["k", "n"]) -> Float32["m", "n"]:
        return reference(a, b)

    function = op.definition.reference.function
    source, tile = generate_kernel_source(function, op.definition.signature)
    assert list(tile) == ([dimension] if dimension else [])

    @settings(max_examples=10)
    @given(*[st.integers(1, 8)] * 4)
    def compare_with_numpy(m, k, n, block):
        a, b, out = random_normal(m, k), np.cos(random_normal(k, n)), np.full((m, n), np.nan, "f4")
        sizes = {"m": m, "k": k, "n": n}
        for start in range(0, sizes.get(dimension, 1), block):
            sizes[f"{dimension}_start"] = start
            rows, columns = (
                slice(start, start + block) if name == dimension else slice(None) for name in "mn"
            )
            interpret_source(source, [a[rows], b[:, columns], out[rows, columns]], sizes)
        assert_close([out], [reference(a, b)], atol=2e-5)

    compare_with_numpy()


@settings(max_examples=60)
@given(st.data())
def test_random_reshapes_and_transposes(data):
    """Each step regroups the factors of the shape, in a random order, and permutes the axes."""
    groups = st.lists(st.integers(0, 3), min_size=3, max_size=3)
    step = st.tuples(groups, st.integers(0, 4), st.permutations(range(4)))
    steps = data.draw(st.lists(step, min_size=1, max_size=3))

    def reference(x: Float32["a", "b", "c"]) -> Float32["c", "a * b"]:
        a, b, c = x.shape
        for factor_axes, inferred_axis, order in steps:
            pairs = list(zip((a, b, c), factor_axes, strict=True))
            factors = [[size for size, axis in pairs if axis == index] for index in range(4)]
            shape = [functools.reduce(operator.mul, sizes or [1]) for sizes in factors]
            shape[inferred_axis : inferred_axis + 1] = [-1] * (inferred_axis < 4)
            x = x.reshape(shape).transpose(order) * 2
        return x.reshape(c, -1)

    source, _ = generate_kernel_source(reference, define_op(reference).definition.signature)
    a, b, c = data.draw(st.tuples(*[st.integers(1, 4)] * 3))
    x, out = random_normal(a, b, c), np.full((c, a * b), np.nan, "f4")
    interpret_source(source, [x, out], {"a": a, "b": b, "c": c})
    np.testing.assert_array_equal(out, reference(x))


def test_rows_along_loop_dimensions_and_integers():
    def linear(x: Float[..., "k"], w: Float["n", "k"]) -> Float[..., "n"]:
        return x @ w.T

    def integer_product(a: Int32["m", "k"], b: Int32["k", "n"]) -> Int32["m", "n"]:
        return a @ b

    for reference, inputs in (
        (linear, (random_normal(2, 3, 5), random_normal(7, 5))),
        (
            integer_product,
            (np.full((3, 4), 2**20, "i4"), np.arange(5000, 5008, dtype="i4")[:4, None]),
        ),
    ):
        op = define_op(reference)
        op.compile()
        assert_matches_reference(op, reference, *inputs)


UNSUPPORTED = {
    "a transpose of the signature's": lambda x: x.T,
    "a reshape of the signature's": lambda x: x.reshape(-1, x.shape[-1]),
    "the sizes of the signature's": lambda x: x * math.prod(x.shape),
    "over an axis of": lambda x: x @ x[..., 0],
    "np.dot with a batch": lambda x: np.dot(x, x),
    "only one size": lambda x: x.reshape(*x.shape[:-2], -1, -1),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_unsupported_shape_operation_raises(reason):
    reference = UNSUPPORTED[reason]

    @define_op
    def op(x: Float32[..., "n", "n"]) -> Float32[..., "n", "n"]:
        return reference(x)

    with pytest.raises(ortlab.CompileError, match=reason):
        op.compile()
