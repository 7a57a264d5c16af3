"""The frozen snapshot of one model request, and the middleware that may edit it."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from pydantic import TypeAdapter

from geode_sandbox.agent.endings import Ending
from geode_sandbox.config.hook_settings import HOOK_SECONDS
from geode_sandbox.core.messages import Message
from geode_sandbox.core.tasks import call_out
from geode_sandbox.models.base import Effort, Request


@dataclass(frozen=True)
class Step:
    session: str
    turn: int
    number: int
    round: int
    verify_attempt: int
    model: str
    plan_hash: str
    plan_generation: int
    seconds_left: float | None
    budget: float | None
    request: Request

    def edited(self, **changes: Any) -> "Step":
        """With another `messages`, `max_output_tokens` or `effort`."""
        return replace(self, request=replace(self.request, **changes))


ModelMiddleware = Callable[[Step], Any]
"""It gives an edited step, or None to leave it alone."""


async def through_middleware(step: Step, chain: Sequence[ModelMiddleware]) -> Step:
    for middleware in chain:
        request = step.request
        theirs = step.edited(messages=list(request.messages), tools=copy.deepcopy(request.tools))
        try:
            async with asyncio.timeout(HOOK_SECONDS):
                edited = await call_out(middleware, theirs) or theirs
            step = _checked(step, edited)
        except Exception as error:
            name = getattr(middleware, "__name__", "")
            reason = f"The model middleware {name} failed, so nothing was sent: {error!r}"
            raise Ending("internal_error", reason) from error
    return step


def _checked(step: Step, edited: Step) -> Step:
    request = edited.request
    allowed = step.edited(
        messages=request.messages,
        max_output_tokens=request.max_output_tokens,
        effort=request.effort,
    )
    if edited != allowed:
        raise ValueError("it may edit only the messages, max_output_tokens and effort")
    if request.effort not in get_args(Effort) or request.max_output_tokens < 1:
        raise ValueError("its effort or max_output_tokens is not one that a provider takes")
    TypeAdapter(list[Message]).validate_python(list(request.messages), strict=True)
    return allowed
