"""`fuse` and `extract`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

import onnx

from ortlab.console import print_output
from ortlab.engine.progress import is_in_notebook
from ortlab.graph import ModelLike, read_model
from ortlab.graph.saving import OutputPath
from ortlab.transforms.region import Region


@overload
def fuse(
    model: ModelLike,
    feeds: Mapping[str, Any] | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    *,
    save_to: None = None,
) -> onnx.ModelProto: ...
@overload
def fuse(
    model: ModelLike,
    feeds: Mapping[str, Any] | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    *,
    save_to: OutputPath,
) -> Path: ...
def fuse(
    model: ModelLike,
    feeds: Mapping[str, Any] | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    *,
    save_to: OutputPath | None = None,
) -> onnx.ModelProto | Path:
    """Replace attention, matrix products, convolutions and elementwise chains with compiled ops.

    Displays a report of the groups, and of why other nodes were not fused.

    Args:
        model: The model. It is not modified.
        feeds: Example inputs by name. With them, each group is validated and timed on its real
            inputs, and is kept only if it is correct and the model is faster. Without them,
            only groups that are known to be faster are fused.
        precision: "bfloat16" permits matrix products and convolutions to round their operands
            to bfloat16, on a CPU that has the instructions. The report then gives the error
            of each output on `feeds`.
        save_to: A path to write the result to, with its large weights in `save_to` + ".data".
            External weights are then copied from file to file, and never loaded.

    Returns:
        A new model with embedded weights, or the path `save_to`. It runs fused in an
        `ortlab.Session`, and unfused in unmodified ONNX Runtime.

    Raises:
        ModelError: The model cannot be read or saved, or cannot run on `feeds`.
        OrtlabError: `precision` is unknown.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
        ...     "{ s = Sin(x)  p = Mul(s, s)  y = Add(x, p) }"
        ... )
        >>> fused = ortlab.fuse(model)
    """
    from ortlab.transforms.fusion.fuse import fuse_model

    report = fuse_model(model, feeds, save_to, precision)
    if is_in_notebook():
        from IPython.display import display

        display(report)
    else:
        print_output(report)
    return report.model


def extract(model: ModelLike, region: Region) -> str:
    """Generate a notebook cell that defines a region of a model as an op.

    The cell has the op's signature, a NumPy reference and, if one loop nest can compute the
    region, a compiled kernel. It ends with the calls that put the op into the model. The op's
    inputs are the region's inputs, followed by its weights.

    Args:
        model: The model. It is not modified.
        region: The subgraph to extract.

    Returns:
        The Python source of the cell.

    Raises:
        ModelError: The model cannot be read, or `region` is not part of it.

    Example:
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y)'
        ...     "{ s = Sigmoid(x)  y = Mul(x, s) }"
        ... )
        >>> print(ortlab.extract(model, ortlab.Region(["x"], ["y"])))
    """
    from ortlab.transforms.extract.cell import generate_cell

    return generate_cell(read_model(model), region)
