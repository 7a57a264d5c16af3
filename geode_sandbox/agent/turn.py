"""One user prompt, from the first request to the verified answer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from geode_sandbox.agent.catching_up import catch_up, close_batch
from geode_sandbox.agent.conversation import Candidate, Conversation, TurnState
from geode_sandbox.agent.endings import Ending, Reason
from geode_sandbox.agent.verify import verify
from geode_sandbox.core.errors import EngineError, StorageError
from geode_sandbox.core.events import ModelSaid, ModelText, Notice, Observer, Working
from geode_sandbox.core.messages import ToolCall, Usage
from geode_sandbox.core.receipts import new_operation
from geode_sandbox.core.results import CallResult
from geode_sandbox.core.text import counted
from geode_sandbox.models.base import Model, ModelError, Reply, Request
from geode_sandbox.models.retry import complete_with_retries
from geode_sandbox.store.journal import Journal
from geode_sandbox.tools.executor import Executor
from geode_sandbox.tools.gates import Call
from geode_sandbox.tools.plan import Plan

MAX_REVISIONS = 2

_WARNING_SHARE = 0.8
_PAUSE_WHEN_FAILING = 1
_LAST_ROUND = (
    "This is your last reply, and no tool can be called in it. Say what is done and what is not."
)
_OVER_LIMIT = CallResult("error", "The run had reached its limit, so this call did not run.")

_MODEL_ENDINGS: dict[str, Reason] = {
    "billing": "billing_error",
    "context_overflow": "context_exhausted",
}


@dataclass(frozen=True)
class Limits:
    check: str | None
    check_timeout: float
    budget: float | None
    max_rounds: int | None


@dataclass
class Turn:
    session: str
    conversation: Conversation
    model: Model
    plan: Plan
    executor: Executor
    journal: Journal
    limits: Limits
    system_prompt: Callable[[], str]
    emit: Observer

    async def run(self, prompt: str | None) -> None:
        """With no prompt, it goes on with the last turn. The conversation keeps the outcome."""
        try:
            self._prepare_input(prompt)
            while True:
                if candidate := self.conversation.state.turn.candidate:
                    await self._terminate(candidate)
                request = self._prepare_call()
                reply = await self._call_provider(request)
                if reply.message.calls:
                    began = time.monotonic()
                    results = await self._process_tools(reply.message.calls)
                    await self._observe(reply.message.calls, results, time.monotonic() - began)
                elif reply.stop != "pause":
                    self._propose(reply, request)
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

    def _prepare_input(self, prompt: str | None) -> None:
        state, log = self.conversation.state, self.executor.recorder.log
        if not self.conversation.messages:
            state.system, state.tools = self.system_prompt(), self.plan.schemas()
            state.plan_hash, state.receipts_told = self.plan.hash, log.count
        catch_up(self.conversation, log, self.executor.take_news())
        if prompt is not None:
            state.turn = TurnState()
            self.conversation.say(prompt)
        elif state.turn.reason == "max_rounds":
            state.turn.rounds = 0
        state.turn.reason = state.turn.error = None
        self.conversation.save()

    def _prepare_call(self) -> Request:
        state, max_rounds = self.conversation.state, self.limits.max_rounds
        self._check_cost()
        self._check_rounds()
        is_last = state.turn.rounds + 1 == max_rounds
        if is_last:
            self.emit(Notice("This is the last round that --max-turns allows: it has no tools."))
            self.conversation.say(_LAST_ROUND)
        return Request(
            system=state.system,
            messages=self.conversation.messages,
            tools=state.tools,
            allow_tools=not is_last,
            cache_key=self.session,
        )

    async def _call_provider(self, request: Request) -> Reply:
        def retrying(error: ModelError, attempt: int, wait: float) -> None:
            self.journal.note("retry", error=str(error), attempt=attempt)
            self.emit(Notice(f"{error} Trying again in {wait:.0f} s."))

        self.emit(Working(f"Waiting for {self.model.name}"))
        try:
            reply = await complete_with_retries(
                self.model, request, on_text=lambda t: self.emit(ModelText(t)), on_retry=retrying
            )
        except ModelError as error:
            if reason := _MODEL_ENDINGS.get(error.kind):
                raise Ending(reason, str(error)) from error
            raise Ending("model_action_required", str(error), error.exit_code) from error
        self._account_for(reply)
        if reply.stop == "refusal":
            raise Ending("model_refusal", f"The model refused the task. {reply.detail}".strip())
        self.conversation.messages.append(reply.message)
        return reply

    async def _process_tools(self, calls: tuple[ToolCall, ...]) -> list[CallResult]:
        state = self.conversation.state
        state.pending = [new_operation() for _ in calls]
        self.conversation.save()
        try:
            self._check_rounds()
            self._check_cost()
        except Ending:
            close_batch(self.conversation, dict.fromkeys(state.pending, _OVER_LIMIT))
            raise
        batch = [
            Call(
                call.name,
                call.arguments,
                self.plan,
                operation,
                state.replies,
                call.id,
                call.problem,
            )
            for call, operation in zip(calls, state.pending, strict=True)
        ]
        results = await self.executor.run_batch(batch)
        ordered = [results[call.operation] for call in batch]
        await self.executor.raise_if_broken(ordered)
        close_batch(self.conversation, results)
        state.receipts_told = self.executor.recorder.log.count
        return ordered

    async def _observe(
        self, calls: tuple[ToolCall, ...], results: list[CallResult], seconds: float
    ) -> None:
        guards = self.conversation.state.turn.guards
        if warning := guards.observe(calls, results, seconds):
            self.conversation.say(warning)
        self.conversation.save()
        if guards.is_failing:
            await asyncio.sleep(_PAUSE_WHEN_FAILING)

    def _propose(self, reply: Reply, request: Request) -> None:
        """Saved first, so that after a stop during the check, the same answer is checked again."""
        turn = self.conversation.state.turn
        turn.answer, turn.verified = reply.message.text, None
        turn.candidate = Candidate(
            text=turn.answer, is_cut=reply.stop == "length", is_forced=not request.allow_tools
        )
        self.conversation.save()

    async def _terminate(self, candidate: Candidate) -> None:
        """Raises `Ending`, unless the answer is to be revised."""
        turn, limits = self.conversation.state.turn, self.limits
        verdict = await verify(candidate, self.executor, limits.check, limits.check_timeout)
        turn.verified, turn.candidate = verdict.verified, None
        self.conversation.state.receipts_told = self.executor.recorder.log.count
        summary = verdict.problem or ("passed" if verdict.verified else "nothing checked it")
        self.journal.attest(
            "verification", summary, verified=verdict.verified, problem=verdict.problem
        )
        if verdict.verified is not False:
            raise Ending("forced_text" if candidate.is_forced else "natural")
        if not verdict.feedback or turn.revisions >= MAX_REVISIONS or candidate.is_forced:
            raise Ending("unverified", verdict.problem)
        turn.revisions += 1
        self.emit(Notice(f"{verdict.problem} Revision {turn.revisions} of {MAX_REVISIONS}."))
        self.conversation.say(verdict.feedback)
        self.conversation.save()

    def _end(self, ending: Ending) -> None:
        turn = self.conversation.state.turn
        turn.reason, turn.error, turn.exit_code = ending.reason, ending.error, ending.exit_code
        self.journal.attest("turn_ended", ending.reason, reason=ending.reason, error=ending.error)
        try:
            self.conversation.save()
        except StorageError as error:
            # The last checkpoint stands, and it is one that `resume` can go on from.
            turn.reason, turn.error = "checkpoint_failed", str(error)
            turn.exit_code = error.exit_code

    def _account_for(self, reply: Reply) -> None:
        state, message = self.conversation.state, reply.message
        state.replies += 1
        state.turn.rounds += 1
        state.usage += reply.usage or Usage()
        known = state.cost_usd is not None and reply.cost_usd is not None
        state.cost_usd = (state.cost_usd or 0) + (reply.cost_usd or 0) if known else None
        usage = reply.usage and reply.usage.model_dump()
        self.journal.note(
            "reply", text=message.text, model=reply.model, usage=usage, cost_usd=reply.cost_usd
        )
        if message.calls and message.text.strip():
            self.emit(ModelSaid(message.text))
        self._warn_of_cost()

    def _warn_of_cost(self) -> None:
        state, budget = self.conversation.state, self.limits.budget
        cost = state.cost_usd
        if budget is None or cost is None or state.warned_of_budget == budget:
            return
        if _WARNING_SHARE * budget <= cost < budget:
            state.warned_of_budget = budget
            self.journal.note("cost_warning", cost_usd=cost, budget=budget)
            self.emit(Notice(f"{cost / budget:.0%} of the ${budget:g} budget is spent."))

    def _check_rounds(self) -> None:
        max_rounds = self.limits.max_rounds
        if max_rounds is not None and self.conversation.state.turn.rounds >= max_rounds:
            error = f"It has had the {counted(max_rounds, 'round')} that --max-turns allows."
            raise Ending("max_rounds", error)

    def _check_cost(self) -> None:
        budget, cost = self.limits.budget, self.conversation.state.cost_usd
        if budget is not None and cost is None:
            error = "A reply came with no known cost, so the budget cannot be kept."
            raise Ending("cost_budget_exceeded", error)
        if budget is not None and cost is not None and cost >= budget:
            error = f"It has spent ${cost:.4f} of its ${budget:g}. Raise --budget to go on."
            raise Ending("cost_budget_exceeded", error)
