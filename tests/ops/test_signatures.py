from __future__ import annotations

import re
from typing import Literal

import numpy as np
import pytest

import ortlab
from ortlab import DType, Float, Float32, Int64, SignatureError, Tensor
from tests.ops.support import random_floats


def define(op, signature, **options):
    namespace = {**vars(ortlab), "np": np, "Literal": Literal}
    exec(f"def Trial{signature}: ...", namespace)
    return op(**options)(namespace["Trial"])


def test_annotations_kept_as_text_may_use_local_names(op):
    other = Float.var("U")

    @op()
    def Mix(
        x: Float["n"], y: other["n"] | None, *, to: DType = np.int8, k=2
    ) -> Tensor.of("to")["n*k"]:
        return np.tile(x + y, k).astype(to)

    assert str(Mix.definition.signature) == (
        '(x: Float["n"], y: Float.var("U")["n"] | None, *, to: DType = np.int8, k: int = 2)'
        ' -> Tensor.of("to")["n * k"]'
    )
    np.testing.assert_array_equal(
        Mix(np.float32([1]), np.float64([2])), np.int8([3, 3]), strict=True
    )


def test_a_dimension_may_be_a_numpy_integer():
    assert Float[np.prod([2, 3])] == Float[6]


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x) -> Float", "`x` needs a tensor type"),
        ("(x: Float, k: int) -> Float", "an attribute goes after `*`"),
        ("(x: Float)", "say what the op returns"),
        ("(x: Float['n']) -> Float['m']", 'nothing binds the size "m"'),
        ("(x: Float['2 * n']) -> Float", 'nothing binds the size "n"'),
        ("(x: Float, y: Float['n'] | None) -> Float['n']", 'nothing binds the size "n"'),
        ("(x: Float['?k']) -> Float", "only an output can have a `?` size"),
        ("(x: Float['n']) -> Float[...]", "no input does"),
        ("(x: Float) -> Int", "no required input says which Int"),
        ("(x: Float) -> Tensor.of('to')", "no attribute `to`"),
        ("(x: Float, *, to: int) -> Tensor.of('to')", "must be DType"),
        ("(x: Float, *, n: float) -> Float['n']", "must be int"),
        ("(x: Float['x']) -> Float", "`x` names two things"),
        ("(ctx: Float) -> Float", "reserved"),
        ("(x: Float, *, k: dict) -> Float", "must be annotated as one of"),
        ("(x: Float, *, k: Literal['a'] = 'a') -> Float", "must be annotated as one of"),
        ("(*xs: Float.at_least(-1)) -> Float", "a number of tensors"),
        ("(x: Float, *, k: int = 1.5) -> Float", "must be int, not 1.5"),
        ("(x: Float, **more) -> Float", "`**` is not allowed"),
        ("(x: Float = 1) -> Float", "the only default"),
        ("(x: Float) -> tuple[list[Float], Float]", "only the last output"),
        ("(x: Float['n', ...]) -> Float", "must come first"),
        ("(x: Float['n / 2']) -> Float", "may use only"),
        ("(x: Float['a b']) -> Float", "give each its own string"),
        ("(x: Float['a, b']) -> Float", "give each its own string"),
        ("(x: Float(..., 'n')) -> Float", "square brackets: Float[..., 'n']"),
        ("(x: Float) -> (Float, Float)", "tuple[X, Y]"),
        ("(x: Float) -> [Float]", "list[X]"),
        ("(x: np.ndarray) -> Float", "`x` needs a tensor type"),
        ("(x: Float[-1]) -> Float", "is negative"),
        ("(x: Float32 | Float64) -> Float", "use a family"),
        ("(x: Complex64['n']) -> Float32", "does not pass complex tensors"),
        ("(x: Float) -> np.complex64", "does not pass complex tensors"),
        ("(x: list[Float]) -> Float32", "does not pass sequences"),
        ("(x: dict[str, Float]) -> Float32", "does not pass maps"),
        ("(x: Sparse) -> Float32", "does not pass sparse tensors"),
    ],
)
def test_a_bad_signature_is_refused_at_definition(op, signature, message):
    with pytest.raises(SignatureError, match=re.escape(message)):
        define(op, signature)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["a", "b"]}, "must be 1 identifiers"),
        ({"inplace": "z"}, "needs one of: x, i"),
        ({"alias": "i"}, "needs one element type"),
        ({"version": 0}, "from 1 to 1000"),
    ],
)
def test_bad_options_are_refused(op, options, message):
    with pytest.raises(SignatureError, match=message):
        define(op, "(x: Float, i: Int) -> Float", **options)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4), (3,)], '`y` has shape (3,), which does not fit Float[..., "n"] with n = 4'),
        ([(2, 4), (3, 4)], "its `...` must broadcast with (2,)"),
        ([(), (4,)], "`x` has shape ()"),
        ([(1,), (1,)], "negative"),
    ],
)
def test_shapes_are_checked_on_every_call(op, shapes, message):
    @op()
    def Trim(x: Float[..., "n"], y: Float[..., "n"]) -> Float[..., "n - 2"]:
        return (x + y)[..., 2:]

    Trim(random_floats(2, 4), random_floats(4))
    with pytest.raises(SignatureError, match=re.escape(message)):
        Trim(*(random_floats(*shape) for shape in shapes))


def test_a_kernel_must_fit_the_signature(op):
    @op()
    def Dot(
        x: Float32["b", "n"], y: Float32["n"], *, k: int = 1
    ) -> tuple[Float32["b"], Int64[()]]: ...

    for kernel, message in [
        (lambda x, y: 0, "must be (x, y, out0, *, k, b, n, ctx)"),
        (lambda y, x, out0: 0, "`y` is at the position of `x`"),
        (lambda x, y, out0, *, kk: 0, "nothing named `kk`"),
        (lambda x, y, out0, *, state: 0, "give `setup=`"),
        (lambda x, y, out0: 0.5, "it returns float for `out1`"),
        (lambda x, y, out0: None, "it returns nothing; `return` the value of `out1`"),
    ]:
        with pytest.raises(ortlab.OrtlabError, match=re.escape(message)):
            Dot.kernel(kernel)
    for over, message in (("b", "`out1` is Int64[()]"), ("z", 'any of: "b", "n"')):
        with pytest.raises(SignatureError, match=re.escape(message)):
            Dot.native("KERNEL {}", over=over)
    with pytest.raises(SignatureError, match="`setup` takes `z`"):
        Dot.native("KERNEL {}", setup=lambda z: z)
    assert not Dot.kernels
