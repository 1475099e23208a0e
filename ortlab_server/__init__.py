"""The Jupyter server's side of ortlab's JupyterLab extension.

It is a separate package so that the server never imports ortlab or ONNX Runtime. Files are read
by `ortlab.lab.viewer`, in one process per tab.
"""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    from ortlab_server.app import OrtlabApp

    return [{"module": __name__, "app": OrtlabApp}]
