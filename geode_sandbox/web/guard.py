"""Who may talk to one of our HTTP servers: the holder of its token, and no other site's page."""

import hmac
import re
from collections.abc import Callable, Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

LOOPBACK_NAMES = frozenset({"localhost", "127.0.0.1", "[::1]"})

_PORT = re.compile(r":\d*\Z")


def bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def guard(
    token: str,
    hosts: Collection[str] = LOOPBACK_NAMES,
    *,
    presented: Callable[[web.Request], str] = bearer,
    open_paths: Collection[str] = (),
    remedy: str = "Send it as `Authorization: Bearer TOKEN`.",
) -> Middleware:
    """`hosts` are the names that the server goes by, in lower case, with IPv6 in brackets.

    Any port may follow one, since a tunnel can change it. `open_paths` are not guarded at all.
    """

    def refusal(request: web.Request) -> web.Response | None:
        host = request.headers.get(hdrs.HOST, "").lower()
        # A page whose own name was made to resolve to us still sends that name.
        if _PORT.sub("", host) not in hosts:
            return _refuse(403, "The Host header is not a name of this server.")
        own = f"{request.scheme}://{host}"
        if request.headers.get(hdrs.ORIGIN, own).lower() != own:
            return _refuse(403, "The request comes from another site's page (its Origin header).")
        given = presented(request).encode(errors="replace")
        if not given or not hmac.compare_digest(given, token.encode()):
            response = _refuse(401, f"The token is missing or wrong. {remedy}")
            response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
            return response
        return None

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        refused = None if request.path in open_paths else refusal(request)
        return await handler(request) if refused is None else refused

    return middleware


def _refuse(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)
