"""One user prompt, from the first request to the verified answer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from geode_sandbox.agent.catching_up import catch_up, close_batch
from geode_sandbox.agent.conversation import Conversation, TurnState
from geode_sandbox.agent.endings import Ending, Reason
from geode_sandbox.agent.verify import verify
from geode_sandbox.core.errors import EngineError, StorageError
from geode_sandbox.core.events import ModelSaid, ModelText, Notice, Observer, Working
from geode_sandbox.core.messages import ToolCall, Usage
from geode_sandbox.core.receipts import new_operation
from geode_sandbox.core.results import CallResult
from geode_sandbox.models.base import Model, ModelError, Reply, Request
from geode_sandbox.models.retry import complete_with_retries
from geode_sandbox.store.journal import Journal
from geode_sandbox.tools.executor import Executor
from geode_sandbox.tools.gates import Call
from geode_sandbox.tools.plan import Plan

MAX_REVISIONS = 2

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
                request = self._prepare_call()
                reply = await self._call_provider(request)
                if reply.message.calls:
                    began = time.monotonic()
                    results = await self._process_tools(reply.message.calls, request)
                    self._observe(reply.message.calls, results, time.monotonic() - began)
                elif reply.stop != "pause":
                    await self._terminate(reply, request)
        except Ending as ending:
            self._end(ending)
        except StorageError as error:
            self._end(Ending("checkpoint_failed", str(error)))
        except EngineError as error:
            self._end(Ending("internal_error", str(error)))
        except asyncio.CancelledError:
            self._end(Ending("user_cancelled"))
            raise

    def _prepare_input(self, prompt: str | None) -> None:
        state, log = self.conversation.state, self.executor.recorder.log
        if not self.conversation.messages:
            state.system, state.tools = self.system_prompt(), self.plan.schemas()
            state.plan_hash, state.receipts_told = self.plan.hash, log.count
        catch_up(self.conversation, self.executor)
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
        return Request(
            system=state.system,
            messages=self.conversation.messages,
            tools=state.tools,
            allow_tools=max_rounds is None or state.turn.rounds + 1 < max_rounds,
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

    async def _process_tools(
        self, calls: tuple[ToolCall, ...], request: Request
    ) -> list[CallResult]:
        state = self.conversation.state
        state.pending = [new_operation() for _ in calls]
        self.conversation.save()
        if not request.allow_tools:
            raise Ending("max_rounds", f"It used all its {self.limits.max_rounds} rounds.")
        self._check_cost()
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

    def _observe(
        self, calls: tuple[ToolCall, ...], results: list[CallResult], seconds: float
    ) -> None:
        if warning := self.conversation.state.turn.guards.observe(calls, results, seconds):
            self.conversation.say(warning)
        self.conversation.save()

    async def _terminate(self, reply: Reply, request: Request) -> None:
        """Raises `Ending`, unless the answer is to be revised."""
        turn, limits = self.conversation.state.turn, self.limits
        turn.answer = reply.message.text
        verdict = await verify(reply, self.executor, limits.check, limits.check_timeout)
        turn.verified = verdict.verified
        summary = verdict.problem or ("passed" if verdict.verified else "nothing checked it")
        self.journal.attest(
            "verification", summary, verified=verdict.verified, problem=verdict.problem
        )
        if verdict.verified is not False:
            raise Ending("natural" if request.allow_tools else "forced_text")
        if not verdict.feedback or turn.revisions >= MAX_REVISIONS or not request.allow_tools:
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
            turn.reason, turn.error, turn.exit_code = (
                "checkpoint_failed",
                str(error),
                error.exit_code,
            )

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

    def _check_cost(self) -> None:
        budget, cost = self.limits.budget, self.conversation.state.cost_usd
        if budget is not None and cost is None:
            error = "A reply came with no known cost, so the budget cannot be kept."
            raise Ending("cost_budget_exceeded", error)
        if budget is not None and cost is not None and cost >= budget:
            raise Ending("cost_budget_exceeded", f"It has spent ${cost:.4f} of its ${budget:g}.")
