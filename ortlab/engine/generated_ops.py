"""Defining ops for the nodes that `ortlab.torch.export_model` generates."""

import onnx

from ortlab.engine.torch_allowlist import GENERATED_DOMAIN, validate_operator_name
from ortlab.errors import ModelError
from ortlab.graph import walk_nodes


def define_generated_ops(proto: onnx.ModelProto) -> None:
    """Validate the model's generated nodes and define their ops. Only these import PyTorch."""
    importers = proto, *proto.functions
    if all(entry.domain != GENERATED_DOMAIN for item in importers for entry in item.opset_import):
        return
    nodes = [node for node in walk_nodes(proto) if node.domain == GENERATED_DOMAIN]
    for node in nodes:
        validate_operator_name(node.op_type)
    for node in nodes:
        try:
            from ortlab.engine import torch_operators
        except ImportError as error:
            raise ModelError(
                f"Node {node.name!r:.80} calls {node.op_type}, which needs PyTorch: {error}"
            ) from error
        torch_operators.define_operator(node.op_type)
        torch_operators.validate_node(node)
