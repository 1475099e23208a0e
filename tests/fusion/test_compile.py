"""`Op.compile`: generating a kernel from a NumPy reference."""

import itertools
import math

import numpy as np
import pytest

import ortlab
from ortlab import Bool, Float, Float32, Float64, Int32, Int64, Number, UInt8, UInt64
from tests.fusion.support import assert_close, random_normal

_names = (f"Compiled{number}" for number in itertools.count())
Row = Float[..., "n"]


def define_op(function):
    return ortlab.op(name=next(_names))(function)


def assert_matches_numpy(op, *inputs, **attributes):
    with op.use("numpy"):
        expected = op(*inputs, **attributes)
    assert op.definition.current.name == "compiled"
    actual = op(*inputs, **attributes)
    if isinstance(expected, np.ndarray):
        actual, expected = [actual], [expected]
    assert_close(actual, expected, atol=1e-5)


def rms_norm(x: Row, weight: Float["n"], *, eps: float = 1e-6) -> Row:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def test_rms_norm_generates_the_expected_source():
    op = define_op(rms_norm)
    kernel = op.compile()
    assert kernel.source == (
        "def compiled(x, weight, out, *, eps, n):\n"
        "    total = 0.0\n"
        "    for i in range(n):\n"
        "        total += x[i] * x[i]\n"
        "    t0 = math.sqrt(total / n + eps)\n"
        "    for i in range(n):\n"
        "        out[i] = x[i] / t0 * weight[i]\n"
    )
    assert kernel.vectorised
    assert_matches_numpy(op, random_normal(2, 3, 77), random_normal(77), eps=0.5)
    op.check()
    namespace = {"math": math}
    exec(kernel.source.replace("compiled", "copied"), namespace)
    op.kernel(namespace["copied"])
    op.check(random_normal(4, 9), random_normal(9))


