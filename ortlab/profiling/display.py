"""Tables of timings as text, and figures as PNG images for a notebook."""

import base64
import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# For matplotlib, so that a name is never parsed as mathtext or passed to TeX.
PLAIN_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False}


def align_columns(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{'>' if i else '<'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(template.format(*line) for line in lines)


def replace_missing_glyphs(text: str) -> str:
    """Substitute `?` for characters that matplotlib's font lacks, which would cause a warning."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    return "".join(c if c.isprintable() and font.get_char_index(ord(c)) else "?" for c in text)


def draw_table(axes: "Axes", text: str) -> None:
    axes.set_axis_off()
    style: Any = {"family": "monospace", "size": 9, "va": "top", "linespacing": 1.45}
    axes.text(0, 1, text, in_layout=False, **style, **PLAIN_TEXT_STYLE)


def encode_png(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()
