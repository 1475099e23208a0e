"""Model I/O, graph indices, type inference and function inlining."""

from ortlab.graph.external_data import is_external
from ortlab.graph.message_formatting import describe_node
from ortlab.graph.source import LoadedModel, ModelLike, read_model
from ortlab.graph.traversal import (
    Body,
    get_consumed_names,
    get_initializers,
    get_output_names,
    get_subgraphs,
    walk_graphs,
    walk_nodes,
    walk_tensors,
)
from ortlab.graph.validation import validate_structure
from ortlab.graph.weights import densify_weight, get_weight_type, load, read_weight

__all__ = [
    "Body",
    "LoadedModel",
    "ModelLike",
    "densify_weight",
    "describe_node",
    "get_consumed_names",
    "get_initializers",
    "get_output_names",
    "get_subgraphs",
    "get_weight_type",
    "is_external",
    "load",
    "read_model",
    "read_weight",
    "validate_structure",
    "walk_graphs",
    "walk_nodes",
    "walk_tensors",
]
