"""The one place where a session's parts are wired together, and taken apart again."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from geode_sandbox.config.policy import Policy
from geode_sandbox.core.errors import EngineError, StorageError
from geode_sandbox.core.events import Event, Notice, Observer, Working
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.tasks import in_thread, to_the_end
from geode_sandbox.models.providers import PROVIDERS
from geode_sandbox.sandbox.engine import connect
from geode_sandbox.sandbox.sandbox import Sandbox
from geode_sandbox.store.journal import Journal
from geode_sandbox.store.sessions import SessionLock, SessionRecord, Sessions, new_id
from geode_sandbox.store.state import open_state
from geode_sandbox.supervisor.agent import Agent, ModelLoader
from geode_sandbox.supervisor.housekeeping import forget
from geode_sandbox.supervisor.opening import Opener, gather, identity_of
from geode_sandbox.supervisor.options import Options
from geode_sandbox.supervisor.records import Records
from geode_sandbox.tools.approvals import Approvals, Approver
from geode_sandbox.tools.closer import Closer, give_up
from geode_sandbox.tools.executor import Executor
from geode_sandbox.tools.gates import Context
from geode_sandbox.tools.plan import AGENT_TOOLS, Plan
from geode_sandbox.tools.recorder import Recorder
from geode_sandbox.tools.tracker import Tracker

Provide = Callable[[Opener], Awaitable[tuple[Sandbox, Tracker]]]


class Watchers(NamedTuple):
    approver: Approver | None = None
    observer: Observer | None = None

    def emit(self, event: Event) -> None:
        if self.observer:
            self.observer(event)


class Wiring(NamedTuple):
    records: Records
    policy: Policy
    options: Options
    watchers: Watchers
    plan: Plan
    recorder: Recorder
    executor: Executor
    agent: Agent


@asynccontextmanager
async def start(
    name: str | None, repo: Path | None, options: Options, policy: Policy, watchers: Watchers
) -> AsyncIterator[Wiring]:
    name, state = new_id(name), open_state()
    async with ModelLoader(options) as loader:
        options = options.overridden({"model": loader.name})
        engine = await in_thread(connect)
        ingredients = await gather(engine, state, options.image, repo, policy, watchers.emit)
        record = SessionRecord(
            id=name,
            title=(options.task or options.title)[:200],
            repo=ingredients.repo,
            options=options.model_dump(),
            policy=policy.model_dump(),
            **identity_of(ingredients.image, policy),
        )
        with SessionLock(state, name):
            Sessions(state).add(record)
            provide = partial(Opener.new, ingredients=ingredients)
            async with _running(Records(state, record), watchers, loader, provide) as wiring:
                yield wiring


@asynccontextmanager
async def reopen(
    name: str | None,
    changes: dict[str, Any],
    watchers: Watchers,
    rebuild: bool = False,
    patient: bool = True,
) -> AsyncIterator[Wiring]:
    """Unless `patient`, a call that is still running from before is killed, not waited for."""
    state = open_state()
    name = Sessions(state).find(name).id
    with SessionLock(state, name):
        records = Records.find(name)  # Read again: its last holder may have changed it.
        options = Options(**records.record.options)
        if changes.get("model"):
            options = options.model_copy(update={"base_url": None})
        options = options.overridden(changes)
        async with ModelLoader(options, eager=False) as loader:
            records.update(is_open=True, options=options.model_dump())
            provide = partial(Opener.again, rebuild=rebuild)
            async with _running(records, watchers, loader, provide, patient) as wiring:
                yield wiring


@asynccontextmanager
async def branch(parent: Wiring, name: str | None, keep: bool) -> AsyncIterator[Wiring]:
    state, original = parent.records.state, parent.records.record
    options = parent.options.overridden({"keep": keep})
    record = SessionRecord(
        id=new_id(name),
        status=original.status,
        title=original.title,
        repo=original.repo,
        options=options.model_dump(),
        policy=original.policy,
        image=original.image,
        user=original.user,
        environment=original.environment,
        forked_from=original.id,
    )
    provide = partial(
        Opener.fork,
        parent=parent.records,
        container=parent.recorder.sandbox.container,
        known=parent.recorder.closer.tracker,
    )
    with SessionLock(state, record.id):
        Sessions(state).add(record)
        records = Records(state, record)
        records.log.blobs.share(original.key, record.key)
        async with (
            ModelLoader(options, eager=False) as loader,
            _running(records, parent.watchers, loader, provide) as wiring,
        ):
            wiring.agent.inherit(parent.agent)
            yield wiring


@asynccontextmanager
async def _running(
    records: Records,
    watchers: Watchers,
    loader: ModelLoader,
    provide: Provide,
    patient: bool = True,
) -> AsyncIterator[Wiring]:
    record = records.record
    policy, options = Policy.model_validate(record.policy), Options(**record.options)
    was_new, wiring, opener = not record.epoch, None, None
    try:
        opener = Opener(records, policy, await in_thread(connect), watchers.emit)
        sandbox, tracker = await provide(opener)
        wiring = _wire(records, policy, options, watchers, loader, sandbox, tracker)
        if not patient:
            wiring.recorder.cancel()
        waiting = "Waiting for a {0.tool} call that is still running from before"
        await wiring.recorder.make_ready(lambda r: watchers.emit(Working(waiting.format(r))))
        yield wiring
    finally:
        made = opener.provisioner.sandbox if opener else None
        await to_the_end(_close(records, wiring, made, was_new))


def _wire(
    records: Records,
    policy: Policy,
    options: Options,
    watchers: Watchers,
    loader: ModelLoader,
    sandbox: Sandbox,
    tracker: Tracker,
) -> Wiring:
    record, log = records.record, records.log
    redactor = Redactor(
        os.environ.get(each.key_variable, "").strip() for each in PROVIDERS.values()
    )
    journal = Journal(records.state, record.id, redactor, lambda text: watchers.emit(Notice(text)))
    room = policy.workspace.max_stored - log.blobs.charged_to(record.key)
    recorder = Recorder(sandbox, Closer(log, tracker, redactor, room))
    context = Context(policy, Approvals(watchers.approver, journal), log.unsettled)
    executor = Executor(context, recorder, journal, redactor, watchers.observer)
    plan = AGENT_TOOLS.bound_to(policy)
    agent = Agent(records, options, loader, plan, executor, journal, redactor, watchers.emit)
    journal.note("session_opened", container=record.container)
    return Wiring(records, policy, options, watchers, plan, recorder, executor, agent)


async def _close(
    records: Records, wiring: Wiring | None, sandbox: Sandbox | None, was_new: bool
) -> None:
    """Whatever has failed, no container is left running, and no half-made session is listed."""
    record = records.record
    if wiring:
        with suppress(EngineError, StorageError):  # `resume` finds what this would have.
            await wiring.recorder.finish()
    is_recorded = sandbox is not None and sandbox.container.id == record.container
    keep = is_recorded and (record.options["keep"] or (wiring is None and not was_new))
    if sandbox:
        # With the engine out of reach, the lease ends the guest.
        with suppress(EngineError):
            await (sandbox.stop() if keep else sandbox.remove())
    with suppress(StorageError):
        if not record.epoch and not records.log.count:
            await in_thread(lambda: forget(records))
        elif keep or not is_recorded:
            records.update(is_open=False)
        else:
            for receipt in records.log.unfinished():
                give_up(records.log, receipt)
            records.update(is_open=False, container="")
