"""The index arithmetic of one spatial axis."""

from typing import NamedTuple

from ortlab.ops.fused.matmul.kernel import divide_up

EXPLICIT, SAME_UPPER, SAME_LOWER = range(3)


class Axis(NamedTuple):
    """A node's attributes for one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad_begin: int = 0
    pad_end: int = 0  # For ConvTranspose, less `output_padding`.
    auto_pad: int = EXPLICIT  # Only for Conv.


class Window(NamedTuple):
    """An axis as a Conv. A ConvTranspose is a Conv of stride 1 with a filter for each phase."""

    taps: int
    stride: int
    dilation: int
    phases: int


class Span(NamedTuple):
    """An axis for one input size. A step is one position of the window, with `phases` outputs."""

    input_size: int
    output_size: int
    step_count: int
    origin: int  # The input index of the first tap of step 0.
    first_phase: int  # Of output 0.


def get_window(axis: Axis, is_transposed: bool) -> Window:
    if is_transposed:
        return Window((axis.kernel - 1) * axis.dilation // axis.stride + 1, 1, 1, axis.stride)
    return Window(axis.kernel, axis.stride, axis.dilation, 1)


def has_padded_taps(axis: Axis) -> bool:
    """Whether the window of a ConvTranspose has elements that its kernel lacks."""
    return axis.dilation > 1 or axis.kernel % axis.stride > 0


def locate_tap(axis: Axis, is_transposed: bool, index: int) -> tuple[int, int]:
    """Return the tap and the phase of the window for the kernel's element `index`."""
    if is_transposed:
        last, offset = (axis.kernel - 1) * axis.dilation, index * axis.dilation
        return last // axis.stride - offset // axis.stride, offset % axis.stride
    return index, 0


def measure_span(axis: Axis, is_transposed: bool, size: int) -> Span:
    reach = (axis.kernel - 1) * axis.dilation + 1
    padding, begin = axis.pad_begin + axis.pad_end, axis.pad_begin
    if is_transposed:
        output_size = (size - 1) * axis.stride + reach - padding
        origin, phase = begin // axis.stride - (reach - 1) // axis.stride, begin % axis.stride
        span = Span(size, output_size, divide_up(output_size + phase, axis.stride), origin, phase)
    else:
        if axis.auto_pad != EXPLICIT:
            padding = max((divide_up(size, axis.stride) - 1) * axis.stride + reach - size, 0)
            begin = (padding + (axis.auto_pad == SAME_LOWER)) // 2
        output_size = (size + padding - reach) // axis.stride + 1
        span = Span(size, output_size, output_size, -begin, 0)
    if output_size < 1:
        raise ValueError("the input of a convolution is too small for its kernel and padding")
    return span
