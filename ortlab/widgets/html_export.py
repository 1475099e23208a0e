"""A view as one HTML file that needs no Python and no network."""

import base64
import html
import zlib

from ortlab.widgets import rpc
from ortlab.widgets.assets import read_asset

_TEMPLATE = """\
<!doctype html>
<html class="ortlab-page" lang="en" style="height: 100%">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline';
               worker-src blob:">
<title>{title}</title>
<style>{style}</style>
</head>
<body style="height: 100%; margin: 0">
<div style="height: 100%" data-ortlab-saved="{data}"></div>
<script type="module">{script}</script>
</body>
</html>
"""


def render_page(title: str, **message: object) -> str:
    """`message` has the view's `kind`, its `initialState`, its traits in `state`, and `replies`.

    `replies` has, for each request that takes an `index`, its reply at every index.
    """
    # Base64 prevents text from a model from being parsed as markup.
    buffers = map(zlib.compress, rpc.encode_message(message))
    data = " ".join(base64.b64encode(buffer).decode() for buffer in buffers)
    style, script = read_asset("views.css").decode(), read_asset("views.js").decode()
    return _TEMPLATE.format(title=html.escape(title), style=style, script=script, data=data)
