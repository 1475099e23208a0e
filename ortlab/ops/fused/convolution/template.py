"""Generates the op of a convolution."""

from dataclasses import dataclass, replace
from typing import Self

from onnx import FunctionProto

from ortlab import Float32
from ortlab.compiler.frontend.onnx.chain import Chain, Operand
from ortlab.compiler.frontend.onnx.template import GeneratedOp, Precision
from ortlab.ops.fused.convolution.algorithm import Algorithm, select_algorithm
from ortlab.ops.fused.convolution.geometry import EXPLICIT, Axis
from ortlab.ops.fused.convolution.packing import Plan
from ortlab.ops.fused.matmul.kernel import divide_up
from ortlab.schema.tensors import TensorType
from ortlab.transforms.fusion.channels_last import ImageTemplate

INPUT_ROLE, OUTPUT_ROLE = "input_operand", "operand"
NORMALIZATION_INPUTS = ("scale", "offset", "mean", "variance")
# Where a size is unknown, an input is assumed to have about this many elements.
_TYPICAL_ELEMENT_COUNT = 1 << 17
_MIN_PROFITABLE_CHANNELS = 16

_SOURCE = """\
import ortlab
from ortlab.ops.fused.convolution.blocks import plan_blocks
from ortlab.ops.fused.convolution.depthwise import multiply_channels, repeat_filters
from ortlab.ops.fused.convolution.geometry import Axis
from ortlab.ops.fused.convolution.kernel import convolve_block
from ortlab.ops.fused.convolution.layout import {load}, {store}
from ortlab.ops.fused.convolution.packing import Plan, arrange_filters
from ortlab.ops.fused.convolution.products import multiply_block


def setup({constants}, *, {attributes}):
    vertical = {axes[0]}
    horizontal = {axes[1]}
    plan = Plan(
        vertical, horizontal, {flags},
        group_count, input_channels, output_channels, tile_size, chunk_size,
    )
{packing}

{prologue}def read(operands, batch, channel, pixel):
    {inputs}, = operands
    return {input_value}


@ortlab.subroutine
def load(operands, origin, block):
    {load}(read, operands, origin, block)


{epilogue}def write(operands, batch, channel, pixel, value):
    {outputs}, = operands
    out[{output_index}] = {output_value}


@ortlab.subroutine
def store(operands, origin, block):
    {store}(write, operands, origin, block)


def fused({parameters}, out, *, state, ctx, n, {sizes}):
    stages = load, {multiply}, store
    inputs = {input_views},
    outputs = {output_views},
    task_count, blocks = plan_blocks({packed}, n, h, {width})
    arguments = stages, inputs, outputs, {weight}, {packed}, blocks
    ctx.parallel_for(convolve_block, task_count, args=arguments)
"""
_DENSE_PACKING = """\
    filters, matrix = arrange_filters({weight}, plan, {is_1d})
    matrix = ortlab.pack_matrix(matrix, "{precision}")
"""
_DEPTHWISE_PACKING = "    filters, matrix = repeat_filters({weight}, plan)\n"
_NORMALIZED_STATE = """\
    factor = scale / np.sqrt(variance + {epsilon!r})
    return filters, matrix, factor, offset - mean * factor
"""


