"""The processes that read files.

Not threads: parsing holds the GIL, and a corrupt model can crash ONNX Runtime.
"""

import asyncio
import contextlib
import sys
import weakref
from asyncio.subprocess import PIPE, Process

from ortlab_server.framing import LENGTH_PREFIX, encode_frames

SPARE_TIMEOUT_SECONDS = 600


class Viewer:
    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout
        self.process, self._input, self._output = process, process.stdin, process.stdout

    def send_message(self, message: bytes) -> None:
        self._input.write(encode_frames(message))

    async def receive_message(self) -> bytes:
        (size,) = LENGTH_PREFIX.unpack(await self._output.readexactly(LENGTH_PREFIX.size))
        return await self._output.readexactly(size)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class ViewerPool:
    """Imports take longer than reading a model, so a spare process is started in advance."""

    def __init__(self) -> None:
        self._spare: asyncio.Task[Viewer] | None = None
        self._started: weakref.WeakSet[Viewer] = weakref.WeakSet()

    def start_spare(self) -> None:
        if self._spare is None:
            self._spare = spare = asyncio.create_task(self._start_viewer())
            asyncio.get_running_loop().call_later(SPARE_TIMEOUT_SECONDS, self._stop_spare, spare)

    def _stop_spare(self, spare: asyncio.Task[Viewer]) -> None:
        if self._spare is spare:
            self._spare = None
            spare.result().stop()

    async def acquire_viewer(self) -> Viewer:
        spare, self._spare = self._spare, None
        if spare and (viewer := await spare).process.returncode is None:
            return viewer
        return await self._start_viewer()

    async def _start_viewer(self) -> Viewer:
        # With -P, a file in the server's directory cannot shadow a module.
        command = sys.executable, "-P", "-m", "ortlab.lab.viewer"
        # In a new session, because the server asks for confirmation on Ctrl-C.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, start_new_session=True
        )
        self._started.add(viewer := Viewer(process))
        return viewer

    async def stop(self) -> None:
        if self._spare:
            await self._spare
        for viewer in list(self._started):
            viewer.stop()
            await viewer.process.wait()
