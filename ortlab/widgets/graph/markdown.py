"""Op documentation as HTML. The text may come from an untrusted model."""

import functools
import inspect
import re
from typing import Any

_LINE_BREAK_TAG = re.compile(r"\s*<br ?/?>\s*")


def render_markdown(text: str) -> str:
    """Raw HTML is escaped, images are not loaded, and only `http` and `https` links are kept."""
    return _create_parser().render(_LINE_BREAK_TAG.sub("  \n", inspect.cleandoc(text)))


@functools.cache
def _create_parser() -> Any:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default").disable("image")
    parser.add_render_rule("link_open", _render_link)
    # Schemas write formulas such as `a*x + b*y`, whose asterisks are not emphasis.
    for rule in ("em_open", "em_close"):
        parser.add_render_rule(rule, lambda _, tokens, index, *__: tokens[index].markup)
    return parser


def _render_link(renderer: Any, tokens: Any, index: int, options: Any, environment: Any) -> str:
    url = tokens[index].attrs["href"]
    attributes = {"href": url, "target": "_blank", "rel": "noopener noreferrer"}
    tokens[index].attrs = attributes if url.startswith(("http://", "https://")) else {}
    return renderer.renderToken(tokens, index, options, environment)
