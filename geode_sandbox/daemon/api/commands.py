"""The routes of the thin `run` and `chat`. They are for the Unix socket, and for one version.

A command's session has the command's own options. It stays open for as long as the stream that
opened it, so that a command which is killed leaves no turn running and no question waiting.
"""

import asyncio
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from geode_sandbox.core.errors import GeodeError
from geode_sandbox.core.events import Event
from geode_sandbox.core.tasks import to_the_end
from geode_sandbox.daemon.api.asking import Asking
from geode_sandbox.daemon.api.problems import problem
from geode_sandbox.daemon.api.routes import Route
from geode_sandbox.daemon.daemon import Daemon
from geode_sandbox.daemon.errors import Conflict
from geode_sandbox.daemon.feeds import Backlog, frame
from geode_sandbox.daemon.hosting import on_the_loop
from geode_sandbox.daemon.logs import log_failure
from geode_sandbox.daemon.requests import TurnRequest
from geode_sandbox.store.sessions import new_id
from geode_sandbox.supervisor.daemon_wire import encoded, kind_of
from geode_sandbox.supervisor.session import Session
from geode_sandbox.supervisor.surroundings import Surroundings, difference


class _Opening(BaseModel, extra="forbid"):
    options: dict[str, Any]
    """Keywords of `Session.open`, with every path absolute."""
    asks: bool
    """Whether a person is there to answer."""
    surroundings: Surroundings


class _Turn(BaseModel, extra="forbid"):
    prompt: str | None


class _Attached:
    def __init__(self) -> None:
        self.backlog = Backlog()
        self.replying: asyncio.Task[None] | None = None

    def send(self, kind: str, data: Any) -> None:
        self.backlog.add(frame(kind, data))


class Commands:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._attached: dict[str, _Attached] = {}

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/cli/sessions", self._open, {}),
            Route("POST", "/cli/sessions/{id}/turns", self._run, {}),
            Route("POST", "/cli/sessions/{id}/close", self._close, {}),
        ]

    async def _open(self, asking: Asking) -> web.StreamResponse:
        wanted = await asking.body(_Opening)
        self._daemon.turns.refuse_if_draining()
        if reason := difference(wanted.surroundings, wanted.options):
            raise Conflict(reason)
        name, attached = new_id(wanted.options.get("id")), _Attached()
        holding = asyncio.create_task(self._hold(name, wanted, attached))
        try:
            return await asking.stream(attached.backlog)
        finally:
            holding.cancel()
            await to_the_end(asyncio.wait([holding]))

    async def _hold(self, name: str, wanted: _Opening, attached: _Attached) -> None:
        hosting = self._daemon.hosting

        def observe(event: Event) -> None:
            attached.send(kind_of(type(event)), encoded(event))
            hosting.feeds.relay(name, event)

        def publish(kind: str, data: dict[str, Any]) -> None:
            attached.send(kind, data)
            hosting.feeds.publish(name, kind, data)

        approver = partial(hosting.desk.ask, name, ["socket"], publish) if wanted.asks else None
        options = {**wanted.options, "id": name, "mode": "ipc"}
        opening = partial(Session.open, **options, on_event=on_the_loop(observe), approver=approver)
        try:
            async with hosting.attached(name, opening):
                self._attached[name] = attached
                try:
                    attached.send("reply", {"id": name})
                    await hosting.live.closing(name)
                finally:
                    del self._attached[name]
                    await to_the_end(self._daemon.turns.cancel(name))
        except Exception as error:  # noqa: BLE001  The command reports it.
            if not isinstance(error, GeodeError):
                log_failure("session_failed", error, session=name)
            attached.send("refusal", problem(error))
        finally:
            attached.backlog.close()

    async def _run(self, asking: Asking) -> web.Response:
        """The outcome goes on the stream, so that it follows the turn's last event."""
        wanted = await asking.body(_Turn)
        name, attached = self._find(asking)
        request = TurnRequest(session=name, prompt=wanted.prompt, mode="ipc", creates=False)
        self._daemon.turns.accept(request)
        attached.replying = asyncio.create_task(self._reply(attached, request))
        return web.Response(status=202)

    async def _reply(self, attached: _Attached, request: TurnRequest) -> None:
        try:
            result = await self._daemon.turns.result(request.session, request.id)
            attached.send("reply", encoded(result))
        except GeodeError as error:
            attached.send("refusal", problem(error))

    async def _close(self, asking: Asking) -> web.Response:
        name, _ = self._find(asking)
        await self._daemon.turns.cancel(name)
        await self._daemon.hosting.live.stop(name)
        return web.Response(status=204)

    def _find(self, asking: Asking) -> tuple[str, _Attached]:
        if (name := asking.http.match_info["id"]) not in self._attached:
            raise Conflict(f"The session is closed. `geode-sandbox resume {name}` goes on with it.")
        return name, self._attached[name]
