"""Symbolic shapes through computed Reshape targets and ONNX Runtime's own operators."""

import pytest

import ortlab
from ortlab.graph.source import read_model
from ortlab.graph.symbolic_sizes import multiply_extents
from ortlab.transforms.fusion.symbolic_shapes import SymbolicShapeIndex
from tests.fusion.support import get_fused_op_types, make_model, random_normal

PRELUDE = """shape = Shape(x)  zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()  rest = Constant<value_ints=[-1]>()
    b = Gather(shape, zero)  s = Slice(shape, one, two)"""
RESHAPE = "target = Concat<axis=0>({})  y = Reshape(x, target)"


def get_extents(nodes):
    model = make_model(f"{PRELUDE} {nodes}", {"x": "float[b,s,6]", "n": "int64[1]"}, {})
    (graph,) = SymbolicShapeIndex.from_model(read_model(model))
    return tuple("?" if str(size)[0] == "?" else size for size in graph.get_extents("y"))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (RESHAPE.format("b, s, two, rest"), ("b", "s", 2, 3)),
        (RESHAPE.format("zero, rest, two"), ("b", multiply_extents(["s", 3]), 2)),
        ("m = Mul(s, b)" + RESHAPE.format("m, rest"), (multiply_extents("bs"), 6)),
        (RESHAPE.format("n, s, rest"), ("?", "s", "?")),
        ("m = Add(s, b)" + RESHAPE.format("m, rest"), ("?", "?")),
        ("m = Div(s, two)" + RESHAPE.format("b, m, rest"), ("b", "?", "?")),
        (
            """raw = Concat<axis=0>(s, rest, s, rest)  is_kept = Equal(raw, rest)
            target = Where(is_kept, one, raw)  y = Expand(x, target)""",
            ("s", "b", "s", 6),
        ),
    ],
)
def test_only_proven_sizes_keep_their_symbols(nodes, expected):
    assert get_extents(nodes) == expected


@pytest.mark.parametrize("op_type", ["SimplifiedLayerNormalization", "com.microsoft.FastGelu"])
def test_a_chain_fuses_after_a_contrib_op(op_type):
    nodes = f"n = {op_type}(x, w)  s = Sin(n)  p = Mul(s, s)  y = Add(p, n)"
    model = make_model(nodes, {"x": "float[b,576]"}, {"w": random_normal(576)})
    assert get_fused_op_types(ortlab.fuse(model)) == [["Sin", "Mul", "Add"]]
