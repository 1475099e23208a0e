"""Generates the op of an attention group."""

from dataclasses import dataclass

from onnx import FunctionProto

from ortlab import Bool, Float32
from ortlab.compiler.frontend.onnx.chain import Chain, Operand
from ortlab.compiler.frontend.onnx.template import GeneratedOp, Precision, Template
from ortlab.schema.tensors import TensorType

OPERAND_ROLE = "mask"

_SOURCE = """\
import ortlab
from ortlab.ops.fused.attention.kernel import attend, count_query_blocks, normalize_rows
from ortlab.ops.fused.attention.kernel import count_visible_keys, limit_keys
from ortlab.ops.fused.matmul.kernel import split_evenly


def pack(matrix):
    return ortlab.pack_matrix(matrix, "{precision}")


{chain}

def exponentiate(row, offset, i, start, operands):
{rows}    if offset is None:
        peak = np.float32(-np.inf)
        for j in range(len(row)):
            peak = max(peak, adjust_score({elements}))
        return peak
    total = np.float32(0)
    for j in range(len(row)):
        weight = np.exp2((adjust_score({elements}) - offset) * math.log2(math.e))
        row[j] = weight
        total += weight
    return total


def attend_block(index, sizes, scale, q, k, v, out{parameters}):
    block_count, head_count, group_size = sizes
    batch, head = divmod(index // block_count, head_count)
    all_queries = {q}[batch, head]
    top, bottom = split_evenly(index % block_count, block_count, len(all_queries), 6)
    all_keys, all_values = {k}, {v}
    key_head = batch % all_keys.shape[0], head // group_size % all_keys.shape[1]
    keys, values = all_keys[key_head], all_values[key_head]
    queries = np.empty((bottom - top, keys.shape[1]), np.float32)
    for i in range(len(queries)):
        query, scaled = all_queries[top + i], queries[i]
        for j in range(len(scaled)):
            scaled[j] = query[j] * scale
    key_counts = np.full(len(queries), len(keys))
{limit}    operands = (top,{operands})
    rows = np.empty((len(queries), values.shape[1]), np.float32)
    totals = attend(queries, keys, values, rows, key_counts, pack, exponentiate, operands)
    normalize_rows(rows, totals, values, {out}[batch, head, top:bottom], {zeroes_nan})


def fused({inputs}, out, *, ctx, {keywords}):
    block_count = count_query_blocks({b} * {h}, s)
    sizes, scale = (block_count, {h}, g), {scale}
{visible}    arguments = sizes, scale, {tensors}
    ctx.parallel_for(attend_block, {b} * {h} * block_count, args=arguments)
"""
_HEAD_INDEX = "[batch % {0}.shape[0], head % {0}.shape[1]]"
_VISIBLE = """\
    mask = {0}
    shape = mask.shape[0], mask.shape[1], mask.shape[2]
    visible = count_visible_keys(mask.reshape(shape[0] * shape[1] * shape[2], t)).reshape(shape)
"""
_LIMIT = f"""\
    counts = visible{_HEAD_INDEX.format("visible")}
    limit_keys(key_counts, counts, top, queries, keys, values)
"""


@dataclass(frozen=True)
class Scale:
    """An input of one element, by which the scores are multiplied or divided."""

    rank: int
    is_divisor: bool


