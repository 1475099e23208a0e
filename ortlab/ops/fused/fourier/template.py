"""Generates the op of a DFT or an STFT."""

from dataclasses import dataclass

from onnx import FunctionProto

from ortlab import Float32
from ortlab.compiler.frontend.onnx.template import GeneratedOp, Precision, Template

_HEADER = "from ortlab.ops.fused.fourier.kernel import transform_signals\n\n\n"
_DFT_SOURCE = """\
def fused(x, out, *, ctx, is_inverse, n, {keywords}):
    outer, inner = {outer}, {inner}
    parts, length, out_parts = x.shape[-1], out.shape[{axis}], out.shape[-1]
    x_strides = n * inner * parts, parts, inner * parts, n, parts
    out_strides = length * inner * out_parts, out_parts, inner * out_parts, length, out_parts
    window = np.ones({size}, np.float32)
    transform_signals(ctx, x, x_strides, out, out_strides, (outer, inner), window, is_inverse > 0)
"""
_STFT_SOURCE = """\
def fused(x, {window}out, *, ctx, b, n, size, step, parts):
    if n < size:
        raise ValueError("the signal is shorter than one frame")
    frame_count, bin_count = out.shape[1], out.shape[2]
    x_strides = n * parts, step * parts, parts, size, parts
    out_strides = frame_count * bin_count * 2, bin_count * 2, 2, bin_count, 2
    weights = {weights}
    transform_signals(ctx, x, x_strides, out, out_strides, (b, frame_count), weights, False)
"""


@dataclass(frozen=True)
class Framing:
    step: int
    has_window: bool


@dataclass(frozen=True)
class FourierTemplate(Template):
    """A DFT along `axis` of a tensor of `rank` axes; with `framing`, an STFT.

    The last axis has the `part_count` parts of each number, except in an STFT of rank 2.
    """

    kind = "fourier"
    has_reduced_precision = False

    rank: int
    axis: int
    part_count: int
    size: int | None  # The number of points, if it is a constant.
    is_onesided: bool
    is_inverse: bool = False
    framing: Framing | None = None

    def generate_op(self, function: FunctionProto, precision: Precision) -> GeneratedOp:
        is_valid = 0 <= self.axis < self.rank <= 32 and self.part_count in (1, 2)
        if not is_valid or (self.size is not None and self.size < 1):
            raise ValueError(f"invalid transform {self}")
        return self._generate_stft(self.framing) if self.framing else self._generate_dft()

    def _generate_stft(self, framing: Framing) -> GeneratedOp:
        if not self.size or framing.step < 1:
            raise ValueError(f"invalid framing {framing}")
        inputs = {"x": Float32["b", "n", "parts"] if self.rank == 3 else Float32["b", "n"]}
        inputs |= {"window": Float32["size"]} if framing.has_window else {}
        bins = "size // 2 + 1" if self.is_onesided else "size"
        source = _STFT_SOURCE.format(
            window="window, " * framing.has_window,
            weights="window.copy()" if framing.has_window else "np.ones(size, np.float32)",
        )
        attributes = {"size": self.size, "step": framing.step, "parts": self.part_count}
        out = Float32["b", "(n - size) // step + 1", bins, 2]
        return GeneratedOp(inputs, {"out": out}, _HEADER + source, attributes)

    def _generate_dft(self) -> GeneratedOp:
        outer = [f"outer{axis}" for axis in range(self.axis)]
        inner = [f"inner{axis}" for axis in range(self.rank - self.axis - 2)]
        is_real_output = self.is_onesided and self.is_inverse
        size = "size" if self.size else "2 * (n - 1)" if is_real_output else "n"
        length = f"{size} // 2 + 1" if self.is_onesided and not self.is_inverse else size
        attributes = {"is_inverse": int(self.is_inverse), "size": self.size or 0}
        source = _DFT_SOURCE.format(
            keywords=", ".join(["size", *outer, *inner]),
            outer=" * ".join(outer) or 1,
            inner=" * ".join(inner) or 1,
            axis=self.axis,
            size=size,
        )
        x = Float32[(*outer, "n", *inner, self.part_count)]
        out = Float32[(*outer, length, *inner, 1 if is_real_output else 2)]
        return GeneratedOp({"x": x}, {"out": out}, _HEADER + source, attributes)


TEMPLATE_CLASS = FourierTemplate
