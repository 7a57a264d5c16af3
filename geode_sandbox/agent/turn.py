"""One user prompt, from the first request to the verified answer."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from geode_sandbox.agent.asking import Asker, ending_for
from geode_sandbox.agent.budgets import Budgets
from geode_sandbox.agent.catching_up import catch_up, close_batch, open_batch, up_to_date
from geode_sandbox.agent.compaction import Compactor
from geode_sandbox.agent.conversation import Conversation
from geode_sandbox.agent.endings import Ending
from geode_sandbox.agent.freezing import freeze, keep_current
from geode_sandbox.agent.prompt import Briefing
from geode_sandbox.agent.sizes import reply_tokens
from geode_sandbox.agent.state import Candidate, Held, TurnState
from geode_sandbox.agent.steps import ModelMiddleware, Step, through_middleware
from geode_sandbox.agent.verify import Verifier
from geode_sandbox.core.errors import EngineError, StorageError
from geode_sandbox.core.events import ModelSaid, ModelText, Notice, Observer, Working
from geode_sandbox.core.messages import ToolCall
from geode_sandbox.core.receipts import new_operation
from geode_sandbox.core.results import CallResult
from geode_sandbox.models.base import Effort, Model, ModelError, Reply, Request
from geode_sandbox.tools.calls.executor import Executor
from geode_sandbox.tools.plan import Plan

MAX_REVISIONS = 2

_OVERFLOW_RECOVERIES = 2
_PAUSE_WHEN_FAILING = 1
_LAST_ROUND = (
    "This is your last reply, and no tool can be called in it. Say what is done and what is not."
)
_RENEWED = "Your rounds and your time have been renewed, and you can call tools. Go on."
_OVER_LIMIT = CallResult("error", "The run had reached its limit, so this call did not run.")


@dataclass(frozen=True)
class Turn:
    session: str
    conversation: Conversation
    model: Model
    effort: Effort
    middleware: Sequence[ModelMiddleware]
    plan: Plan
    briefing: Briefing
    executor: Executor
    budgets: Budgets
    verifier: Verifier
    emit: Observer
    child: int | None = None
    parent: "Turn | None" = None

    async def run(self, prompt: str | None) -> None:
        """With no prompt, it goes on with the last turn. The conversation keeps the outcome."""
        try:
            await self._prepare_input(prompt)
            await self._rounds_in_time()
        except Ending as ending:
            self._end(ending)
        except StorageError as error:
            self._end(Ending("checkpoint_failed", str(error)))
        except EngineError as error:
            self._end(Ending("internal_error", str(error)))
        except asyncio.CancelledError:
            self._end(Ending("user_cancelled"))
            raise
        except Exception as error:
            self._end(Ending("internal_error", repr(error)))
            raise

    async def _rounds(self) -> None:
        """It ends only by raising `Ending`."""
        while True:
            if candidate := self.conversation.state.turn.candidate:
                await self._terminate(candidate)
            may_call = await self._prepare_call()
            reply = await self._call_provider(may_call)
            if reply.message.calls:
                began = time.monotonic()
                results = await self._process_tools(reply.message.calls, may_call)
                await self._observe(reply.message.calls, results, time.monotonic() - began)
            elif reply.stop == "pause":
                self.conversation.state.turn.guards.observe_pause()
            else:
                self._propose(reply, may_call)

    async def _prepare_input(self, prompt: str | None) -> None:
        conversation, state = self.conversation, self.conversation.state
        log, journal = self.executor.recorder.log, self.conversation.journal
        if not conversation.messages:
            state.receipts_told = log.count
        await self._catch_up()
        keep_current(conversation, self.briefing, self.plan, self.model.name)
        if prompt is not None:
            for text in () if state.turns else self.briefing.opening():
                conversation.say(text)
            state.turns += 1
            state.turn = TurnState(prompt_at=len(conversation.messages), receipts_before=log.count)
            journal.announce("user_input", text=prompt)
            conversation.say(prompt)
        elif state.turn.reason in ("max_rounds", "time_budget_expired"):
            state.turn.rounds, state.turn.seconds = 0, 0
            if not state.turn.candidate:
                conversation.say(_RENEWED)
        state.turn.reason = state.turn.error = None
        journal.announce("turn_started")
        self._save()

    async def _rounds_in_time(self) -> None:
        try:
            async with asyncio.timeout(self.budgets.seconds_left()) as limit:
                await self._rounds()
        except TimeoutError:
            if not limit.expired():
                raise
        await self._catch_up()  # The call that was running has been killed, and has its receipt.
        raise self.budgets.expiry()

    async def _prepare_call(self) -> bool:
        """Gives whether this round may call tools."""
        self.budgets.check()
        self.budgets.check_handoff()
        await self.compactor.fit()
        self.budgets.purse.check()
        if limit := self.budgets.why_last_round():
            self.emit(Notice(f"This is the last round that {limit} allows: it has no tools."))
            self.conversation.say(_LAST_ROUND)
        return not limit

    async def _call_provider(self, may_call: bool) -> Reply:
        purpose, overflows = "child" if self.child else "turn", 0
        while True:
            step = await through_middleware(self._snapshot(may_call), self.middleware)
            self.emit(Working(f"Waiting for {self.model.name}"))
            try:
                reply = await self._asker.ask(self.model, step.request, purpose, self._stream)
                break
            except ModelError as error:
                if error.kind != "context_overflow" or overflows == _OVERFLOW_RECOVERIES:
                    raise ending_for(error) from error
            await self.compactor.recover(overflows := overflows + 1)
        self.conversation.state.turn.rounds += 1
        if reply.stop == "refusal":
            raise Ending("model_refusal", f"The model refused the task. {reply.detail}".strip())
        self.conversation.add_reply(reply.message, reply.usage)
        if reply.message.calls and reply.message.text.strip():
            self.emit(ModelSaid(reply.message.text))
        return reply

    async def _process_tools(self, calls: tuple[ToolCall, ...], may_call: bool) -> list[CallResult]:
        conversation, executor = self.conversation, self.executor
        conversation.state.pending = [new_operation() for _ in calls]
        batch = open_batch(
            conversation, self.plan, self.budgets.purse.conversation.state.replies, self.child
        )
        conversation.personal.update(str(call.call_id) for call in batch if call.is_personal)
        self._save()
        try:
            self.budgets.check()
            if not may_call:
                raise self.budgets.expiry()
        except Ending:
            close_batch(conversation, [_OVER_LIMIT] * len(calls))
            raise
        conversation.journal.announce("act", tools=[call.name for call in calls])
        done = await executor.run_batch(batch)
        # A rewrite may have made a call personal.
        conversation.personal.update(str(call.call_id) for call in batch if call.is_personal)
        await executor.raise_if_broken(list(done.values()))
        results = [await up_to_date(executor, done[call.operation]) for call in batch]
        close_batch(conversation, results)
        conversation.state.receipts_told = executor.recorder.log.count
        return results

    async def _observe(
        self, calls: tuple[ToolCall, ...], results: list[CallResult], seconds: float
    ) -> None:
        guards = self.conversation.state.turn.guards
        self.conversation.journal.announce("observe", statuses=[each.status for each in results])
        is_personal = any(call.id in self.conversation.personal for call in calls)
        if warning := guards.observe(calls, results, seconds, is_personal):
            self.conversation.say(warning)
        self._save()
        if guards.is_failing:
            await asyncio.sleep(_PAUSE_WHEN_FAILING)

    def _propose(self, reply: Reply, may_call: bool) -> None:
        """Saved first, so that after a stop during the check, the same answer is checked again."""
        turn, text = self.conversation.state.turn, reply.message.text
        turn.answer, turn.verified = "" if self.verifier.may_hold else text, None
        turn.candidate = Candidate(text=text, is_cut=reply.stop == "length", is_forced=not may_call)
        self._save()

    async def _terminate(self, candidate: Candidate) -> None:
        """Raises `Ending`, unless the answer is to be revised."""
        conversation, turn = self.conversation, self.conversation.state.turn
        verdict = await self.verifier.decide(candidate, conversation, self._asker)
        verified, problem = verdict.verified, verdict.problem
        conversation.state.receipts_told = self.executor.recorder.log.count
        summary = problem or ("passed" if verified else "nothing checked it")
        conversation.journal.attest("verification", summary, verified=verified, problem=problem)
        turn.candidate = None
        if verdict.is_held:
            turn.held = Held(candidate=candidate, verified=verified, problem=problem)
            raise Ending("external_verification_required", problem)
        turn.answer, turn.verified = candidate.text, verified
        if verified is not False:
            raise Ending("forced_text" if candidate.is_forced else "natural")
        if not verdict.feedback or turn.revisions >= MAX_REVISIONS or candidate.is_forced:
            raise Ending("unverified", problem)
        turn.revisions += 1
        self.emit(Notice(f"{problem} Revision {turn.revisions} of {MAX_REVISIONS}."))
        conversation.say(verdict.feedback)
        self._save()

    def _end(self, ending: Ending) -> None:
        turn, reason = self.conversation.state.turn, ending.reason
        turn.end(reason, ending.error, ending.exit_code)
        self.conversation.journal.attest("turn_ended", reason, reason=reason, error=ending.error)
        try:
            self._save()
        except StorageError as error:
            # The last checkpoint stands, and it is one that `resume` can go on from.
            turn.end("checkpoint_failed", str(error))

    def _snapshot(self, may_call: bool) -> Step:
        state = self.conversation.state
        request = Request(
            system=state.system,
            messages=self.conversation.visible(),
            tools=state.tools,
            allow_tools=may_call,
            max_output_tokens=reply_tokens(self.model.context_window),
            effort=self.effort,
            cache_key=self.session,
        )
        return Step(
            session=self.session,
            turn=state.turns,
            number=self.budgets.purse.conversation.state.replies + 1,
            round=state.turn.rounds + 1,
            verify_attempt=state.turn.revisions + 1,
            model=self.model.name,
            plan_hash=state.plan_hash,
            plan_generation=state.plan_generation,
            seconds_left=self.budgets.seconds_left(),
            budget=self.budgets.purse.budget,
            request=request,
        )

    async def _catch_up(self) -> None:
        news = [] if self.child else self.executor.take_news()
        await catch_up(self.conversation, self.executor, news)

    def _stream(self, text: str) -> None:
        if not self.verifier.may_hold:
            self.emit(ModelText(text))

    def _save(self) -> None:
        self.budgets.tick()
        self.conversation.save()
        if self.parent:  # The time and money that a child spends are on its parent's account.
            with suppress(StorageError):
                self.parent._save()

    @cached_property
    def _asker(self) -> Asker:
        return Asker(self.budgets, self.conversation.journal, self.emit)

    @cached_property
    def compactor(self) -> Compactor:
        conversation, executor = self.conversation, self.executor
        return Compactor(
            conversation,
            self.model,
            self._asker,
            executor.hooks,
            executor.recorder.log,
            refreeze=lambda: freeze(conversation, self.briefing),
        )
