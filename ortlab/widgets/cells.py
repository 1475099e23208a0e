"""The source of the cell that a view inserts for some nodes."""

from collections.abc import Sequence

from ortlab import registry
from ortlab.compiler import FUSED_DOMAIN
from ortlab.engine.fused_ops import define_fused_ops
from ortlab.errors import OrtlabError
from ortlab.graph import LoadedModel, get_subgraphs, walk_nodes
from ortlab.transforms.region import Region


def find_extractable_nodes(source: LoadedModel) -> set[str]:
    """The names of all nodes but control flow, and the ops that the user has already written."""
    return {
        node.name
        for node in walk_nodes(source.proto)
        if not any(get_subgraphs(node))
        and (node.domain == FUSED_DOMAIN or not registry.find_definition(node.domain, node.op_type))
    }


def generate_node_cell(source: LoadedModel, names: Sequence[str]) -> str:
    """The kernel of a fused node, or else a new op for the named nodes."""
    from ortlab.transforms.extract.cell import generate_cell

    nodes = [node for node in walk_nodes(source.proto) if node.name in names]
    if len(nodes) == 1 and nodes[0].domain == FUSED_DOMAIN:
        return generate_kernel_cell(source, nodes[0].op_type)
    return generate_cell(source, Region.from_nodes(source.proto, names))


def generate_kernel_cell(source: LoadedModel, op_type: str) -> str:
    """The kernel of the fused op `op_type`. Running the cell swaps it into live sessions."""
    from ortlab.transforms.fusion.authoring import create_kernel_cell

    define_fused_ops(source)  # A model that has only been shown has not defined them.
    if (definition := registry.find_definition(FUSED_DOMAIN, op_type)) is None:
        raise OrtlabError(f"The fused group {op_type!r:.80} has no kernel: it runs unfused.")
    return create_kernel_cell(definition)
