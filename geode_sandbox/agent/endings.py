"""The closed set of reasons for which a turn ends."""

from typing import Literal

Reason = Literal[
    "natural",
    "forced_text",
    "unverified",
    "max_rounds",
    "cost_budget_exceeded",
    "context_exhausted",
    "convergence_detected",
    "repeated_success_no_progress",
    "model_action_required",
    "billing_error",
    "model_refusal",
    "user_cancelled",
    "checkpoint_failed",
    "internal_error",
]

EXIT_CODES: dict[Reason, int] = {
    "natural": 0,
    "forced_text": 0,
    "unverified": 1,
    "convergence_detected": 1,
    "repeated_success_no_progress": 1,
    "model_refusal": 1,
    "max_rounds": 3,
    "cost_budget_exceeded": 3,
    "context_exhausted": 3,
    "model_action_required": 4,
    "billing_error": 4,
    "checkpoint_failed": 4,
    "internal_error": 4,
    "user_cancelled": 130,
}


def is_finished(reason: Reason | None) -> bool:
    """Whether the model has had its say. Otherwise `resume` goes on with no new prompt."""
    return reason is not None and EXIT_CODES[reason] <= 1


class Ending(Exception):
    """Ends the turn from inside any phase."""

    def __init__(self, reason: Reason, error: str | None = None, exit_code: int | None = None):
        self.reason, self.error = reason, error
        self.exit_code = EXIT_CODES[reason] if exit_code is None else exit_code
