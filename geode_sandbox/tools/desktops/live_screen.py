"""Gives viewers the screen as it is now. It costs nothing until one looks, and stores nothing."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

from geode_sandbox.core.errors import SandboxLost
from geode_sandbox.core.sockets import short_address
from geode_sandbox.store.screens import screen_socket
from geode_sandbox.store.state import StateFolder
from geode_sandbox.tools.desktops.driver import Driver, DriverFault
from geode_sandbox.tools.workshop import Workshop

_PATIENCE = 10


class LiveScreen:
    def __init__(self, workshop: Workshop, state: StateFolder, key: int) -> None:
        self._workshop, self._state, self._key = workshop, state, key
        self._server: asyncio.Server | None = None
        # A driver of its own, so that a long action does not freeze the picture.
        self._camera: Driver | None = None
        self._one_at_a_time = asyncio.Lock()

    async def open(self) -> None:
        if self._server is None:
            path = screen_socket(self._state, self._key)
            # Where the state folder cannot hold a socket, a viewer shows the receipts' screens.
            with suppress(OSError), short_address(path) as address:
                self._server = await asyncio.start_unix_server(self._serve, address)
                self._workshop.closing.push_async_callback(self._close, self._server, path)

    async def _close(self, server: asyncio.Server, path: Path) -> None:
        server.close()
        path.unlink(missing_ok=True)
        await self._put_away()

    async def _serve(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            async with self._one_at_a_time:
                try:
                    writer.write(await asyncio.wait_for(self._picture(), _PATIENCE))
                except (DriverFault, SandboxLost, TimeoutError):
                    await self._put_away()

    async def _picture(self) -> bytes:
        if not (self._server and self._server.is_serving()):
            return b""
        self._camera = self._camera or Driver(self._workshop.sandbox, "watch")
        self._camera.send({})
        return b"".join((await self._camera.answer()).images)

    async def _put_away(self) -> None:
        camera, self._camera = self._camera, None
        if camera:
            await camera.stop()
