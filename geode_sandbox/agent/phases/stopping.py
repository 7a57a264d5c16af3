"""However a turn stops, its reason is put on record."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from geode_sandbox.agent.endings import Ending
from geode_sandbox.agent.phases.parts import Turn
from geode_sandbox.core.errors import EngineError, StorageError


@contextmanager
def recording_the_ending(turn: Turn) -> Iterator[None]:
    """Only a cancel, or a fault of ours, goes on past it."""
    try:
        yield
    except Ending as ending:
        _record(turn, ending)
    except StorageError as error:
        _record(turn, Ending("checkpoint_failed", str(error)))
    except EngineError as error:
        _record(turn, Ending("internal_error", str(error)))
    except asyncio.CancelledError:
        _record(turn, Ending("user_cancelled"))
        raise
    except Exception as error:
        _record(turn, Ending("internal_error", repr(error)))
        raise


@asynccontextmanager
async def within_the_time_budget(turn: Turn) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(turn.budgets.seconds_left()) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        await turn.catch_up()  # The call that was running has been killed, and has its receipt.
        raise turn.budgets.expiry() from None


def _record(turn: Turn, ending: Ending) -> None:
    reason = ending.reason
    turn.progress.end(reason, ending.error, ending.exit_code)
    turn.conversation.journal.attest("turn_ended", reason, reason=reason, error=ending.error)
    try:
        turn.save()
    except StorageError as error:
        # The last checkpoint stands, and it is one that `resume` can go on from.
        turn.progress.end("checkpoint_failed", str(error))