@dataclass(frozen=True)
class ConvolutionTemplate(ImageTemplate):
    """`epilogue(BatchNormalization(Conv(prologue(x), weight, bias)))`, or with ConvTranspose.

    In a side that is channels-last, so is each operand that has both channels and pixels.
    """

    kind = "convolution"

    prologue: Chain
    epilogue: Chain
    axes: tuple[tuple[int, int, int, int, int, int], ...]  # One or two, as `Axis`.
    input_sizes: tuple[int, ...]  # Hints for the choice of algorithm. 0 if unknown.
    group_count: int
    input_channels: int  # Of one group.
    output_channels: int
    is_transposed: bool = False
    has_bias: bool = False
    epsilon: float | None = None  # None without BatchNormalization.
    is_input_channels_last: bool = False
    is_output_channels_last: bool = False

    @property
    def rank(self) -> int:
        return len(self.axes) + 2

    @property
    def is_depthwise(self) -> bool:
        is_separable = self.input_channels == self.output_channels == 1 < self.group_count
        return is_separable and not self.is_transposed

    def is_profitable(self, precision: Precision) -> bool:
        is_wide = min(self.input_channels, self.output_channels) >= _MIN_PROFITABLE_CHANNELS
        return is_wide and (len(self.axes) == 1 or precision == "bfloat16")

    def get_layout_sets(self) -> dict[str, list[str]]:
        sides = {
            "x": (self.is_input_channels_last, self.prologue.get_operands(INPUT_ROLE)),
            "out": (self.is_output_channels_last, self.epilogue.get_operands(OUTPUT_ROLE)),
        }
        sets, rank = {}, self.rank
        for name, (is_channels_last, operands) in sides.items():
            images = {key: item for key, item in operands.items() if is_image(item, rank)}
            if not is_channels_last and all(len(x.full_axes) == rank for x in images.values()):
                sets[name] = [name, *images]
        return sets

    def with_channels_last(self, name: str) -> Self:
        if name == "x":
            return replace(self, is_input_channels_last=True)
        return replace(self, is_output_channels_last=True)

    def _create_plan(self, permitted: Precision) -> tuple[Plan, Algorithm]:
        axes = [*map(Axis._make, self.axes), Axis()][:2]
        channels = self.group_count, self.input_channels, self.output_channels
        if min(*channels, *(size for axis in axes for size in axis[:3])) < 1:
            raise ValueError("a size is not positive")
        if self.is_depthwise:
            channels = 1, self.group_count, self.group_count
        plan = Plan(axes[0], axes[1], self.is_transposed, self.is_depthwise, *channels, 1, 1)
        pixel_count = _TYPICAL_ELEMENT_COUNT / (self.group_count * self.input_channels)
        sizes = [size or 8 + int(pixel_count ** (1 / len(self.axes))) for size in self.input_sizes]
        height, width = (
            divide_up(size, 1 if self.is_transposed else axis.stride)
            for size, axis in zip([*sizes, 1], axes, strict=False)
        )
        algorithm = select_algorithm(plan, height, width, permitted)
        return plan._replace(tile_size=algorithm[0], chunk_size=algorithm[1]), algorithm

    def generate_op(self, function: FunctionProto, precision: Precision) -> GeneratedOp:
        if len(self.axes) not in (1, 2) or len(self.input_sizes) != len(self.axes):
            raise ValueError(f"invalid number of axes: {len(self.axes)}")
        plan, algorithm = self._create_plan(precision)
        sizes = ["h", "w"][: len(self.axes)]
        attributes: dict[str, int] = {name: getattr(plan, name) for name in Plan._fields[4:]}
        axes, output_sizes = [f"Axis{tuple(Axis())}"] * 2, []
        for index, (size, axis) in enumerate(zip(sizes, plan[:2], strict=False)):
            fields = dict(zip((f"{size}_{field}" for field in Axis._fields), axis, strict=True))
            attributes |= fields | {f"{size}_growth": self._get_growth(axis)}
            axes[index] = f"Axis({', '.join(fields)})"
            output_sizes.append(
                f"{size} * {size}_stride + {size}_growth"
                if self.is_transposed
                else f"({size} + {size}_growth) // {size}_stride"
            )
        channels = "group_count * input_channels", "group_count * output_channels"
        source = _Side("x", self.prologue, ["n", channels[0], *sizes], self.is_input_channels_last)
        dims = ["n", channels[1], *output_sizes]
        result = _Side("out", self.epilogue, dims, self.is_output_channels_last)
        weight_dims = (channels[1], 1 if plan.is_depthwise else "input_channels")
        if self.is_transposed:
            weight_dims = channels[0], "output_channels"
        normalization = NORMALIZATION_INPUTS if self.epsilon is not None else ()
        vectors = [*["bias"] * self.has_bias, *normalization]
        inputs = source.get_types() | result.get_types()
        inputs["weight"] = Float32[(*weight_dims, *(f"{size}_kernel" for size in sizes))]
        inputs |= dict.fromkeys(vectors, Float32[channels[1]])
        outputs = {"out": inputs.pop("out")}

        weight = "weight" if len(sizes) == 2 else "weight.reshape(weight.shape + (1,))"
        packing = _DEPTHWISE_PACKING if plan.is_depthwise else _DENSE_PACKING
        packing += _NORMALIZED_STATE if normalization else "    return filters, matrix\n"
        value, extras = "value", {}
        if self.has_bias:
            value, extras = "value + bias[channel]", {"bias": "bias"}
        if normalization:
            value = f"({value}) * factor[channel] + shift[channel]"
            extras |= {"factor": "state[2]", "shift": "state[3]"}
        input_views, output_views = source.get_views(), result.get_views() | extras
        text = _SOURCE.format(
            constants=", ".join(["weight", *normalization]),
            attributes=", ".join(name for name in attributes if not name.endswith("_growth")),
            axes=axes,
            flags=f"{plan.is_transposed}, {plan.is_depthwise}",
            packing=packing.format(
                weight=weight, is_1d=len(sizes) == 1, precision=algorithm[2], epsilon=self.epsilon
            ),
            prologue=source.generate_function("prologue", function),
            inputs=", ".join(input_views),
            input_value=source.format_call("prologue", f"x[{source.index}]"),
            epilogue=result.generate_function("epilogue", function),
            outputs=", ".join(output_views),
            output_index=result.index,
            output_value=result.format_call("epilogue", value),
            parameters=", ".join(sorted(inputs, key=list(function.input).index)),
            sizes=", ".join(sizes),
            load=f"load_{source.layout}",
            multiply="multiply_channels" if plan.is_depthwise else "multiply_block",
            store=f"store_{result.layout}",
            input_views=", ".join(input_views.values()),
            output_views=", ".join(output_views.values()),
            weight=weight,
            packed="state[:2]" if normalization else "state",
            width="w" if len(sizes) == 2 else 1,
        )
        return GeneratedOp(inputs, outputs, text, attributes)

    def _get_growth(self, axis: Axis) -> int:
        """Return the term that is added to the input's size, in the output's size."""
        excess = (axis.kernel - 1) * axis.dilation + 1 - axis.pad_begin - axis.pad_end - axis.stride
        if self.is_transposed:
            return excess
        return -excess if axis.auto_pad == EXPLICIT else axis.stride - 1