def split_halves(x):
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def scaled_softmax(x):
    e = np.exp(x / math.sqrt(x.shape[-1]) - x.max(-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def update_in_place(x):
    y = x.astype(x.dtype)
    y *= 2
    alias = y
    y += 1
    return alias


ROW_FUNCTIONS = {
    "softmax": scaled_softmax,
    "layer norm": lambda x: (x - x.mean(-1)[..., None]) / np.sqrt(x.var(-1, keepdims=True, ddof=1)),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf, otypes="f")(x / np.sqrt(2))),
    "masks": lambda x: np.where((x > 0) & ~(x > 1), x**3, np.clip(x, -1, None)) * (x != 0.5),
    "rotation": lambda x: np.concatenate([-split_halves(x)[1], split_halves(x)[0]], axis=-1),
    "differences": lambda x: np.concatenate([x[..., :1], x[..., 1:] - x[..., :-1]], -1),
    "positions": lambda x: x[..., ::-1] * np.cos(np.arange(x.shape[-1]) * 0.1) + x[..., -1:],
    "pairs": lambda x: (
        np.abs(x[..., None] - x[..., None, :]).min(-1, initial=0.5) + np.zeros_like(x)
    ),
    "casts": lambda x: np.round(x * 3).astype(np.int32) // 2 + np.float32(x).astype(x.dtype) % 2,
    "norms": lambda x: np.logaddexp(x, 0) / np.linalg.norm(x, axis=-1, keepdims=True) + np.sign(x),
    "rounded bools": lambda x: x * (np.round(x > 0) - np.round(x > 1)),
    "in place": update_in_place,
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_row_functions(name):
    reference = ROW_FUNCTIONS[name]

    @define_op
    def op(x: Row) -> Row:
        return reference(x)

    op.compile()
    for shape in ((3, 2), (2, 1, 9), (0, 4), (130,)):
        assert_matches_numpy(op, random_normal(*shape))


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * np.tanh(b),
    lambda a, b: np.maximum(a, b) / (1 + np.exp(-abs(b))),
    lambda a, b: a - b.mean(-1, keepdims=True),
    lambda a, b: a * np.sin(b.max(-2))[..., None, :],
    lambda a, b: b.var((-1, -2), keepdims=True) + a,
    lambda a, b: a[..., ::-1, :] - b[..., :1],
    lambda a, b: np.concatenate([a[..., 1:], b[..., :1]], -1),
    lambda a, b: (a[..., None] * np.tanh(b[..., None, :])).mean(-1),
    lambda a, b: (a.swapaxes(-1, -2) + b.sum(-1).mean(-1)[..., None, None]).swapaxes(-2, -1),
    lambda a, b: np.stack([a, b], -1).min(-1),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_references(seed):
    random = np.random.default_rng(seed)
    plan = [(random.integers(len(STEPS)), *random.integers(0, 2 + i, 2)) for i in range(5)]

    @define_op
    def op(x: Float32[..., "h", "w"], y: Float32[..., "h", "w"]) -> Float32[..., "h", "w"]:
        values = [x, y]
        for step, first, second in plan:
            values.append(STEPS[step](values[-1 - first // 3], values[second]))
        return values[-1]

    op.compile()
    for shape in ((2, 3, 11), (1, 1), (4, 9, 1)):
        assert_matches_numpy(op, random_normal(*shape), np.cos(random_normal(*shape) * 3))


def test_several_axes_and_outputs():
    @define_op
    def op(
        x: Float[..., "h", "w"], v: Float["w"]
    ) -> tuple[Float[..., "w", "h"], Float[..., "h"], Bool[...], Int64[...]]:
        centered = x - x.mean(-2, keepdims=True)
        return centered.swapaxes(-1, -2), x @ v, (x > 2).any((-1, -2)), (x > 0).sum((-2, -1))

    op.compile()
    assert_matches_numpy(op, random_normal(4, 3, 7), random_normal(7))
    assert_matches_numpy(op, random_normal(5, 1, dtype="f8"), random_normal(1, dtype="f8"))


def test_nested_reductions_allocate_no_buffer():
    @define_op
    def op(a: Float[..., "q", 3], b: Float[..., "p", 3], size: Int64[...]) -> Float[..., "q"]:
        distances = np.linalg.norm(a[..., :, None, :] - b[..., None, :, :], axis=-1)
        return np.where(np.arange(b.shape[-2]) < size[..., None, None], distances, np.inf).min(-1)

    assert "np.empty" not in op.compile().source
    assert_matches_numpy(op, random_normal(2, 5, 3), random_normal(9, 3), np.array([4, 0]))


def test_branches_on_attributes_sizes_and_absent_inputs_stay_dynamic():
    @define_op
    def op(
        x: Row, bias: Float["n"] | None = None, *, mode: str = "a", k: int = 2, flip: bool = False
    ) -> Row:
        if mode not in ("a", "b"):
            raise ValueError("no such mode")
        y = x**k if mode == "a" and x.shape[-1] > 3 else x * 2 ** (1 - k)
        y = -y if flip is True else y
        return y if bias is None else y + bias

    op.compile()
    for size, mode, flip in itertools.product((2, 5), "ab", (False, True)):
        assert_matches_numpy(op, random_normal(2, size), mode=mode, k=3, flip=flip)
    assert_matches_numpy(op, random_normal(2, 5), random_normal(5))
    with pytest.raises(ortlab.KernelError, match="no such mode"):
        op(random_normal(2, 5), mode="c")


def test_integers_wrap_and_divide_as_in_numpy():
    @define_op
    def op(a: Number[...], b: Number[...]) -> Number[...]:
        return np.maximum(a * b + 3, b) // 2 + (a / 4).astype(a.dtype)

    op.compile()
    for dtype in ("i1", "u1", "i4", "f4"):
        assert_matches_numpy(op, np.array([100, 7, 0], dtype), np.array([3, 120, 9], dtype))

    @define_op
    def bits(a: UInt8[...], b: Int32[...]) -> Int32[...]:
        return ((a << 3) ^ (b >> a)) % -7 + (b << a)

    bits.compile()
    assert_matches_numpy(
        bits, np.array([0, 1, 31, 32, 200], "u1"), np.array([-9, 9, -1, -5, 77], "i4")
    )


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_integers_keep_their_dtype_and_precision():
    @define_op
    def op(
        a: Int32[..., "n"], v: Int32["n"], big: Int64[...], huge: UInt64[...]
    ) -> tuple[Float64[...], Int32[..., "n"], Int64[...], Bool[...]]:
        wrapped = (a @ v) / 2 + a.sum(-1, dtype=np.int32)
        return wrapped, np.fmod(a, v), np.round(big), (huge > big) ^ (big >= huge) * (huge != big)

    op.compile()
    a, v = np.array([2**30, 2**30, 2**30, -7], "i4"), np.array([1, 0, 1, 3], "i4")
    for big, huge in ((2**63 - 1, 2**63 + 1), (2**62 + 1, 2**62), (-1, 2**64 - 1), (5, 5)):
        assert_matches_numpy(op, a, v, np.int64(big), np.uint64(huge))


def test_index_is_relative_to_its_slice():
    @define_op
    def op(x: Float32[..., "n"], *, k: int = 0) -> Float32[...]:
        return x[..., 1:-1][..., k] + (x[..., 1:] - x[..., :-1])[..., -1] + x[..., ::-1][..., -2]

    op.compile()
    for k in range(-4, 4):
        assert_matches_numpy(op, random_normal(3, 6), k=k)
    for k in (-5, 4):
        with pytest.raises(ortlab.KernelError, match="out of bounds"):
            op(random_normal(3, 6), k=k)


def test_attributes_have_python_semantics():
    @define_op
    def op(x: Float32[...], *, k: int = 1, a: str = "a", b: str = "b") -> Float32[...]:
        return x * ((k > 1) + (k > 2) + math.log(k, 2)) / (2**k if a == b else -(1 << k))

    op.compile()
    for k, a in itertools.product((1, 3), "ab"):
        assert_matches_numpy(op, random_normal(5), k=k, a=a)
    for a in "ab":
        with pytest.raises(ortlab.KernelError, match="more than 64 bits"):
            op(random_normal(5), k=63, a=a)


def test_augmented_assignment_mutates_arrays_and_rebinds_scalars():
    @define_op
    def op(x: Float32["n"], *, share: bool = False) -> tuple[Float32[()], Float32["n"]]:
        count = total = (x > 0).sum()
        mask = alias = np.where(x > 0, 1.0, 0.0)
        if share:  # The compile-time comparison does not take this branch.
            count /= x.shape[0]
            mask *= 3
            np.negative(mask, out=mask)
        return count + total, alias

    op.compile()
    assert_matches_numpy(op, np.array([1, -1, 2, -2], "f4"), share=True)


def test_branch_on_a_list_attribute_is_rejected():
    def branch_on_type(x: Row, *, gains: list[float] | None = None) -> Row:
        return x * gains[0] if isinstance(gains, list) else x

    def branch_on_text(x: Row, *, gains: list[float] | None = None) -> Row:
        return -x if str(gains) == "[-1.0]" else x

    for reference, reason in (
        (branch_on_type, "a test of the type"),
        (branch_on_text, "text made of"),
    ):
        op = define_op(reference)
        with pytest.raises(ortlab.CompileError, match=reason):
            op.compile()
        assert op(np.ones(1, "f4"), gains=[-1.0]).tolist() == [-1]


def test_attributes_may_shadow_builtins():
    @define_op
    def op(
        x: Int32[..., "n"], *, min: int = 0, max: int = 9, abs: bool = True, power: int = 3
    ) -> Int32[..., "n"]:
        return np.clip(np.abs(x) if abs else x, min, max) ** power + x.max(-1, keepdims=True)

    op.compile()
    assert_matches_numpy(op, np.array([-7, 1, 3], "i4"), min=2, max=5)


def test_implicit_size_constraints_are_checked():
    @define_op
    def op(x: Row) -> Float[..., "n // 2"]:
        gate, up = split_halves(x)
        return gate / (1 + np.exp(-gate)) * up

    op.compile()
    assert_matches_numpy(op, random_normal(3, 10))
    with pytest.raises(ortlab.KernelError, match="sizes of two operands differ"):
        op(random_normal(3, 7))


def test_a_captured_value_is_never_stale():
    scale = 2.0

    @define_op
    def op(x: Float32[...]) -> Float32[...]:
        return x * scale

    op.compile()
    scale = 3.0
    assert op(np.ones(2, "f4")).tolist() == [3, 3] and "3.0" in op.kernels["compiled"].source
    scale = np.ones(2, "f4")
    with pytest.raises(ortlab.CompileError, match="a captured value has changed") as caught:
        op(np.ones(2, "f4"))
    assert "still runs" not in str(caught.value)
    with pytest.raises(ortlab.CompileError, match="The NumPy body still runs"):
        op.compile()


def assign_element(x):
    y = x.copy()
    y[..., 0] = 0
    return y


def catch_errors(x):
    try:
        return x * [1, 2][x.shape[-1]]
    except:  # noqa: E722
        return x


def mutate_input(x):
    x += 1
    return x


def divide_integers_in_place(x):
    count = (x > 0).sum(-1, keepdims=True)
    if x.shape[-1] == 99:
        count /= 2
    return x * count


UNSUPPORTED = {
    "the `except` in catch_errors": catch_errors,
    "in place to an input": mutate_input,
    "in place from int64 to float64": divide_integers_in_place,
    "the type of an array": lambda x: -x if type(x.shape[-1]) is int else x,
    "type of an array or an": lambda x: x if isinstance(x, np.ndarray) else -x,
    "text made of a size": lambda x: -x if f"{x.shape[-1]}" == "99" else x,
    "a branch on a value": lambda x: x if x.max(-1) > 0 else -x,
    "randomness": lambda x: x + np.random.rand(),
    "np.sort": lambda x: np.sort(x),
    "`.cumsum`": lambda x: x.cumsum(-1),
    "axis 0": lambda x: x - x.mean(0),
    "keepdims=True missing": lambda x: x - x.mean(-1),
    "an assignment to part": assign_element,
    "as a Python number": lambda x: sum(x * i for i in range(x.shape[-1])),
    "an index that is read from an array": lambda x: x[..., x.astype(int)],
    "keep state between calls": lambda x, calls=itertools.count(): x + next(calls),  # noqa: B008
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_unsupported_operation_raises_and_installs_no_kernel(reason):
    reference = UNSUPPORTED[reason]

    @define_op
    def op(x: Float32[..., "n"]) -> Float32[..., "n"]:
        return reference(x)

    with pytest.raises(ortlab.CompileError, match=reason):
        op.compile()
    assert list(op.kernels) == ["numpy"]


def test_compile_error_shows_the_line_or_the_signature():
    @define_op
    def branching(x: Float[...]) -> Float[...]:
        return x if x > 0 else -x

    @define_op
    def dynamic(x: Float["n"]) -> Int64["?k"]:
        return np.flatnonzero(x)

    @define_op
    def empty(x: Float[...]) -> Float[...]: ...

    for op, message in (
        (branching, "return x if x > 0"),
        (dynamic, "has a dynamic shape"),
        (empty, "no NumPy body"),
    ):
        with pytest.raises(ortlab.CompileError, match=message):
            op.compile()
