"""A real `serve`, whose model is a loopback server that is reached through the real SDK."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web

from geode_sandbox.config.folders import config_folder


@dataclass
class Served:
    pid: int
    http: aiohttp.ClientSession

    async def new(self) -> str:
        async with self.http.post("/v1/sessions", json={}) as reply:
            return f"/v1/sessions/{(await reply.json())['id']}"

    async def turn(self, session: str, command: str) -> str:
        """The model runs the prompt in bash, and answers with the output."""
        async with self.http.post(f"{session}/turns", json={"prompt": command}) as reply:
            return str((await reply.json())["answer"])

    async def call(self, method: str, path: str) -> None:
        async with self.http.request(method, path) as reply:
            await reply.read()

    def resident(self) -> int:
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def descriptors(self) -> tuple[int, int]:
        """Unix sockets, which go to the engine, and then all others."""
        rows = Path(f"/proc/{self.pid}/net/unix").read_text().splitlines()[1:]
        unix = {f"socket:[{row.split()[6]}]" for row in rows}
        held = [each.resolve().name for each in Path(f"/proc/{self.pid}/fd").iterdir()]
        return (count := sum(name in unix for name in held)), len(held) - count


@asynccontextmanager
async def serving(scratch: Path, *options: str) -> AsyncIterator[Served]:
    """Every session that is left is removed at the end."""
    log = scratch / "serve.log"
    async with _model() as url:
        command = "serve", "--http", "127.0.0.1:0", "--allow-tool", "bash", "--judge", "none"
        with log.open("wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "geode_sandbox", *command, *options),
                *("-m", "local/echo", "--base-url", url),
                stderr=stderr,
            )
        try:
            while '"started"' not in (text := log.read_text()):
                assert process.returncode is None, text
                await asyncio.sleep(0.05)
            address = json.loads(text.splitlines()[-1])["http"]
            token = (config_folder() / "token").read_text().strip()
            headers = {"Authorization": f"Bearer {token}"}
            # A connection that we kept for reuse would count among the daemon's descriptors.
            connector = aiohttp.TCPConnector(force_close=True)
            async with aiohttp.ClientSession(
                address, headers=headers, raise_for_status=True, connector=connector
            ) as http:
                served = Served(process.pid, http)
                try:
                    yield served
                finally:
                    for each in (await (await http.get("/v1/sessions")).json())["sessions"]:
                        await served.call("DELETE", f"/v1/sessions/{each['id']}")
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()


@asynccontextmanager
async def _model() -> AsyncIterator[str]:
    app = web.Application(client_max_size=2**28)
    app.router.add_post("/chat/completions", _reply)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def _reply(request: web.Request) -> web.Response:
    body = await request.json()
    last = body["messages"][-1]
    if last["role"] == "tool" or not body.get("tools"):
        choice = {"delta": {"content": last["content"][:100]}, "finish_reason": "stop"}
    else:
        arguments = json.dumps({"command": last["content"].splitlines()[-1]})
        function = {"name": "bash", "arguments": arguments}
        call = {"index": 0, "id": os.urandom(6).hex(), "function": function}
        choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    text = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
    return web.Response(text=text, content_type="text/event-stream")
