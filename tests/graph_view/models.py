"""Generated models for the graph view."""

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS = 16, 2
NODES_PER_LAYER = 50


def make_transformer(layers, scoped=True, shared_mask=True):
    """A runnable encoder as an exporter writes it, including shape computations."""
    nodes, weights = [], []
    rng = np.random.default_rng(0)

    def add_node(scope, op, *inputs, **attributes):
        name = f"/{scope}/{op}_{len(nodes) % NODES_PER_LAYER}" if scoped else f"n{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [f"{name}_output_0"], name, **attributes))
        return nodes[-1].output[0]

    def add_constant(value, dtype):
        weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(weights)}"))
        return weights[-1].name

    def add_weight(*shape):
        return add_constant(rng.normal(0, 0.2, shape), np.float32)

    two, eps, one, half = (add_constant(value, np.float32) for value in (2, 1e-5, 1, 0.5))
    first, split, merged = (add_constant(v, np.int64) for v in ([0, 1], [HEADS, -1], [WIDTH]))

    def add_linear(scope, x, rows=WIDTH, columns=WIDTH):
        return add_node(
            scope,
            "Add",
            add_node(scope, "MatMul", x, add_weight(rows, columns)),
            add_weight(columns),
        )

    def add_layer_norm(scope, x):
        centered = add_node(scope, "Sub", x, add_node(scope, "ReduceMean", x, axes=[-1]))
        variance = add_node(scope, "ReduceMean", add_node(scope, "Pow", centered, two), axes=[-1])
        y = add_node(
            scope, "Div", centered, add_node(scope, "Sqrt", add_node(scope, "Add", variance, eps))
        )
        return add_node(
            scope, "Add", add_node(scope, "Mul", y, add_weight(WIDTH)), add_weight(WIDTH)
        )

    x = "x"
    for layer in range(layers):
        attention, mlp = f"layer.{layer}/attention", f"layer.{layer}/mlp"
        sizes = add_node(attention, "Gather", add_node(attention, "Shape", x), first)
        shape = add_node(attention, "Concat", sizes, split, axis=0)
        q, k, v = (
            add_node(
                attention,
                "Transpose",
                add_node(attention, "Reshape", add_linear(f"{attention}/{part}", x), shape),
                perm=perm,
            )
            for part, perm in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = add_node(
            attention, "Add", add_node(attention, "MatMul", q, k), "mask" if shared_mask else one
        )
        context = add_node(attention, "MatMul", add_node(attention, "Softmax", scores), v)
        context = add_node(attention, "Transpose", context, perm=[0, 2, 1, 3])
        context = add_node(
            attention, "Reshape", context, add_node(attention, "Concat", sizes, merged, axis=0)
        )
        x = add_layer_norm(f"{attention}/norm", add_node(attention, "Add", x, context))
        y = add_node(mlp, "MatMul", x, add_weight(WIDTH, 2 * WIDTH))
        y = add_node(
            mlp,
            "Mul",
            add_node(mlp, "Mul", y, add_node(mlp, "Add", add_node(mlp, "Erf", y), one)),
            half,
        )
        y = add_linear(mlp, y, rows=2 * WIDTH)
        x = add_layer_norm(f"{mlp}/norm", add_node(mlp, "Add", x, y))
        x = add_node(mlp, "Relu", x)
    assert len(nodes) == layers * NODES_PER_LAYER
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "tokens", WIDTH])]
    if shared_mask:
        inputs.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, ["tokens"]))
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, None)
    return make_model(helper.make_graph(nodes, "transformer", inputs, [output], weights))


def make_model(graph, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, **options)


def make_model_from_nodes(*nodes, inputs=("x",), outputs=("y",)):
    """A model of nodes that are each (name, op type, inputs, outputs), which may be invalid."""

    def make_value_infos(names):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3]) for name in names]

    protos = [
        helper.make_node(op, node_inputs, node_outputs, name)
        for name, op, node_inputs, node_outputs in nodes
    ]
    return make_model(
        helper.make_graph(protos, "wired", make_value_infos(inputs), make_value_infos(outputs))
    )


def make_invalid_model():
    return make_model_from_nodes(
        ("first", "Add", ["x", "back"], ["a"]),
        ("twin", "Relu", ["a"], ["b"]),
        ("twin", "Neg", ["b"], ["back"]),
        ("last", "Add", ["b", "ghost"], ["y"]),
    )


def make_nested_model():
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "local": 1]>
        nested (float[2, 3] x, bool flag, int64 count) => (float[2, 3] y) {
            [call] a = local.Swish(x)
            [choose] b = If(flag) <
                then_branch = yes () => (float[2, 3] t) { [up] t = Exp(a) },
                else_branch = no () => (float[2, 3] e) { [down] e = Sub(x, a) }
            >
            [repeat] y = Loop(count, "", b) <
                body = step (int64 i, bool go, float[2, 3] s) => (bool on, float[2, 3] next) {
                    [keep] on = Identity(go)
                    [again] u = local.Swish(s)
                    [gain] next = Add(u, x)
                }
            >
        }
        <domain: "local", opset_import: ["": 17]>
        Swish (v) => (w) {
            [gate] g = Sigmoid(v)
            [product] w = Mul(v, g)
        }
    """)


def make_random_dag(seed, count, window, scopes=4):
    """Nodes that each consume two of the previous `window` nodes, in nested scopes."""
    rng = np.random.default_rng(seed)
    nodes = []
    for index in range(count):
        producers = rng.integers(max(0, index - window), max(index, 1), 2)
        path = f"/s{index * scopes // count}/t{rng.integers(2)}/" if scopes else ""
        op = str(rng.choice(["Add", "Mul", "Max"]))
        nodes.append(
            (f"{path}n{index}", op, [f"t{e}" if index else "x" for e in producers], [f"t{index}"])
        )
    return make_model_from_nodes(*nodes, outputs=[f"t{count - 1}"])
