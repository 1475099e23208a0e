"""Random graphs, fused, against unfused ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ortlab
from tests.fusion.support import assert_close, fuse_all, get_fused_op_types, run_unmodified

# Two inputs may have the same size under different names, or one of them may broadcast.
SHAPES = [
    ("a", "b", "n"),
    ("a", "b", "n"),
    ("b", "n"),
    ("n",),
    ("a", 1, "n"),
    ("a", "b", 1),
    (1, "b", 1),
    ("a", "b", "m"),
    ("c", "b", "n"),
]
SIZES = [
    {"a": 2, "b": 3, "n": 37, "m": 37, "c": 2},
    {"a": 3, "b": 50, "n": 5, "m": 1, "c": 1},
    {"a": 1, "b": 1, "n": 1, "m": 4, "c": 3},
    {"a": 0, "b": 2, "n": 8, "m": 8, "c": 1},
]
# Continuous functions only, so that a rounding error cannot change a result much.
FLOAT_UNARY = [
    "Abs",
    "Neg",
    "Relu",
    "Sigmoid",
    "Tanh",
    "Sin",
    "Erf",
    "Softsign",
    "Elu",
    "LeakyRelu",
    "Softplus",
    "HardSwish",
    "Softmax",
]
FLOAT_BINARY = ["Add", "Sub", "Mul", "Min", "Max", "Sum", "Mean"]
INT_BINARY = ["Add", "Sub", "Mul", "Min", "Max", "BitwiseAnd", "BitwiseXor"]


class GraphBuilder:
    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.code = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.nodes, self.weights = [], []
        self.inputs = {f"x{i}": self.choose(SHAPES[:2] if i == 0 else SHAPES) for i in range(3)}
        self.tensors = list(self.inputs)

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def choose_operand(self):
        return self.choose(self.tensors[-2:] if self.random.random() < 0.6 else self.tensors)

    def add_constant(self, value, dtype=None):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.array(value, dtype or self.dtype), name))
        return name

    def add_op(self, op_type, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_float_op(self, x, y):
        reduction = self.choose(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
        axes = self.choose([[2], [1, 2], [1]])

        def add_scalar():
            return self.add_constant(self.random.normal())

        def add_exponent():
            return self.add_constant(self.choose([2, 3, 4]))

        def add_positive():
            return self.add_op("Add", self.add_op("Abs", y), self.add_constant(1))

        def add_reduction(name, reduced_axes):
            return self.add_op(reduction, name, self.add_constant(reduced_axes, "i8"))

        return self.choose([
            lambda: self.add_op(self.choose(FLOAT_UNARY), x),
            lambda: self.add_op(self.choose(FLOAT_BINARY), x, y),
            lambda: self.add_op(self.choose(FLOAT_BINARY[:3]), x, add_scalar()),
            lambda: self.add_op("Div", x, add_positive()),
            lambda: self.add_op("Clip", x, self.add_constant(-0.5), self.add_constant(1.5)),
            lambda: self.add_op("Pow", self.add_op("Tanh", x), add_exponent()),
            lambda: self.add_op("Where", self.add_op("Less", "x0", "x1"), x, y),
            lambda: self.add_op("Sub", y, add_reduction(x, [-1])),
            lambda: add_reduction(self.add_op("Add", x, "x0"), axes),
            lambda: self.add_op("CumSum", self.add_op("Tanh", x), self.add_constant(-1, "i8")),
        ])()  # fmt: skip

    def add_integer_op(self, x, y):
        divisor = self.add_constant(self.choose([3, 7] if self.dtype.kind == "u" else [-5, -2, 3]))
        narrow = helper.np_dtype_to_tensor_dtype(np.dtype(self.choose(["i1", "u1", "i2", "?"])))
        return self.choose([
            lambda: self.add_op(self.choose(INT_BINARY), x, y),
            lambda: self.add_op(self.choose(INT_BINARY), x, y),
            lambda: self.add_op("Div", x, divisor),
            lambda: self.add_op("Mod", x, divisor),
            lambda: self.add_op("BitwiseNot", x),
            lambda: self.add_op("Cast", self.add_op("Cast", x, to=narrow), to=self.code),
            lambda: self.add_op("Where", self.add_op("Greater", x, y), y, x),
        ])()  # fmt: skip

    def build_model(self):
        add_op = self.add_float_op if self.dtype.kind == "f" else self.add_integer_op
        for _ in range(self.random.integers(3, 9)):
            self.tensors.append(add_op(self.choose_operand(), self.choose_operand()))
        consumed = {name for node in self.nodes for name in node.input}
        outputs = [
            name for name in self.tensors[3:] if name not in consumed or self.random.random() < 0.2
        ]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [
                helper.make_tensor_value_info(name, self.code, dims)
                for name, dims in self.inputs.items()
            ],
            [helper.make_tensor_value_info(name, self.code, None) for name in outputs],
            self.weights,
        )
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])

    def generate_feeds(self, sizes):
        def generate_array(shape):
            if self.dtype.kind == "f":
                return self.random.standard_normal(shape).astype(self.dtype)
            limits = np.iinfo(self.dtype)
            return self.random.integers(limits.min, limits.max, shape, self.dtype, endpoint=True)

        return {
            name: generate_array([sizes.get(dim, dim) for dim in dims])
            for name, dims in self.inputs.items()
        }


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [
        *((seed, "f4") for seed in range(24)),
        *((seed, dtype) for seed in range(3) for dtype in ("i4", "i8", "u1")),
    ],
)
def test_a_fused_graph_matches_the_unfused_graph(seed, dtype):
    builder = GraphBuilder(seed, dtype)
    model = builder.build_model()
    fused = fuse_all(model)
    assert get_fused_op_types(fused)
    session = ortlab.Session(onnx.load_from_string(fused.SerializeToString()))
    for sizes in SIZES:
        feeds = builder.generate_feeds(sizes)
        before = {name: array.copy() for name, array in feeds.items()}
        expected = run_unmodified(model, feeds)
        assert_close(session.run(None, feeds), expected, rtol=1e-4, atol=1e-4)
        assert_close(run_unmodified(fused, feeds), expected, rtol=0, atol=0)
        assert_close(feeds.values(), before.values(), rtol=0, atol=0)
