"""The routes. The main one is a WebSocket between a tab and the process that reads its file."""

import asyncio
import json
import os

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from jupyter_server.extension.application import ExtensionApp
from tornado.web import HTTPError, authenticated
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from ortlab_server.viewers import Viewer, ViewerPool


class ViewSocket(WebSocketMixin, WebSocketHandler, JupyterHandler):
    auth_resource = "contents"
    _viewer: Viewer | None = None

    def initialize(self, pool: ViewerPool) -> None:
        self._pool = pool

    def set_default_headers(self) -> None:
        """HTTP page headers do not apply to a WebSocket."""

    @ws_authenticated
    @authorized(action="read")
    async def get(self, path: str) -> None:  # type: ignore[override]
        self._file = await self._resolve_path(path.strip("/"))
        await super().get(path)

    async def _resolve_path(self, path: str) -> str:
        """Resolve `path` through the contents manager, which rejects hidden and outside files."""
        contents = self.contents_manager
        if not hasattr(contents, "_get_os_path"):
            raise HTTPError(501, "ortlab opens only files that are on the server's own disk")
        await ensure_async(contents.get(path, content=False, type="file"))
        return os.path.abspath(contents._get_os_path(path))

    async def open(self, path: str) -> None:
        super().open(path)
        self._viewer = await self._pool.acquire_viewer()
        file = {"path": self._file, "allowHidden": self.contents_manager.allow_hidden}
        self._viewer.send_message(json.dumps(file).encode())
        self._relay = asyncio.create_task(self._relay_replies(self._viewer))
        if self.ws_connection is None:  # The tab was closed meanwhile.
            self.on_close()

    async def _relay_replies(self, viewer: Viewer) -> None:
        try:
            while True:
                await self.write_message(await viewer.receive_message(), binary=True)
                self._pool.start_spare()  # Only now, so as not to slow this viewer.
        except (asyncio.IncompleteReadError, WebSocketClosedError):
            self.close()

    def on_message(self, message: str | bytes) -> None:
        assert self._viewer
        self._viewer.send_message(message.encode() if isinstance(message, str) else message)

    def on_close(self) -> None:
        if self._viewer:
            self._viewer.stop()


class PrepareHandler(APIHandler):
    """Starts a spare process, since a file may soon be opened."""

    auth_resource = "contents"

    def initialize(self, pool: ViewerPool) -> None:
        self._pool = pool

    @authenticated
    @authorized(action="read")
    def post(self) -> None:
        self._pool.start_spare()
        self.set_status(204)


class OrtlabApp(ExtensionApp):
    name = "ortlab"

    def initialize_handlers(self) -> None:
        self._pool = ViewerPool()
        routes = {r"/ortlab/view/(.+)": ViewSocket, r"/ortlab/prepare": PrepareHandler}
        self.handlers = [(path, handler, {"pool": self._pool}) for path, handler in routes.items()]

    async def stop_extension(self) -> None:
        await self._pool.stop()
