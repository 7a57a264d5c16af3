"""The one place where a session's parts are joined."""

from dataclasses import dataclass
from typing import NamedTuple

from geode_sandbox.config.hosts import PACKAGE_CLIENTS
from geode_sandbox.config.policy import Policy
from geode_sandbox.config.settings import Settings, load_settings
from geode_sandbox.core.events import Notice
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.tasks import in_thread
from geode_sandbox.hooks.chain import Hooks
from geode_sandbox.hooks.observers import Observers
from geode_sandbox.sandbox.backend import Backend, open_backend
from geode_sandbox.sandbox.images.recipe import OUR_IMAGES
from geode_sandbox.sandbox.sandbox import Sandbox
from geode_sandbox.store.journal import Journal
from geode_sandbox.supervisor.agent import Agent
from geode_sandbox.supervisor.briefing.skill_use import SessionSkills
from geode_sandbox.supervisor.mcp_roster import Roster
from geode_sandbox.supervisor.model_loader import ModelLoader
from geode_sandbox.supervisor.modes import MODES
from geode_sandbox.supervisor.networking import Network, find_packages
from geode_sandbox.supervisor.options import Options
from geode_sandbox.supervisor.session_secrets import opened_secrets, redactor_for
from geode_sandbox.supervisor.starting.opening import Opener
from geode_sandbox.supervisor.stored.records import Records
from geode_sandbox.supervisor.toolset import Toolset
from geode_sandbox.supervisor.watchers import Watchers
from geode_sandbox.tools.calls.approvals import Approvals
from geode_sandbox.tools.calls.executor import Executor
from geode_sandbox.tools.calls.gates import Context
from geode_sandbox.tools.desktops.live_screen import LiveScreen
from geode_sandbox.tools.loop import Loop
from geode_sandbox.tools.receipts.closer import Closer
from geode_sandbox.tools.receipts.recorder import Recorder
from geode_sandbox.tools.receipts.tracker import Tracker
from geode_sandbox.tools.receipts.traffic import Traffic
from geode_sandbox.tools.schedule import Scheduling
from geode_sandbox.tools.use_skill import Skills
from geode_sandbox.tools.workshop import Workshop


class Wiring(NamedTuple):
    records: Records
    policy: Policy
    options: Options
    watchers: Watchers
    redactor: Redactor
    toolset: Toolset
    recorder: Recorder
    executor: Executor
    agent: Agent
    backend: Backend


@dataclass
class HostParts:
    """All that a session has before it has a container."""

    records: Records
    policy: Policy
    options: Options
    watchers: Watchers
    redactor: Redactor
    settings: Settings
    journal: Journal
    hooks: Hooks
    observers: Observers
    approvals: Approvals
    traffic: Traffic
    network: Network
    backend: Backend
    opener: Opener
    roster: Roster

    def wire(self, loader: ModelLoader, sandbox: Sandbox, tracker: Tracker) -> Wiring:
        records, policy, options, watchers = self.records, self.policy, self.options, self.watchers
        log, redactor, journal = records.log, self.redactor, self.journal
        room = policy.workspace.max_stored - log.blobs.charged_to(records.record.key)
        workshop = Workshop(sandbox, policy, self.settings, journal, watchers.emit)
        recorder = Recorder(workshop, Closer(log, tracker, redactor, room, self.traffic))
        context = Context(policy, self.approvals, log.unsettled, self.hooks, watchers.middleware)
        executor = Executor(context, recorder, journal, redactor, watchers.on_event)
        environment = {**records.record.environment, **self.network.environment(), **options.env}
        toolset = Toolset(recorder, watchers.tools_for(options), self.roster, environment)
        agent = Agent(records, options, loader, toolset, executor, watchers)
        workshop.give(SessionSkills(records.record, toolset, executor), Skills)
        workshop.give(agent, Loop)
        workshop.give(LiveScreen(workshop, records.state, records.record.key))
        workshop.give(self.network)
        workshop.give(Scheduling(watchers.schedule))
        journal.note("session_opened", container=records.record.container)
        return Wiring(
            records,
            policy,
            options,
            watchers,
            redactor,
            toolset,
            recorder,
            executor,
            agent,
            self.backend,
        )


async def prepare(records: Records, watchers: Watchers) -> HostParts:
    record, emit = records.record, watchers.emit
    policy, options = Policy.model_validate(record.policy), Options(**record.options)
    backend = await in_thread(lambda: open_backend(options.backend))
    clients = [each for each in policy.network.allow if each in PACKAGE_CLIENTS]
    # A session must open again, for `undo` or `gc`, even where the host has lost a client.
    required = () if record.epoch or options.is_setup else clients
    is_ours = options.image in OUR_IMAGES
    packages = await find_packages(backend, clients, is_ours, required, emit)
    secrets = opened_secrets(policy, record.secrets)
    settings, roster = load_settings(), Roster(policy, lambda text: emit(Notice(text)))
    roster.add_given(options.mcp_servers)
    # A benchmark's score must not depend on what the operator keeps for their own work.
    if options.mode != "bench" and not options.is_setup:
        roster.add_configured(settings, record.repo)
    redactor = redactor_for(secrets, packages.values()).knowing(roster.tokens())
    records.log.redactor = redactor
    journal = Journal(records.state, record.id, redactor, lambda text: emit(Notice(text)))
    hooks, observers = watchers.attach(record.id, settings, journal)
    approver = watchers.approver if MODES[options.mode].may_ask else None
    approvals = Approvals(approver, journal, options.approval_timeout, hooks)
    traffic = Traffic(records.log, redactor, is_open=policy.network.mode == "open")
    network = Network(policy, secrets, packages, backend, traffic, approvals, emit)
    opener = Opener(records, policy, backend, network, emit)
    opener.provisioner.spare = watchers.spare
    return HostParts(
        records,
        policy,
        options,
        watchers,
        redactor,
        settings,
        journal,
        hooks,
        observers,
        approvals,
        traffic,
        network,
        backend,
        opener,
        roster,
    )