@dataclass(frozen=True)
class AttentionTemplate(Template):
    """`softmax(scores(q * scales @ k.mT)) @ v`, for tensors of 2 to 4 axes.

    Transposing `q`, `k`, `v` and `out` by their `permutations` gives the axes batch, head, token
    and channel, or the last of these. `group_size` consecutive heads share a key and a value.
    """

    kind = "attention"

    permutations: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    group_size: int
    scales: tuple[Scale, ...]
    scores: Chain
    adds_mask: bool  # Whether `scores` only adds one operand, which has an entry for each key.
    zeroes_nan: bool  # Whether NaN weights are replaced with 0.

    def generate_op(self, function: FunctionProto, precision: Precision) -> GeneratedOp:
        rank, orders = len(self.permutations[0]), self.permutations
        is_valid = all(sorted(order) == [*range(rank)] for order in orders)
        if not (is_valid and 2 <= rank <= 4 and self.group_size > 0):
            raise ValueError(f"invalid layout {orders}")
        leading = ["b", "h"][4 - rank :]
        key_leading = ["kb", "h // g" if self.group_size > 1 else "kh"][4 - rank :]
        broadcasts = {
            own: dim for own, dim in zip(key_leading, leading, strict=True) if "/" not in own
        }
        dims = [*leading, "s", "d"], [*key_leading, "t", "d"], [*key_leading, "t", "e"]
        types = list(map(_get_stored_type, [*dims, [*leading, "s", "e"]], orders))
        inputs, scale = dict(zip("qkv", types, strict=False)), "np.float32(1)"
        for index, item in enumerate(self.scales):
            inputs[f"scale{index}"] = Float32[(1,) * min(item.rank, rank)]
            scale += f" {'*/'[item.is_divisor]} scale{index}{'[0]' * min(item.rank, rank)}"
        operands = self.scores.get_operands(OPERAND_ROLE)
        for name, operand in operands.items():
            inputs[name] = _get_operand_type(name, operand, [*leading, "s"], broadcasts)
        views = [_format_view(*pair) for pair in zip(("q", "k", "v", "out"), orders, strict=True)]
        masks = [_format_4d(name, len(item.full_axes)) for name, item in operands.items()]
        rows, elements = _format_operand_rows(operands)
        source = _SOURCE.format(
            **dict(zip(("q", "k", "v", "out"), views, strict=True)),
            precision=precision,
            chain=self.scores.generate_function("adjust_score", OPERAND_ROLE, function),
            rows=rows,
            elements=", ".join(["row[j]", *elements]),
            parameters="".join(f", {name}" for name in [*operands, *["visible"] * self.adds_mask]),
            limit=_LIMIT * self.adds_mask,
            operands=",".join(f" {name}{_HEAD_INDEX.format(name)}" for name in operands),
            zeroes_nan=self.zeroes_nan,
            inputs=", ".join(sorted(inputs, key=list(function.input).index)),
            keywords=", ".join([*leading, "s", "t", "g"]),
            b="b" if rank > 3 else 1,
            h="h" if rank > 2 else 1,
            scale=scale,
            visible=_VISIBLE.format(masks[0]) if self.adds_mask else "",
            tensors=", ".join(["q, k, v, out", *masks, *["visible"] * self.adds_mask]),
        )
        return GeneratedOp(inputs, {"out": types[3]}, source, {"g": self.group_size}, broadcasts)


def _get_stored_type(dims: list[str], permutation: tuple[int, ...]) -> TensorType:
    return Float32[tuple(dims[permutation.index(axis)] for axis in range(len(dims)))]


def _get_operand_type(
    name: str, operand: Operand, row_dims: list[str], broadcasts: dict[str, str]
) -> TensorType:
    """Each axis but the last broadcasts at run time, since models rarely declare a mask's shape."""
    rank = len(operand.full_axes)
    own_dims = {f"{name}_{dim}": dim for dim in row_dims[len(row_dims) + 1 - rank :]}
    broadcasts |= own_dims
    dims = [*own_dims, *("t" if is_full else 1 for is_full in operand.full_axes[-1:])]
    return (Bool if operand.is_bool else Float32)[tuple(dims)]


def _format_view(name: str, permutation: tuple[int, ...]) -> str:
    if list(permutation) != sorted(permutation):
        name = f"{name}.transpose{permutation}"
    return _format_4d(name, len(permutation))


def _format_4d(source: str, rank: int) -> str:
    if not rank:
        return f"np.full((1, 1, 1, 1), {source})"
    return f"{source}[{', '.join(['None'] * (4 - rank))}]" if rank < 4 else source


def _format_operand_rows(operands: dict[str, Operand]) -> tuple[str, list[str]]:
    """Return statements that select each operand's row, and the source of its element `j`."""
    rows, elements = "", []
    for index, (name, operand) in enumerate(operands.items(), 1):
        has_keys = any(operand.full_axes[-1:])
        row = f"min(operands[0] + i, len(operands[{index}]) - 1)"
        rows += f"    {name} = operands[{index}][{row}, {'start:' if has_keys else 0}]\n"
        elements.append(name + "[j]" * has_keys)
    return rows, elements


TEMPLATE_CLASS = AttentionTemplate
