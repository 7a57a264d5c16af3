"""Resource-key locks. Calls that conflict run in the order that they came; others run together."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from geode_sandbox.guest.places import within


class Claim(NamedTuple):
    resource: str
    exclusive: bool
    path: str = "/"
    """The part of the resource. A folder covers all below it."""
    narrows: bool = False
    """It stands for one path, and covers them all only until that one is resolved."""

    def conflicts_with(self, other: "Claim") -> bool:
        return (
            self.resource == other.resource
            and (self.exclusive or other.exclusive)
            and (within(self.path, other.path) or within(other.path, self.path))
        )

    def __str__(self) -> str:
        key = f"path:{self.path}" if self.resource == "path" else self.resource
        return f"{key} {'exclusive' if self.exclusive else 'shared'}"


WHOLE_WORKSPACE = Claim("workspace", True)
ANY_READ = Claim("workspace", False), Claim("path", False)


class Ticket:
    """A place in the queue. It holds all its keys once nothing ahead of it conflicts with any."""

    def __init__(self, table: "LockTable", claims: tuple[Claim, ...]) -> None:
        self.claims = claims
        self._table = table

    @property
    def is_granted(self) -> bool:
        return not self._blocked(self.claims)

    @property
    def path_is_contended(self) -> bool:
        """Whether knowing its exact path could let it, or another, start sooner."""
        paths = tuple(claim for claim in self.claims if claim.narrows)
        if paths and not self.is_granted:
            return True  # Others may join while it waits.
        return any(other is not self and other.conflicts(paths) for other in self._table.queue)

    def conflicts(self, claims: tuple[Claim, ...]) -> bool:
        return any(mine.conflicts_with(theirs) for mine in self.claims for theirs in claims)

    async def granted(self) -> None:
        await self._table.until(lambda: self.is_granted)

    async def paths_are_steady(self) -> None:
        """Wait for the calls ahead that could move a link, and so change what a path means."""
        others = tuple(claim for claim in self.claims if claim.resource != "path")
        await self._table.until(lambda: not self._blocked(others))

    def narrow(self, path: str) -> None:
        self.claims = narrowed(self.claims, path)
        self._table.notify()

    def leave(self, *_: object) -> None:
        if self in self._table.queue:
            self._table.queue.remove(self)
            self._table.notify()

    def _blocked(self, claims: tuple[Claim, ...]) -> bool:
        queue = self._table.queue
        return any(ahead.conflicts(claims) for ahead in queue[: queue.index(self)])


class LockTable:
    def __init__(self) -> None:
        self.queue: list[Ticket] = []
        self._changed = asyncio.Event()

    def join(self, claims: tuple[Claim, ...]) -> Ticket:
        self.queue.append(ticket := Ticket(self, claims))
        return ticket

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


def narrowed(claims: tuple[Claim, ...], path: str) -> tuple[Claim, ...]:
    return tuple(each._replace(path=path) if each.narrows else each for each in claims)
