"""Running a model, or one node, in ONNX Runtime."""

from ortlab.binding import BatchRecorder, SessionOverrides
from ortlab.engine.missing_ops import find_unimplemented
from ortlab.engine.runner import Runner

__all__ = ["BatchRecorder", "Runner", "SessionOverrides", "find_unimplemented"]
