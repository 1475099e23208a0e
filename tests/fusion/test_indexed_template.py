"""Groups with index maps and with reductions over inner axes, fused and unfused."""

import numpy as np
import pytest

from tests.fusion.support import (
    assert_close,
    fuse_templates,
    get_fused_op_types,
    make_model,
    random_normal,
    run_compiled,
    run_unmodified,
)

pytestmark = pytest.mark.slow


def make_integers(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


def test_rotary_embedding_with_its_transpose():
    nodes = """t = Transpose<perm=[0,2,1,3]>(x)  a = Mul(t, cos)  low = Slice(t, zero, half, last)
        high = Slice(t, half, end, last)  n = Neg(high)  r = Concat<axis=-1>(n, low)
        b = Mul(r, sin)  y = Add(a, b)"""
    inputs = {"x": "float[b,s,3,16]", "cos": "float[b,1,s,16]", "sin": "float[b,1,s,16]"}
    model = make_model(nodes, inputs, make_integers(zero=[0], half=[8], end=[2**62], last=[-1]))
    fused = fuse_templates(model)
    assert len(fused.graph.node) == 1
    for b, s in (1, 1), (2, 37):
        feeds = {"x": random_normal(b, s, 3, 16), "cos": random_normal(b, 1, s, 16)}
        feeds["sin"] = -feeds["cos"]
        assert_close(run_compiled(fused, feeds), run_unmodified(model, feeds))


def test_a_long_column_sum_stays_accurate():
    model = make_model("y = ReduceMean(x, axes)", {"x": "float[n,130]"}, make_integers(axes=[0]))
    (actual,) = run_compiled(fuse_templates(model), {"x": np.full((200_000, 130), 0.1, "f4")})
    np.testing.assert_allclose(actual, 0.1, 1e-6)


def generate_step(random, name, result, shape):
    """Return the nodes and constants of one random step from `name`, and its result's shape."""
    rank = len(shape)
    axis, shape = int(random.integers(1, rank)), list(shape)
    size, kind = shape[axis], random.integers(8)
    if kind == 0:
        order = [0, *(1 + random.permutation(rank - 1)).tolist()]
        return f"{result} = Transpose<perm={order}>({name})", {}, [shape[i] for i in order]
    if kind == 1 and size > 2:
        start, end, step = [(1, size, 1), (0, -1, 2), (-1, -size - 1, -1)][random.integers(3)]
        shape[axis] = len(range(size)[start:end:step])
        constants = {f"{result}_{i}": [x] for i, x in enumerate((start, end, axis, step))}
        return f"{result} = Slice({name}, {', '.join(constants)})", constants, shape
    if kind == 2 and size % 2 == 0:
        shape[axis] //= 2
        split = f"{result}_a, {result}_b = Split<axis={axis}, num_outputs=2>({name})"
        return f"{split}  {result} = Sub({result}_a, {result}_b)", {}, shape
    if kind == 3:
        shape[axis] *= 2
        return (
            f"{result}_a = Neg({name})  {result} = Concat<axis={axis}>({name}, {result}_a)",
            {},
            shape,
        )
    if kind == 4:
        if size % 2 == 0 and rank < 5:
            shape[axis : axis + 1] = [size // 2, 2]
        elif axis > 1:
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * size]
        return f"{result} = Reshape({name}, {result}_s)", {f"{result}_s": [0, *shape[1:]]}, shape
    if kind == 5:
        op_type = random.choice(["ReduceSum", "ReduceMean", "ReduceL2"])
        reduction = f"{result}_a = {op_type}({name}, {result}_s)"
        return f"{reduction}  {result} = Sub({name}, {result}_a)", {f"{result}_s": [axis]}, shape
    if kind == 6:
        return f"{result} = Softmax<axis={axis}>({name})", {}, shape
    return f"{result} = Tanh({name})", {}, shape


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed):
    random, shape, constants = np.random.default_rng(seed), [5, 4, 6, 3], {}
    feeds, nodes = {"x": random_normal(*shape)}, ["t0 = Transpose<perm=[0,2,1,3]>(x)"]
    shape = [5, 6, 4, 3]
    for step in range(4):
        text, step_constants, shape = generate_step(random, f"t{step}", f"t{step + 1}", shape)
        nodes.append(text)
        constants |= step_constants
    model = make_model("  ".join([*nodes, "y = Abs(t4)"]), feeds, make_integers(**constants))
    fused = fuse_templates(model)
    assert get_fused_op_types(fused)
    for value in (1.0, 1e6, np.nan):
        feeds["x"][-1, 0, 0, 0] = value
        actual, expected = run_compiled(fused, feeds), run_unmodified(model, feeds)
        assert_close(actual, expected, 1e-4, 1e-5 * (1e6 if value > 1 else 1))
