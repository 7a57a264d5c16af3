"""How a viewer sees an open session's screen: each connection to a socket gets one picture."""

import asyncio
from contextlib import closing
from pathlib import Path

from geode_sandbox.core.sockets import short_address
from geode_sandbox.store.state import StateFolder

_PATIENCE = 10


def screen_socket(state: StateFolder, key: int) -> Path:
    """By the session's key, as a socket's path has room for only about 100 bytes."""
    return state.subfolder("screens") / str(key)


async def live_screen(state: StateFolder, key: int) -> bytes:
    """Empty where the session is not open, or has not used its desktop."""
    try:
        async with asyncio.timeout(_PATIENCE):
            with short_address(screen_socket(state, key)) as address:
                reader, writer = await asyncio.open_unix_connection(address)
            with closing(writer):
                return await reader.read()
    except OSError:
        return b""
