"""How much this process's memory grows while something runs."""

import asyncio
import os
from collections.abc import Awaitable
from pathlib import Path


async def growth_during(work: Awaitable[object]) -> int:
    """The peak, in bytes, above what it was at the start."""
    start = peak = resident()
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=0.02)
        peak = max(peak, resident())
    task.result()
    return peak - start


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
