"""`torch.onnx.export`, with a custom node for each operator that it cannot translate."""

import functools
import os
from typing import Any

import torch

from ortlab.api.session import Session
from ortlab.errors import CheckError, ExportError, ModelError
from ortlab.torch.lowering import LoweringPlan
from ortlab.torch.report import ExportReport, create_report
from ortlab.torch.verification import verify_outputs


def export_model(
    model: Any, args: Any, path: str | os.PathLike[str], **options: Any
) -> ExportReport:
    """Export a model to ONNX, even if it calls operators that ONNX or ONNX Runtime lacks.

    Such an operator becomes its replacement from `replacing`, or else an op of `ortlab.ops`, a
    decomposition or a generated node that calls PyTorch. The file is written only if the model's
    outputs for `args` match those of eager PyTorch.

    Args:
        model: An `nn.Module` or an `ExportedProgram`.
        args: A tuple of example inputs.
        path: The file to write.
        **options: The options of `torch.onnx.export`, except `dynamo=False`.

    Returns:
        A report that lists each custom op, and whether it can ship without Python.

    Raises:
        ExportError: An operator needs a replacement. The message has a cell to start from.
        CheckError: The outputs differ from those of eager PyTorch.
        ModelError: ONNX Runtime cannot load or run the model.

    Example:
        >>> import tempfile, torch, ortlab.torch
        >>> class Median(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.median()
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = f"{directory}/median.onnx"
        ...     report = ortlab.torch.export_model(Median().eval(), (torch.randn(5),), path)
    """
    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"`path` is where to write the model, not a {type(path).__name__}.")
    if not options.get("dynamo", True):
        raise ExportError("export_model does not support dynamo=False; use torch.onnx.export.")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    kwargs = options.pop("kwargs", None) or {}
    if not kwargs and args and isinstance(args[-1], dict):  # As in `torch.onnx.export`.
        args, kwargs = args[:-1], args[-1]
    options.setdefault("verbose", False)
    export = functools.partial(torch.onnx.export, model, args, None, kwargs=kwargs, **options)
    if isinstance(model, torch.export.ExportedProgram):
        args, kwargs = (args, kwargs) if args or kwargs else model.example_inputs
        model = model.module()
    plan = LoweringPlan(args, kwargs)
    while True:
        program, session = plan.run_export(export), None
        try:
            session = Session(program.model)
            verify_outputs(model, program.exported_program, session, args, kwargs)
            break
        except (ModelError, CheckError):
            # Not at first: the checks are slow, and reject nodes that constant folding removes.
            if not plan.revise_after_failure(has_loaded=session is not None):
                raise
    report = create_report(os.fspath(path), session, plan.generated_calls)
    program.save(
        path,
        include_initializers=options.get("export_params", True),
        keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
        external_data=options.get("external_data", True),
    )
    return report
