"""Structural validation of models."""

import onnx

from ortlab.graph.validation import ValidationIssue, find_validation_issues


def faults(model: onnx.ModelProto) -> list[ValidationIssue]:
    """List the structural errors of a model: cycles, dangling inputs and duplicate names.

    Args:
        model: The model to validate, including its subgraphs and local functions.

    Returns:
        One item per error, with `kind`, `message`, `nodes` (indices) and `tensor`. At most one
        cycle is reported per graph. The list is empty for a valid structure.

    Example:
        >>> model = onnx.parser.parse_model("g (float x) => (float y) { y = Add(x, z) }")
        >>> import ortlab.models
        >>> [issue.kind for issue in ortlab.models.faults(model)]
        ['opset', 'dangling']
    """
    return find_validation_issues(model)
