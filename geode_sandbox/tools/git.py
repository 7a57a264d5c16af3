"""git: one git command in the workspace, with no shell."""

import shlex
from typing import Annotated

from pydantic import BeforeValidator, Field

from geode_sandbox.config.policy import Policy
from geode_sandbox.tools import git_limits
from geode_sandbox.tools.calls.locks import ANY_READ, WHOLE_WORKSPACE, Claim
from geode_sandbox.tools.tool import MAX_OUTPUT, Effect, Order, Tool, Word, allows_bash


def _words(value: object) -> object:
    words = shlex.split(value) if isinstance(value, str) else value
    return words[1:] if isinstance(words, list) and words[:1] == ["git"] else words


class Git(Tool):
    name = "git"
    description = 'Run git in the workspace, as in ["log", "--oneline", "-5"]. No editor opens.'

    args: Annotated[list[Word], BeforeValidator(_words)] = Field(min_length=1)

    def effect(self) -> Effect:
        return "read" if git_limits.only_reads(self.args) else "execute"

    def claims(self) -> tuple[Claim, ...]:
        return ANY_READ if self.effect() == "read" else (WHOLE_WORKSPACE,)

    def objection(self, policy: Policy) -> str | None:
        return None if allows_bash(policy) else git_limits.objection(self.args)

    def order(self, policy: Policy) -> Order:
        if allows_bash(policy) and self.effect() != "read":
            argv, env = ["git", *self.args], {"GIT_EDITOR": ":", "GIT_TERMINAL_PROMPT": "0"}
        else:
            argv, env = git_limits.confined(self.args, own_config=not allows_bash(policy))
        return Order({"do": "program", "argv": argv, "env": env, "limit": MAX_OUTPUT})
