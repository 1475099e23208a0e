"""Which of ONNX Runtime's own fusions an edit or a fetched tensor disables."""

from collections import Counter
from dataclasses import dataclass

import onnx

from ortlab.graph import LoadedModel, external_data, walk_nodes, walk_tensors

# The check loads the model twice more.
_MAX_WEIGHT_BYTES = 2**30
# The optimizer adds these around other nodes; they are not fusions.
_CONVERSION_OPS = ("ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost")


@dataclass(frozen=True)
class OpCounts:
    """Node counts by op type, as the model is written and as ONNX Runtime runs it."""

    written: Counter[str]
    optimized: Counter[str]


def is_too_large(source: LoadedModel) -> bool:
    return sum(map(external_data.get_byte_size, walk_tensors(source.proto))) > _MAX_WEIGHT_BYTES


def count_ops(written: onnx.ModelProto, optimized: onnx.ModelProto) -> OpCounts:
    return OpCounts(_count_op_types(written), _count_op_types(optimized))


def _count_op_types(model: onnx.ModelProto) -> Counter[str]:
    return Counter(n.op_type for n in walk_nodes(model) if n.op_type not in _CONVERSION_OPS)


def describe_lost_fusions(before: OpCounts, after: OpCounts) -> str | None:
    """The predicate of a sentence about ONNX Runtime, or None if no fusion is lost."""
    if fused := (before.optimized - before.written) - (after.optimized - after.written):
        return f"no longer makes {_format_counts(fused)}"
    # A fusion such as Conv + BatchNormalization creates no op type, and only removes nodes.
    added_count = after.optimized.total() - before.optimized.total()
    if added_count <= max(after.written.total() - before.written.total(), 0):
        return None
    unfolded = _format_counts(after.optimized - before.optimized)
    return f"folded that work into other nodes, and now runs {added_count} more ({unfolded})"


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
