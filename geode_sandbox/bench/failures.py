"""Why a trial has no score."""

from geode_sandbox.bench.job_folder import Cause
from geode_sandbox.core.errors import GeodeError

BUDGET_SPENT = "BudgetExceededError"
CANCELLED = "CancelledError"
INTERRUPTIONS = (CANCELLED, BUDGET_SPENT)
"""The job stopped the try, so it uses up no retry."""


class Invalid(GeodeError):
    def __init__(self, cause: Cause, error: str, detail: str) -> None:
        """`error` must be a name that Harbor leaves out of its mean, where it has one."""
        super().__init__(detail)
        self.cause, self.error = cause, error


class SandboxFailed(Invalid):
    def __init__(self, detail: str) -> None:
        super().__init__("sandbox", "RuntimeRequestError", detail)


class Malformed(Invalid):
    def __init__(self, detail: str) -> None:
        super().__init__("build", "MalformedTaskError", detail)


class Unsupported(Invalid):
    """The task needs something that we lack, or that the operator has not allowed."""

    def __init__(self, detail: str) -> None:
        super().__init__("sandbox", "UnsupportedTaskError", detail)


HOPELESS = ("MalformedTaskError", "UnsupportedTaskError")
"""Another try would end the same way."""
