"""Passing bytes, or one HTTP exchange, between a client and a server, streaming both ways."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import h11
from anyio.abc import ByteStream

from geode_sandbox.core.redaction import Redactor
from geode_sandbox.sandbox.egress.peers import BROKEN, Headers, Peer, read

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization"),
    *(b"proxy-connection", b"te", b"upgrade", b"host"),
}


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    names = {name for name, _ in message.headers}
    # With both lengths given, two servers could disagree on where the message ends.
    dropped = _HOP_BY_HOP | ({b"content-length"} if b"transfer-encoding" in names else set())
    return [each for each in message.headers.raw_items() if each[0].lower() not in dropped]


async def copy(source: ByteStream, destination: ByteStream) -> None:
    while data := await read(source):
        await destination.send(data)
    with suppress(NotImplementedError, *BROKEN):  # TLS cannot close one way alone.
        await destination.send_eof()


async def exchange(client: Peer, server: Peer, request: h11.Request, redactor: Redactor) -> None:
    """The answer is passed on even while the request's body is still being sent."""
    await server.send(request)
    await alongside(_pass_answer(server, client, redactor), _pass_request(client, server))


async def alongside(main: Awaitable[None], other: Awaitable[None]) -> None:
    """Run both until `main` ends, or either fails."""
    first, second = asyncio.ensure_future(main), asyncio.ensure_future(other)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        if not first.done():
            second.result()
        await first
    finally:
        for task in (first, second):
            task.cancel()
        await asyncio.gather(first, second, return_exceptions=True)


async def _pass_request(client: Peer, server: Peer) -> None:
    while True:
        event = await client.receive()
        try:
            await server.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
        except BROKEN:
            return  # A server may answer, and close, before it has read everything.
        if not isinstance(event, h11.Data):
            return


async def _pass_answer(server: Peer, client: Peer, redactor: Redactor) -> None:
    def headers(message: h11.Response | h11.InformationalResponse) -> Headers:
        return [(name, redactor.masked(value)) for name, value in end_to_end(message)]

    while isinstance(head := await server.receive(), h11.InformationalResponse):
        if client.http.their_http_version == b"1.1":
            await client.send(h11.InformationalResponse(status_code=head.status_code, headers=[]))
    if not isinstance(head, h11.Response):
        raise ConnectionError("it closed the connection")
    reason = redactor.masked(head.reason)
    await client.send(
        h11.Response(status_code=head.status_code, reason=reason, headers=headers(head))
    )
    body = redactor.stream()
    while isinstance(event := await server.receive(), h11.Data):
        if data := body.feed(bytes(event.data)):
            await client.send(h11.Data(data))
    if rest := body.finish():
        await client.send(h11.Data(rest))
    await client.send(h11.EndOfMessage())
