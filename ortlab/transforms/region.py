"""A subgraph, specified by its boundary tensors."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx

from ortlab.errors import ModelError
from ortlab.graph import dataflow_index, message_formatting, source, topological_sort, traversal
from ortlab.graph.op_schemas import is_standard


@dataclass(frozen=True, init=False)
class Region:
    """The nodes that compute the tensors `outputs` from the tensors `inputs`.

    `Region.from_nodes` builds one from node names, and a graph view's `region` from its selection.

    Args:
        inputs: One or several tensor names. Initializers and constants need not be listed: they
            belong to the region.
        outputs: One or several tensor names.

    Raises:
        ModelError: A name is not a string.

    Example:
        >>> ortlab.Region(["x"], ["/mlp/Mul_output_0"])
        Region(inputs=['x'], outputs=['/mlp/Mul_output_0'])
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __init__(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> None:
        object.__setattr__(self, "inputs", _normalize_names(inputs))
        object.__setattr__(self, "outputs", _normalize_names(outputs))

    def __repr__(self) -> str:
        return f"Region(inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    @classmethod
    def from_nodes(cls, model: source.ModelLike, names: str | Iterable[str]) -> "Region":
        """Create the region that contains exactly the named nodes.

        Args:
            model: A path, bytes, an `onnx.ModelProto`, an `onnx_ir.Model` or a `Session`.
            names: One or several node names, all in the same graph.

        Returns:
            The region, whose outputs are the tensors that are used outside it.

        Raises:
            ModelError: A name is unknown or ambiguous, the nodes are in different graphs, or a
                path between two of them passes through another node.
        """
        locations = {name: list[tuple[traversal.Body, int]]() for name in _normalize_names(names)}
        if not locations:
            raise ModelError("A region needs at least one node.")
        proto = model if isinstance(model, onnx.ModelProto) else source.read_model(model).proto
        for body in traversal.walk_bodies(proto):
            for index, node in enumerate(body.node):
                if node.name in locations:
                    locations[node.name].append((body, index))
        for name, matches in locations.items():
            if len(matches) != 1:
                node_names = (node.name for node in traversal.walk_nodes(proto))
                hint = "" if matches else message_formatting.format_suggestion(name, node_names)
                count = len(matches) or "no"
                raise ModelError(f"The model has {count} nodes named {name!r}.{hint}")
        return make_region([matches[0] for matches in locations.values()], proto.ir_version)


def make_region(locations: Collection[tuple[traversal.Body, int]], ir_version: int) -> Region:
    """Create the region of the nodes at `locations`, each a graph and an index into it."""
    body = next(iter(locations))[0]
    if any(other is not body for other, _ in locations):
        raise ModelError(
            "These nodes are in different graphs, such as a Loop's body and its owner."
        )
    indices = {index for _, index in locations}
    if missing := find_nodes_between(body, indices):
        raise ModelError(
            f"These nodes are no region: a path between them leads through "
            f"{message_formatting.describe_node(body.node[min(missing)])}, which is not among them."
        )
    constants = {name for n in body.node if is_standard(n, "Constant") for name in n.output}
    constants.update(traversal.get_constant_initializers(body, ir_version))
    nodes = [body.node[index] for index in sorted(indices)]
    produced = [name for node in nodes for name in node.output if name and name not in constants]
    consumed = dict.fromkeys(name for node in nodes for name in traversal.get_consumed_names(node))
    others = (node for index, node in enumerate(body.node) if index not in indices)
    used_outside = set(traversal.get_output_names(body)).union(
        *map(traversal.get_consumed_names, others)
    )
    internal = constants.union(produced)
    outputs = [name for name in produced if name in used_outside]
    inputs = [name for name in consumed if name not in internal]
    return Region(inputs, outputs or [name for name in produced if name not in consumed])


def find_nodes_between(body: traversal.Body, indices: Collection[int]) -> set[int]:
    """Return the indices of the other nodes on a path between two nodes of `indices`."""
    dataflow = dataflow_index.DataflowIndex(body.node)
    descendants = set(topological_sort.sort_topologically(indices, dataflow.get_successors))
    return descendants.intersection(dataflow.collect_ancestors(indices)).difference(indices)


def _normalize_names(names: str | Iterable[str]) -> tuple[str, ...]:
    result = (*names,) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    for name in result:
        if not isinstance(name, str):
            raise ModelError(f"A region is given by names, and {name!r:.80} is not one.")
    return result
