"""A job, and one run of it."""

import os
import re
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import one_line
from geode_sandbox.daemon.schedule.timing import Timing

MAX_PROMPT = 64 * 1024
MODELS_JOB_SECONDS = 30 * 86400

State = Literal["enabled", "disabled", "done", "missed", "expired"]
OVER: tuple[State, ...] = ("done", "missed", "expired")
UNFINISHED = ("claimed", "running")


class Work(BaseModel, frozen=True, extra="forbid"):
    """Two jobs with the same work and the same timing are duplicates."""

    prompt: str
    channel: str | None = None
    thread: str = ""
    repo: str | None = None
    tools: list[str] | None = None
    time_budget: float | None = None
    policy: dict[str, Any] | None = None
    """That of the session which made it. Its runs get no more."""


class Job(BaseModel, frozen=True, extra="forbid"):
    id: str
    name: str
    work: Work
    timing: Timing
    created_at: float
    made_by: str | None = None
    """A model's session. None for a job of the operator's."""
    state: State = "enabled"
    due: float | None = None

    @property
    def expires_at(self) -> float | None:
        recurs = self.timing.at is None
        return self.created_at + MODELS_JOB_SECONDS if self.made_by and recurs else None

    def next_after(self, moment: float) -> float | None:
        return self.timing.next_after(moment, self.created_at + self.timing.offset(self.id))

    def enabled(self, now: float) -> "Job":
        """What it missed while it was disabled is not caught up."""
        if (due := self.next_after(now)) is None:
            why = "its time has passed" if self.timing.at else "no firing falls in its active hours"
            raise UsageError(f"The job would never run: {why}. Make one with another time.")
        if self.expires_at and due >= self.expires_at:
            raise UsageError(
                "The job would never run: one that a model makes expires after 30 days. The "
                "operator can make one that lasts."
            )
        return self.model_copy(update={"state": "enabled", "due": due})

    def stopped(self, state: State) -> "Job":
        return self.model_copy(update={"state": state, "due": None})

    def to_json(self) -> dict[str, Any]:
        own = self.model_dump(exclude={"work", "timing"})
        timing = {"when": str(self.timing), "zone": self.timing.zone, "expires_at": self.expires_at}
        return {**own, **timing, **self.work.model_dump(exclude={"policy"})}


class Run(NamedTuple):
    number: int
    job: str
    due: float
    status: str
    """`claimed`, `running`, `skipped`, `missed`, `error`, or how its turn ended."""
    session: str | None
    detail: str
    """The start and end of the answer, or why there is none."""


def new_job(
    work: Work, timing: Timing, now: float, name: str | None = None, made_by: str | None = None
) -> Job:
    if not work.prompt.strip():
        raise UsageError("The prompt is empty. Say what the job should do.")
    if len(work.prompt) > MAX_PROMPT:
        raise UsageError(f"The prompt is over {MAX_PROMPT:,} characters. Put its bulk in the repo.")
    if re.search("[\ud800-\udfff]", work.prompt):
        raise UsageError("The prompt is not UTF-8. Save it again as UTF-8.")
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", name):
        raise UsageError(
            f"{one_line(name, 60)!r} cannot be a job's name. Use up to 40 letters, digits, dots, "
            "dashes and underscores, starting with a letter or a digit."
        )
    id = os.urandom(4).hex()
    job = Job(id=id, name=name or id, work=work, timing=timing, created_at=now, made_by=made_by)
    return job.enabled(now)
