"""`gc`: clearing away what is expired or orphaned, and nothing that is open or not yet applied."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from geode_sandbox.core.errors import EngineError
from geode_sandbox.sandbox import leftovers
from geode_sandbox.sandbox.engine import Engine, connect
from geode_sandbox.store.blobs import Blobs
from geode_sandbox.store.journal import expire_journals
from geode_sandbox.store.sessions import SessionBusy, SessionLock, Sessions
from geode_sandbox.store.state import StateFolder, open_state
from geode_sandbox.store.surveys import remove_unused_surveys
from geode_sandbox.supervisor import lifecycle
from geode_sandbox.supervisor.housekeeping import forget
from geode_sandbox.supervisor.records import Records
from geode_sandbox.tools.closer import give_up

IDLE_DAYS = 7
RECORD_DAYS = 30
_DAY = 86400


@dataclass
class Collected:
    containers: list[str] = field(default_factory=list)
    """The sessions that lost their container, and kept their records."""
    sessions: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Those that would have lost something, but have changes not yet applied."""
    images: int = 0
    volumes: int = 0
    blobs: int = 0


async def collect(idle_days: float = IDLE_DAYS, record_days: float = RECORD_DAYS) -> Collected:
    state, engine, collected = open_state(), connect(), Collected()
    with engine.explained():
        housed = leftovers.housed_sessions(engine, state.owner)
        for record in Sessions(state).all():
            idle = (time.time() - record.used_at) / _DAY
            expired = idle >= record_days
            if record.is_open or expired or (record.id in housed and idle >= idle_days):
                with suppress(SessionBusy):
                    await _retire(engine, state, record.id, expired, collected)
        known = {record.id for record in Sessions(state).all()}
        for name in housed - known - set(collected.sessions):
            with suppress(SessionBusy), SessionLock(state, name, patience=0):
                if name not in {record.id for record in Sessions(state).all()}:
                    leftovers.remove_containers(engine, state.owner, name)
                    collected.containers.append(name)
        in_use = {record.image for record in Sessions(state).all()}
        collected.images = leftovers.remove_copies(engine, state.owner, in_use)
        collected.images += leftovers.remove_old_images(engine, in_use, max(idle_days, IDLE_DAYS))
        collected.volumes = leftovers.remove_unused_volumes(engine, state.owner)
    collected.blobs = _tidy_state(state)
    return collected


async def _retire(
    engine: Engine, state: StateFolder, name: str, expired: bool, collected: Collected
) -> None:
    record = Records.find(name).record
    if record.is_open and record.epoch:
        # Its supervisor died. What its calls changed goes on record before anything is removed.
        with suppress(EngineError):
            async with lifecycle.reopen(name, {}, lifecycle.Watchers(), patient=False):
                pass
    with SessionLock(state, name, patience=0):
        records = Records.find(name)
        if records.record.options["keep"] and (records.unapplied() or records.log.unsettled):
            collected.kept.append(name)
            return
        if leftovers.remove_containers(engine, state.owner, name) or record.container:
            collected.containers.append(name)
        for receipt in records.log.unfinished():
            give_up(records.log, receipt)
        if expired and not records.unapplied() and not records.log.unsettled:
            forget(records)
            collected.sessions.append(name)
        elif records.record.container or records.record.is_open:
            records.update(container="", is_open=False, used=False)


def _tidy_state(state: StateFolder) -> int:
    blobs = Blobs(state)
    removed = blobs.remove_unheld(blobs.everything())
    remove_unused_surveys(state)
    expire_journals(state)
    for database in (state.receipts, state.checkpoints, state.timeline, state.evidence):
        database.shrink()
    return removed