def get_full_axes(operand: Operand, rank: int) -> tuple[bool, ...]:
    return (False,) * (rank - len(operand.full_axes)) + operand.full_axes


def is_image(operand: Operand, rank: int) -> bool:
    """Whether the operand varies by channel and by pixel, so that its layout matters."""
    return all(get_full_axes(operand, rank)[1:3])


@dataclass(frozen=True)
class _Side:
    """The input or the output, with the chain next to it."""

    name: str
    chain: Chain
    dims: list[str]  # With the channels first.
    is_channels_last: bool

    @property
    def layout(self) -> str:
        return "channels_last" if self.is_channels_last else "channels_first"

    @property
    def index(self) -> str:
        return self._format_index(self._get_tensors()[self.name])

    @property
    def role(self) -> str:
        return INPUT_ROLE if self.name == "x" else OUTPUT_ROLE

    def _get_tensors(self) -> dict[str, Operand]:
        return {self.name: Operand((True,) * len(self.dims))} | self.chain.get_operands(self.role)

    def _is_permuted(self, operand: Operand) -> bool:
        return self.is_channels_last and is_image(operand, len(self.dims))

    def get_types(self) -> dict[str, TensorType]:
        permuted = [self.dims[0], *self.dims[2:], self.dims[1]]
        return {
            name: operand.get_type(permuted if self._is_permuted(operand) else self.dims)
            for name, operand in self._get_tensors().items()
        }

    def _format_index(self, operand: Operand) -> str:
        names = ["batch", "channel", "pixel"]
        pairs = zip(names, get_full_axes(operand, len(self.dims)), strict=False)
        batch, channel, pixel = (name if is_full else "0" for name, is_full in pairs)
        return ", ".join([batch, *[channel, pixel][:: -1 if self._is_permuted(operand) else 1]])

    def get_views(self) -> dict[str, str]:
        """Return the source of each tensor with three axes, of which one has all the pixels."""
        views, rank = {}, len(self.dims)
        for name, operand in self._get_tensors().items():
            sizes = [f"{name}.shape[{axis}]" for axis in range(len(operand.full_axes))]
            batch, *sizes = ["1"] * (rank - len(sizes)) + sizes
            split = rank - 2 if self._is_permuted(operand) else 1
            shape = f"{batch}, {' * '.join(sizes[:split])}, {' * '.join(sizes[split:])}"
            views[name] = (
                name if len(operand.full_axes) == rank == 3 else f"{name}.reshape({shape})"
            )
            if not operand.full_axes:
                views[name] = f"np.full((1, 1, 1), {name})"
        return views

    def generate_function(self, name: str, function: FunctionProto) -> str:
        if self.chain.source == self.chain.result:
            return ""
        elementwise = FunctionProto()
        elementwise.CopyFrom(function)
        for node in elementwise.node:
            if node.op_type == "Transpose":  # The indices account for the layout.
                node.op_type = "Identity"
                del node.attribute[:]
        return self.chain.generate_function(name, self.role, elementwise) + "\n\n"

    def format_call(self, name: str, value: str) -> str:
        operands = self.chain.get_operands(self.role).items()
        elements = [f"{key}[{self._format_index(operand)}]" for key, operand in operands]
        is_empty = self.chain.source == self.chain.result
        return value if is_empty else f"{name}({', '.join([value, *elements])})"


TEMPLATE_CLASS = ConvolutionTemplate
