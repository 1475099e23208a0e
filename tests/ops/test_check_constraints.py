"""`Op.check` varies what it can when the reference rejects most generated cases."""

import numpy as np
import pytest

import ortlab
from ortlab import Float, Float32, Int64
from tests.ops.support import random_floats

SHAPES = np.array([[8, 8], [4, 4], [20, 2]])
DOUBLE = "KERNEL { for (int i = 0; i < s * d; i++) out[i] = 2 * value[i]; }"


@pytest.fixture
def levels(op):
    @op()
    def Levels(value: Float[..., "s", "d"], shapes: Int64["l", 2]) -> Float[..., "s", "d"]:
        if shapes.prod(1).sum() != value.shape[-2] or len(shapes) < 3 or shapes.max() < 20:
            raise ValueError("the areas in shapes must sum to s")
        return value * 2

    return Levels


@pytest.mark.parametrize(
    "expression",
    [
        "i % d < d / 8 * 8 ? 2 * value[i] : 0",
        "d == 1 ? 0 : 2 * value[i]",
        "2 * (float)value[i]",
        "isnan(value[i]) ? 0 : 2 * value[i]",
        "2 * ((const T *)ctx->inputs[0].data)[i]",
    ],
    ids=["remainder", "size 1", "float64", "NaN", "loop dimensions"],
)
def test_an_incorrect_kernel_fails_despite_the_constraint(levels, expression):
    levels.native(DOUBLE.replace("2 * value[i]", expression))
    with pytest.raises(ortlab.CheckError, match="but numpy gives"):
        levels.check(random_floats(120, 32), SHAPES)


def test_a_pass_names_the_unvaried_dimensions(levels, capsys):
    levels.native(DOUBLE)
    levels.check(random_floats(120, 32), SHAPES)
    assert capsys.readouterr().out == "Levels: c agrees with numpy; could not vary `s`, `l`\n"


def test_a_constrained_input_is_resampled_along_its_own_dimension(op):
    @op()
    def Lengths(data: Float32["n"], offsets: Int64["k"]) -> Int64["k - 1"]:
        if offsets[0] != 0 or offsets[-1] != len(data):
            raise ValueError("offsets must span data")
        return np.diff(offsets)

    Lengths.native(
        "KERNEL { for (int i = 0; i < k - 1; i++) out[i] = i < 40 ? offsets[i + 1] - offsets[i] : 0; }"
    )
    with pytest.raises(ortlab.CheckError, match="but numpy gives"):
        Lengths.check(random_floats(1000), np.arange(0, 1001, 100))


def test_without_example_inputs_an_accepted_case_is_varied(op):
    @op()
    def Paired(x: Float32["n", "d"], y: Float32["m"]) -> Float32["n", "d"]:
        return x + y.reshape(len(x), 1)

    Paired.native(
        "KERNEL { for (int i = 0; i < n * d; i++) out[i] = x[i] + (d > 8 ? 0 : y[i / d]); }"
    )
    with pytest.raises(ortlab.CheckError, match="but numpy gives"):
        Paired.check()


def test_an_example_of_unknown_rank_is_reported_as_unvaried(op, capsys):
    @op()
    def Negate(x: Float32) -> Float32:
        return -x

    Negate.check(random_floats(3, 4))
    assert capsys.readouterr().out.endswith("; could not vary `x.shape`\n")


def test_large_constant_dimensions_are_checked(op):
    @op()
    def First(x: ortlab.Bool[2049, 1024]) -> ortlab.Bool[()]:
        return x[0, 0]

    First.native("KERNEL { *out = !x[0]; }")
    with pytest.raises(ortlab.CheckError, match="but numpy gives"):
        First.check()
