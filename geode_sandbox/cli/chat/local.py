"""A chat's session, held by this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from geode_sandbox.cli.chat.partner import Partner
from geode_sandbox.core.results import RunResult
from geode_sandbox.supervisor.session import Session


class _Local(Session):
    async def review(self, release: bool, reason: str) -> RunResult:
        return self.release() if release else self.reject(reason)


@asynccontextmanager
async def open_here(is_new: bool, **options: Any) -> AsyncIterator[Partner]:
    async with (_Local.open if is_new else _Local.resume)(**options) as session:
        assert isinstance(session, _Local)
        yield session
