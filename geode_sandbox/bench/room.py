"""Admits trials while their memory limits fit the machine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Room:
    def __init__(self, memory: float) -> None:
        self._memory, self._taken = memory, 0
        # Held while waiting, so that small trials cannot keep a large one out for ever.
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def taken(self, memory: int) -> AsyncIterator[None]:
        """One that is larger than the machine runs alone."""
        async with self._queue:
            while self._taken and self._taken + memory > self._memory:
                self._freed.clear()
                await self._freed.wait()
            self._taken += memory
        try:
            yield
        finally:
            self._taken -= memory
            self._freed.set()
