"""A session's model and conversation, and the turns that it runs."""

import asyncio
from contextlib import suppress
from datetime import date
from functools import cached_property

from geode_sandbox.agent import telling
from geode_sandbox.agent.catching_up import catch_up, was_settled
from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.endings import is_finished
from geode_sandbox.agent.prompt import Surroundings, system_prompt
from geode_sandbox.agent.turn import Limits, Turn
from geode_sandbox.agent.verify import changed_tests
from geode_sandbox.config.policy import Policy
from geode_sandbox.core.errors import EngineError, StorageError, UsageError
from geode_sandbox.core.events import Notice, Observer, Working
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.core.results import RunResult
from geode_sandbox.core.tasks import in_thread
from geode_sandbox.models.base import Model
from geode_sandbox.models.catalog import ModelChoice, choose_model
from geode_sandbox.store.checkpoints import Checkpoints
from geode_sandbox.store.journal import Journal
from geode_sandbox.supervisor import networking
from geode_sandbox.supervisor.options import Options, checked_task
from geode_sandbox.supervisor.records import Records
from geode_sandbox.tools.executor import Executor
from geode_sandbox.tools.plan import Plan


class ModelLoader:
    """An SDK takes a second to import, so a new session does that while its container starts."""

    def __init__(self, options: Options, eager: bool = True) -> None:
        self._options, self._eager = options, eager
        self._loading: asyncio.Future[Model] | None = None

    @property
    def name(self) -> str | None:
        return None if self._options.model is None else self._choice.name

    async def check(self) -> None:
        """Refuse a wrong model, or a budget that cannot be kept, before anything is stored."""
        choice = self._choice
        if self._options.budget is None:
            return
        model = await in_thread(choice.load)
        await model.aclose()
        if not model.priced:
            raise UsageError(
                f"The price of {model.name} is not known, so --budget cannot be kept. "
                "Limit the run with --max-turns instead."
            )

    async def model(self, replies_so_far: int) -> Model:
        return await asyncio.shield(self._load(replies_so_far))

    async def __aenter__(self) -> "ModelLoader":
        if self._eager and self._options.model:
            await self.check()
            self._load(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._loading and self._loading.done() and not self._loading.exception():
            await self._loading.result().aclose()

    @cached_property
    def _choice(self) -> ModelChoice:
        if self._options.model is None:
            raise UsageError(
                "The session has no model. Give one with -m, or with model= in Python."
            )
        return choose_model(self._options.model, self._options.base_url)

    def _load(self, replies_so_far: int) -> asyncio.Future[Model]:
        if self._loading is None:
            loop = asyncio.get_running_loop()
            self._loading = loop.run_in_executor(None, self._choice.load, replies_so_far)
        return self._loading


class Agent:
    def __init__(
        self,
        records: Records,
        options: Options,
        loader: ModelLoader,
        plan: Plan,
        executor: Executor,
        journal: Journal,
        redactor: Redactor,
        emit: Observer,
    ) -> None:
        self._records, self._options, self._loader, self._plan = records, options, loader, plan
        self._executor, self._journal = executor, journal
        self._redactor, self._emit = redactor, emit
        self._one_turn_at_a_time = asyncio.Lock()
        self._has_run = False

    @cached_property
    def conversation(self) -> Conversation:
        record, log = self._records.record, self._records.log
        checkpoints = Checkpoints(self._records.state, record.id, self._redactor)
        conversation = Conversation(checkpoints, self._journal)
        is_blank = record.status != "idle" and not conversation.messages
        if is_blank and any(receipt.call_id for receipt in log.closed()):
            raise StorageError(
                f"The checkpoint of session {record.id} is missing, and starting its task over "
                "would repeat its calls. Restore checkpoints.db from a backup. `diff` and `apply` "
                "still give its changes."
            )
        return conversation

    async def run(self, task: str | None) -> RunResult:
        async with self._one_turn_at_a_time:
            conversation = self.conversation
            if conversation.messages and not self._has_run:
                newer = self._records.log.with_changes(conversation.state.receipts_told)
                if text := telling.kept_changes(newer):
                    self._emit(Notice(text))
            self._has_run = True
            if task is None and not conversation.messages:
                task = self._options.task
            if task is not None:
                await self._run_turn(self._redactor.text(checked_task(task)))
            elif conversation.messages and not self.is_finished:
                await self._run_turn(None)
            else:
                self._rest()
            return self.result()

    @property
    def is_finished(self) -> bool:
        ended = is_finished(self.conversation.state.turn.reason)
        return ended and not was_settled(self.conversation, self._records.log)

    def result(self) -> RunResult:
        state, changed = self.conversation.state, self._records.workspace_changes().files
        return RunResult(
            session=self._records.record.id,
            status=self._status,
            answer=state.turn.answer,
            verified=state.turn.verified,
            changed=changed,
            cost_usd=state.cost_usd,
            usage=state.usage,
            rounds=state.turn.rounds,
            error=state.turn.error,
            exit_code=state.turn.exit_code,
            changed_tests=changed_tests(changed),
        )

    def bequeath(self, fork: str) -> None:
        """Give a fork a copy of the conversation, level with the receipts. Ours is untouched."""
        if self._one_turn_at_a_time.locked():
            raise UsageError("The session is in the middle of a turn. Wait for it, or cancel it.")
        if not self.conversation.messages:
            return
        state, redactor = self._records.state, self._redactor
        journal = Journal(state, fork, redactor, lambda text: self._emit(Notice(text)))
        copy = Conversation(Checkpoints(state, fork, redactor), journal)
        copy.messages = list(self.conversation.messages)
        copy.state = self.conversation.state.model_copy(deep=True)
        catch_up(copy, self._records.log, [])
        copy.state.receipts_told = 0
        copy.save()

    @property
    def _status(self) -> str:
        reason = self.conversation.state.turn.reason
        return "completed" if reason in ("natural", "forced_text") else reason or "idle"

    def _rest(self) -> None:
        name = self._records.record.id
        how = "has finished its turn" if self.conversation.messages else "has no task"
        remedy = f'To go on, give a prompt: geode-sandbox resume {name} "PROMPT"'
        self._emit(Notice(f"Session {name} {how}, so nothing was run. {remedy}"))
        # A crash may have come between the turn's last checkpoint and this.
        self._records.update(status=self._status)

    async def _run_turn(self, task: str | None) -> None:
        options, record = self._options, self._records.record
        self._emit(Working("Loading the model's SDK"))
        model = await self._loader.model(self.conversation.state.replies)
        surroundings = Surroundings(
            has_repo=record.repo is not None,
            is_root=record.user in ("root", "0"),
            network=networking.describe(Policy.model_validate(record.policy)),
            check=options.check,
        )
        turn = Turn(
            session=record.id,
            conversation=self.conversation,
            model=model,
            plan=self._plan,
            executor=self._executor,
            journal=self._journal,
            limits=Limits(options.check, options.check_timeout, options.budget, options.max_turns),
            system_prompt=lambda: system_prompt(surroundings, date.today()),
            emit=self._emit,
        )
        # What stays on record if this process dies.
        self._records.update(status="interrupted", title=record.title or (task or "")[:200])
        try:
            await turn.run(task)
            with suppress(EngineError, StorageError):  # The turn has already said so.
                await self._executor.recorder.look(thorough=True)
        finally:
            with suppress(StorageError):
                self._records.update(status=self._status)
