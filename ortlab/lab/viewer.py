"""The process behind one tab. It runs the notebook's widget, with pipes in place of a comm.

The first message names the file. The others are the widget's requests, and its selection.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

from ortlab.errors import OrtlabError
from ortlab.lab import files, notebook
from ortlab.widgets import rpc
from ortlab.widgets.base import View
from ortlab.widgets.graph import GraphView
from ortlab.widgets.tensor.view import TensorView
from ortlab_server.framing import LENGTH_PREFIX, encode_frames


class _Tab(View):
    path: Path
    fingerprint: object
    output: BinaryIO

    @classmethod
    def send(cls, content: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        if content["id"] != "bundle":  # The extension has the views already.
            cls.output.write(encode_frames(encode_frames(json.dumps(content).encode(), *buffers)))
            cls.output.flush()

    def _handle_request(self, method: str, parameters: dict[str, Any]) -> list[bytes]:
        if not self.path.exists():
            raise OrtlabError(f"{self.path.name} no longer exists.")
        # Values are read from the file offsets that were recorded when it was opened.
        if _get_fingerprint(self.path) != self.fingerprint:
            raise OrtlabError(f"{self.path.name} has changed on disk. Reload it.")
        return super()._handle_request(method, parameters)


class _ModelTab(_Tab, GraphView):
    def get_initial_state(self) -> object:
        state = cast(dict[str, Any], super().get_initial_state())
        messages = files.find_external_data_errors(self._original.source)
        issues = [{"message": message, "items": []} for message in messages]
        return {**state, "issues": issues + state["issues"]}

    @rpc.request
    def generate_notebook(self) -> list[tuple[str, str]]:
        return notebook.generate_cells(self._original.source.proto, self.path.name)


class _TensorTab(_Tab, TensorView):
    pass


def _get_fingerprint(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_view(path: Path, allow_hidden: bool) -> View:
    _Tab.path, _Tab.fingerprint = path, _get_fingerprint(path)
    if path.suffix.lower() in (".npy", ".npz"):
        return _TensorTab(files.read_arrays(path))
    return _ModelTab(files.read_model_file(path, allow_hidden), title=path.name)


def _read_messages(pipe: BinaryIO) -> Iterator[dict[str, Any]]:
    while header := pipe.read(LENGTH_PREFIX.size):
        yield json.loads(pipe.read(*LENGTH_PREFIX.unpack(header)))


def main() -> None:
    # Redirect stdout to stderr, so that a library's output cannot corrupt the replies.
    _Tab.output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    messages = _read_messages(sys.stdin.buffer)
    if (file := next(messages, None)) is None:
        return
    path = Path(file["path"])
    try:
        view = _open_view(path, file["allowHidden"])
    except Exception as error:
        is_user_error = isinstance(error, OrtlabError)
        text = str(error) if is_user_error else f"Cannot read {path.name!r}: {error!r}."
        _Tab.send({"id": "initialState", "error": text.replace(str(path), path.name)})
        return
    for message in messages:
        if "selection" in message:
            view.selection = message["selection"]
        else:
            view._handle_message(None, message, None)


if __name__ == "__main__":
    main()
