"""What a call sends in. Tracked files are stored on the way, so they need not be read back."""

import asyncio
from collections.abc import AsyncIterator

from geode_sandbox.core.files import from_workspace
from geode_sandbox.sandbox.channel import Body
from geode_sandbox.sandbox.outcome import Outcome
from geode_sandbox.store.blobs import Deposit, Kept
from geode_sandbox.tools.receipts.tracker import Tracker
from geode_sandbox.tools.tool import Order

_INLINE_BYTES = 256 * 1024


class Cargo:
    def __init__(self, order: Order, tracker: Tracker, deposit: Deposit) -> None:
        self.body: Body | None = order.stdin if order.content is None else order.content
        self._content, self._tracker, self._deposit = order.content, tracker, deposit
        self._sent: dict[str, Kept] = {}
        self._keeping: asyncio.Future[Kept] | None = None
        self._committing: asyncio.Future[None] | None = None
        path = order.request.get("path", "")
        if order.items is not None:
            pieces = tracker.send(order.items, path, deposit, self._sent, order.item_flags)
            self.body = self._then_commit(pieces)
        elif self._is_large and tracker.tracks(from_workspace(path)):
            self._keep_in_thread()

    async def rest(self) -> None:
        """Until this has returned, a thread may be using the deposit."""
        if thread := self._keeping or self._committing:
            await asyncio.gather(thread, return_exceptions=True)

    async def delivered(self, outcome: Outcome) -> dict[str, Kept]:
        """The files that are known to hold just what was sent."""
        is_as_sent = outcome.alone and outcome.status == "ok" and not outcome.failures
        if self._committing:
            await self._committing
        if self._content is None:
            return self._sent if is_as_sent else {}
        if not (is_as_sent and self._tracker.tracks(outcome.path)):  # A link may have led out.
            self._deposit.discard()
            return {}
        if self._is_large:
            return {outcome.path: await (self._keeping or self._keep_in_thread())}
        return {outcome.path: self._keep()}

    @property
    def _is_large(self) -> bool:
        return len(self._content or b"") > _INLINE_BYTES

    async def _then_commit(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """A large tree goes into the store while the guest is still writing and listing it."""
        async for piece in pieces:
            yield piece
        if self._deposit.is_heavy:
            loop = asyncio.get_running_loop()
            self._committing = loop.run_in_executor(None, self._deposit.commit)

    def _keep_in_thread(self) -> asyncio.Future[Kept]:
        self._keeping = asyncio.get_running_loop().run_in_executor(None, self._keep)
        return self._keeping

    def _keep(self) -> Kept:
        data = self._content or b""
        self._deposit.write(data, len(data))
        kept = self._deposit.end_file(self._tracker.index.stored)
        self._deposit.sync()
        return kept
