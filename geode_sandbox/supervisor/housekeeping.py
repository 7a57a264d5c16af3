"""`rm` and `settle`: what can be done to a session that is not open."""

from typing import TYPE_CHECKING

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.receipts import Receipt
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.journal import remove_journals
from geode_sandbox.store.sessions import SessionLock, Sessions
from geode_sandbox.store.state import StateFolder, open_state
from geode_sandbox.supervisor.records import Records

if TYPE_CHECKING:
    from geode_sandbox.sandbox.engine import Engine


def remove(names: list[str]) -> list[str]:
    """Remove sessions: their containers and all their records. Gives their ids."""
    from geode_sandbox.sandbox.engine import connect  # The Docker SDK is slow to import.
    from geode_sandbox.sandbox.leftovers import remove_containers

    found = {records.record.id: records for records in map(Records.find, names)}
    engine, state = connect(), open_state()
    databases = state.databases()
    with engine.explained():
        for name, records in found.items():
            with SessionLock(state, name):
                remove_containers(engine, state.owner, name)
                forget(records)
        remove_copies(engine, state)
    for database in databases:
        database.shrink()
    return list(found)


def remove_copies(engine: "Engine", state: StateFolder) -> int:
    """Remove the images made from containers that no session needs."""
    from geode_sandbox.sandbox.leftovers import copied_images, remove_images

    # In this order, and sparing the open: a copy is made before its session's record names it.
    copies, records = copied_images(engine, state.owner), Sessions(state).all()
    needed, opened = {each.image for each in records}, {each.id for each in records if each.is_open}
    spare = [image for image, name in copies.items() if image not in needed and name not in opened]
    return remove_images(engine, spare)


def forget(records: Records) -> None:
    """Delete a session's records, and the content that no other session holds."""
    record, state, blobs = records.record, records.state, records.log.blobs
    held = blobs.held_by(record.key)
    Checkpoints(state, record.id).remove()
    remove_journals(state, record.id)
    Sessions(state).remove(record)
    blobs.remove_unfinished(record.key)
    blobs.remove_unheld(held)


def settle(name: str, number: int, applied: bool) -> tuple[str, Receipt]:
    """A person's word on an uncertain receipt. It runs nothing."""
    found = Records.find(name)
    with SessionLock(found.state, found.record.id):
        log = Records.find(found.record.id).log
        if number > log.count and number <= log.count + len(log.unfinished()):
            raise UsageError(
                f"Receipt {number} is still open, and its outcome may yet be recovered. "
                f"Run `geode-sandbox resume {found.record.id}` first."
            )
        if (state := log.get(number).state) != "uncertain":
            raise UsageError(f"Receipt {number} is {state}. Only an uncertain one can be settled.")
        word = "took effect" if applied else "did not take effect"
        receipt = Receipt(
            tool="settle",
            arguments={"number": number, "applied": applied},
            outcome="ok",
            notes=[f"The call of receipt {number} {word}."],
        )
        log.close(receipt, "committed", settles=number)
    return found.record.id, receipt
