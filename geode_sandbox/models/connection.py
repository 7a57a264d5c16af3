"""One streamed request through a provider's SDK. The SDK's types and exceptions stop here."""

import asyncio
import functools
import importlib
import json
import os
import ssl
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import httpx2

from geode_sandbox.core.loopback import is_loopback
from geode_sandbox.models.base import ModelError
from geode_sandbox.models.failures import failure, provider_failure
from geode_sandbox.models.providers import Endpoint

CONNECT_SECONDS = 5

_SENT_HEADERS = (
    "accept",
    "accept-encoding",
    "anthropic-version",
    "content-length",
    "content-type",
    "host",
    "user-agent",
)

# The HTTP stack imports these at its first request, which would stall the event loop.
_LAZY_IMPORTS = ("anyio._backends._asyncio",)


class Connection:
    """Both SDKs come from one generator, so one class drives either.

    It uses their `post`, with a body that is already encoded and events left as dicts. Their
    `create` methods walk and encode the whole history for every request.
    """

    def __init__(
        self, sdk: ModuleType, make_client: Callable[..., Any], endpoint: Endpoint, path: str
    ) -> None:
        self._sdk = sdk
        self._endpoint = endpoint
        self._path = path
        trust_env = not is_loopback(endpoint.base_url)
        self._client = make_client(
            # With no key at all, an SDK would look for one in the environment.
            api_key=endpoint.key or "none",
            base_url=endpoint.base_url,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            http_client=httpx2.AsyncClient(
                event_hooks={"request": [self._set_headers]},
                limits=_limits(endpoint.base_url),
                trust_env=trust_env,
                verify=_tls(trust_env, *map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))),
            ),
        )
        for name in _LAZY_IMPORTS:
            importlib.import_module(name)

    async def stream(self, body: bytes, on_event: Callable[[Any], None]) -> None:
        """Send `body` and pass on each event, until the stream ends. Raises `ModelError`."""
        try:
            await self._stream(body, on_event)
        except TimeoutError:
            cause = f"sent nothing for {self._endpoint.idle_seconds:g} s"
            raise failure(self._endpoint, "timeout", cause) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise failure(self._endpoint, "connection", "sent a garbled event") from None
        except (self._sdk.APIError, httpx2.HTTPError) as error:
            # Not chained: a server may echo the key, and a traceback would show it.
            raise self._translate(error) from None

    async def aclose(self) -> None:
        await self._client.close()

    async def _stream(self, body: bytes, on_event: Callable[[Any], None]) -> None:
        idle_seconds = self._endpoint.idle_seconds
        clock = asyncio.get_running_loop().time
        # The limit is on events, not bytes: keep-alive lines would reset a read timeout for ever.
        async with asyncio.timeout(idle_seconds) as idle:
            events = await self._client.post(
                self._path,
                content=body,
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
            async with events:
                await self._require_stream(events.response)
                async for event in events:
                    idle.reschedule(clock() + idle_seconds)
                    on_event(event)

    async def _require_stream(self, response: httpx2.Response) -> None:
        kind = response.headers.get("content-type", "").partition(";")[0]
        if kind not in ("application/json", "text/html"):
            return
        await response.aread()
        body = response.json() if kind == "application/json" else None
        if isinstance(body, dict) and body.get("error"):
            raise provider_failure(self._endpoint, body)
        raise failure(self._endpoint, "invalid_response", f"answered with {kind}, not a stream")

    def _translate(self, error: Any) -> ModelError:
        if isinstance(error, self._sdk.APITimeoutError):
            cause = f"accepted no connection within {CONNECT_SECONDS} s"
            return failure(self._endpoint, "connection", cause)
        if isinstance(error, self._sdk.APIConnectionError | httpx2.HTTPError):
            return failure(self._endpoint, "connection", f"failed (network): {_root(error)}")
        if isinstance(error, self._sdk.APIStatusError) and error.status_code != 200:
            response = error.response
            return provider_failure(self._endpoint, error.body, error.status_code, response.headers)
        return provider_failure(self._endpoint, error.body)

    async def _set_headers(self, request: httpx2.Request) -> None:
        """The SDKs add headers from the environment, which may be another service's credentials."""
        for name in set(request.headers).difference(_SENT_HEADERS):
            del request.headers[name]
        if self._endpoint.key:
            request.headers["authorization"] = f"Bearer {self._endpoint.key}"


@functools.cache
def _tls(trust_env: bool, *_certificates: str | None) -> ssl.SSLContext:
    """Sessions share it: one takes some 20 ms to load, and most of a megabyte."""
    return httpx2.create_ssl_context(trust_env=trust_env)


def _limits(url: str) -> httpx2.Limits:
    if urlsplit(url).scheme == "https":
        # Long enough that most tool calls do not cost a new TLS handshake.
        return httpx2.Limits(keepalive_expiry=60)
    # With no handshake to save, reuse only adds a race: llama.cpp may close a connection just
    # after a stream, when our next request is already on it.
    return httpx2.Limits(max_keepalive_connections=0)


def _root(error: BaseException) -> str:
    """The first cause in a chain: the outer ones say only "Connection error"."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, BaseExceptionGroup):
        return _root(error.exceptions[0])
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__
