"""Traverses a model, including control-flow subgraphs and local functions."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx

Weight = onnx.TensorProto | onnx.SparseTensorProto
Body = onnx.GraphProto | onnx.FunctionProto

RANDOM_OPS = {"Bernoulli", "Dropout", "Multinomial"}
RANDOM_OPS |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def get_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph attributes of `node`, such as the branches of an If. Not recursive."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def walk_graphs(body: Body) -> Iterator[Body]:
    """Yield `body` and its nested subgraphs, in preorder."""
    yield body
    for node in body.node:
        for graph in get_subgraphs(node):
            yield from walk_graphs(graph)


def walk_body_nodes(body: Body) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `body` and of its nested subgraphs."""
    return (node for graph in walk_graphs(body) for node in graph.node)


def walk_bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, the local functions, and their nested subgraphs."""
    for body in (model.graph, *model.functions):
        yield from walk_graphs(body)


def walk_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the main graph, the local functions, and their nested subgraphs."""
    return (node for body in walk_bodies(model) for node in body.node)


def walk_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield all initializers, tensor attributes, and the components of sparse tensors."""
    for body in walk_bodies(model):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        else:
            attributes += body.attribute_proto
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("sparse_tensor"):
                sparse.append(attribute.sparse_tensor)
            yield from attribute.tensors
            sparse += attribute.sparse_tensors
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def get_defined_names(body: Body) -> list[str]:
    """Return the inputs, initializers and node outputs of `body`."""
    outputs = (name for node in body.node for name in node.output if name)
    return [*get_inputs_and_initializers(body), *outputs]


def get_inputs_and_initializers(body: Body) -> list[str]:
    """Return the names that `body` defines other than by a node output."""
    if isinstance(body, onnx.FunctionProto):
        return list(body.input)
    names = [value.name for value in body.input]
    return list(dict.fromkeys([*names, *get_initializers(body)]))


def get_initializers(graph: onnx.GraphProto) -> dict[str, Weight]:
    """Return the dense and sparse initializers of `graph`, by name."""
    dense: dict[str, Weight] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def get_constant_initializers(body: Body, ir_version: int) -> dict[str, Weight]:
    """Return the initializers of `body` that feeds cannot override."""
    if isinstance(body, onnx.FunctionProto):
        return {}
    # From IR version 4, an initializer that is also an input is only that input's default.
    inputs = {value.name for value in body.input} if ir_version >= 4 else set()
    return {name: tensor for name, tensor in get_initializers(body).items() if name not in inputs}


def get_output_names(body: Body) -> list[str]:
    if isinstance(body, onnx.FunctionProto):
        return list(body.output)
    return [value.name for value in body.output]


def get_consumed_names(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node`, and the outer-scope tensors that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in get_subgraphs(node):
        defined = set(get_defined_names(graph))
        consumed = [name for inner_node in graph.node for name in get_consumed_names(inner_node)]
        consumed += get_output_names(graph)
        names += [name for name in dict.fromkeys(consumed) if name not in defined]
    return names


def is_foldable(node: onnx.NodeProto) -> bool:
    """Whether `node` can be constant-folded if all its inputs are constants."""
    is_standard = node.domain in ("", "ai.onnx")
    return is_standard and node.op_type not in RANDOM_OPS and not any(get_subgraphs(node))


def remove_items(items: Any, should_remove: Callable[[Any], bool]) -> None:
    """Delete from a repeated field in place, so that the remaining items are not copied."""
    for index in reversed(range(len(items))):
        if should_remove(items[index]):
            del items[index]
