"""Work that must reach its end, even where whoever waits for it is cancelled."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


async def to_the_end(work: Awaitable[T], on_cancel: Callable[[], object] = bool) -> T:
    """A cancel calls `on_cancel`, and is raised only once the work has ended."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        on_cancel()
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:
                continue
        if not task.cancelled():
            task.exception()
        raise


async def in_thread(function: Callable[[], T]) -> T:
    """A thread cannot be stopped, so nothing that it uses is cleaned up before it ends."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, function))


async def each_in_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await in_thread(lambda: next(pieces, None))) is not None:
        yield piece
