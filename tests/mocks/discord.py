"""Discord's REST API and gateway, with one guild."""

import asyncio
import json
import re
from contextlib import suppress

from aiohttp import web

from tests.mocks.messenger import MockMessenger, Post, utf16_size
from tests.mocks.server import require

TOKEN = "mock.discord-token.91c7e3a5"
_GUILD = "10"
_MESSAGE_CONTENT = 1 << 15
_SUPPRESS_EMBEDS = 1 << 2


def _user(id, bot=False):
    return {"id": id, "username": f"user{id}", "discriminator": "0", "avatar": None, "bot": bot}


_US = _user("20", bot=True)


def _json(body, status=200, **headers):
    """The library takes a reply for JSON only if its type has no charset."""
    data = json.dumps(body).encode()
    return web.Response(body=data, status=status, content_type="application/json", headers=headers)


class MockDiscord(MockMessenger):
    name = "discord"
    pause = 0.2

    def __init__(self):
        super().__init__()
        self.allows_content = True
        self._nonces = set()
        self._parents, self._sent, self._socket = {}, [], None

    @property
    def env(self):
        return {"DISCORD_BOT_TOKEN": TOKEN}

    def new_thread(self, channel):
        self._parents[thread := super().new_thread(channel)] = channel
        made = self._send("THREAD_CREATE", self._thread_data(thread))
        asyncio.run_coroutine_threadsafe(made, self._loop).result()
        return thread

    def routes(self):
        return [web.get("/", self._gateway), web.route("*", "/{path:.+}", self._call)]

    def event(self, number, channel, thread, sender, text, bot, mention):
        return {
            "id": number,
            "type": 0,
            "guild_id": _GUILD,
            "channel_id": thread or channel,
            "author": _user(sender, bot),
            "content": f"<@{_US['id']}> " * mention + text,
            "mentions": [_US] * mention,
        }

    async def dispatch(self, event):
        await self._send("MESSAGE_CREATE", event)

    def read_post(self, body):
        text, where = body["content"], body["channel"]
        require(text.strip() and utf16_size(text) <= 2000, "Must be 1 to 2000 in length.")
        require(len(body["nonce"]) <= 25, "Must be 25 or fewer in length.")
        require(body.get("allowed_mentions", {}).get("parse") == [], "it would ping someone")
        require(body.get("flags", 0) & _SUPPRESS_EMBEDS, "it would fetch links")
        require(not re.search(r"\]\(\s*<?https?:", text), "it would hide a link's address")
        in_thread = where in self._parents
        return Post(self._parents[where], where, text) if in_thread else Post(where, None, text)

    def keep(self, post, body):
        if not (body.get("enforce_nonce") and body["nonce"] in self._nonces):
            self._nonces.add(body["nonce"])
            super().keep(post, body)

    def acceptance(self, post):
        return _json(self.event("1", *post[:2], _US["id"], post.text, True, False))

    def refusal(self, error):
        return _json({"code": 50035, "message": error}, 400)

    def rate_limit(self):
        body = {"message": "You are being rate limited.", "retry_after": self.pause}
        return _json({**body, "global": False}, 429, Via="1.1 google")

    async def _call(self, request):
        if request.headers.get("Authorization") != f"Bot {TOKEN}":
            return _json({"code": 0, "message": "401: Unauthorized"}, 401)
        path = request.match_info["path"]
        if request.method == "POST":
            body = await request.json() | {"channel": path.split("/")[1]}
            return await self.answer_post(request, body)
        application = dict.fromkeys(("name", "description", "verify_key"), "")
        application |= {"id": "30", "icon": None, "owner": _user("40")}
        application |= {"bot_public": False, "bot_require_code_grant": False}
        gateway = {"url": self._address, "shards": 1, "session_start_limit": {}}
        replies = {"users/@me": _US, "oauth2/applications/@me": application, "gateway/bot": gateway}
        return _json(replies[path])

    @property
    def _address(self):
        return self.url.replace("http", "ws")

    async def _gateway(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"op": 10, "d": {"heartbeat_interval": 41250}})
        async for message in socket:
            op, data = message.json()["op"], message.json()["d"]
            if op == 1:
                await socket.send_json({"op": 11})
            elif data["token"] != TOKEN:
                await socket.close(code=4004)
            elif op == 2 and data["intents"] & _MESSAGE_CONTENT and not self.allows_content:
                await socket.close(code=4014)
            else:
                self._socket, self.open_connections = socket, {request.transport}
                await (self._begin() if op == 2 else self._resume(data["seq"]))
                self.times_connected += 1
        return socket

    async def _begin(self):
        """What was said before a new session is not sent again."""
        self._sent = []
        ready = {"session_id": "1", "resume_gateway_url": self._address, "user": _US}
        await self._send("READY", {**ready, "guilds": [{"id": _GUILD, "unavailable": True}]})
        threads = list(map(self._thread_data, self._parents))
        await self._send("GUILD_CREATE", {"id": _GUILD, "unavailable": False, "threads": threads})

    async def _resume(self, seen):
        for frame in self._sent[seen:]:
            await self._socket.send_json(frame)
        await self._send("RESUMED", {})

    async def _send(self, kind, data):
        self._sent.append({"op": 0, "t": kind, "s": len(self._sent) + 1, "d": data})
        if self._socket is not None:
            with suppress(ConnectionError):
                await self._socket.send_json(self._sent[-1])

    def _thread_data(self, id):
        times = {"auto_archive_duration": 60, "archive_timestamp": "2025-01-01T00:00:00+00:00"}
        return {
            "id": id,
            "guild_id": _GUILD,
            "parent_id": self._parents[id],
            "owner_id": "40",
            "name": "thread",
            "type": 11,
            "message_count": 0,
            "member_count": 1,
            "thread_metadata": {"archived": False, **times},
        }
