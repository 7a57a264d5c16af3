"""The hooks and observers that config.toml names. Each is a program that runs on the host."""

import shlex
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from geode_sandbox.config.toml_files import Table

HookEvent = Literal[
    "UserPromptSubmit",
    "PreToolUse",
    "PermissionRequest",
    "PostToolUse",
    "PreCompact",
    "PreVerify",
    "PostVerify",
    "Stop",
    "SessionStart",
    "SessionEnd",
    "SubagentStart",
    "SubagentStop",
    "PostCompact",
]

ObservedEvent = Literal[
    "session_started",
    "session_ended",
    "user_input",
    "prompt_assembled",
    "turn_started",
    "turn_completed",
    "model_call_started",
    "model_call_ended",
    "model_call_failed",
    "model_call_retried",
    "model_switched",
    "approval_requested",
    "approval_decided",
    "tool_started",
    "tool_ended",
    "tool_failed",
    "result_offloaded",
    "receipt_changed",
    "container_started",
    "container_stopped",
    "container_lost",
    "verify_passed",
    "verify_failed",
    "context_critical",
    "context_compacted",
    "cost_warning",
    "cost_exceeded",
    "handoff",
    "cancelled",
    "child_started",
    "child_completed",
    "child_failed",
    "hook_ran",
    "job_fired",
    "mcp_server_connected",
    "mcp_server_failed",
    "config_reloaded",
    "shutdown",
    "perceive",
    "plan",
    "act",
    "observe",
    "reflect",
    "update_memory",
]

HOOK_SECONDS = 10
DEFAULT_PRIORITY = 100


def _words(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


Command = Annotated[list[str], BeforeValidator(_words), Field(min_length=1)]


class HookSettings(Table, frozen=True):
    event: HookEvent
    command: Command
    name: str | None = None
    priority: int = DEFAULT_PRIORITY
    timeout: float = Field(HOOK_SECONDS, gt=0, le=600)


class ObserverSettings(Table, frozen=True):
    command: Command
    events: list[ObservedEvent] | None = None
