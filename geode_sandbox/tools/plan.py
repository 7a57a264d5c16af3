"""The bound tool plan: the only tools that a caller sees, and the only ones that it can run."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any

from geode_sandbox.config.policy import Policy
from geode_sandbox.core.messages import ToolSchema
from geode_sandbox.core.receipts import canonical_json
from geode_sandbox.tools.bash import Bash
from geode_sandbox.tools.commands import Check, Exec, Setup, Terminal
from geode_sandbox.tools.edit_file import EditFile
from geode_sandbox.tools.git import Git
from geode_sandbox.tools.glob import Glob
from geode_sandbox.tools.grep import Grep
from geode_sandbox.tools.read_file import ReadFile
from geode_sandbox.tools.tool import Tool
from geode_sandbox.tools.transfers import Download, ReadBytes, Undo, Upload, WriteBytes
from geode_sandbox.tools.write_file import WriteFile


class Plan:
    def __init__(self, tools: Iterable[type[Tool]]) -> None:
        named: dict[str, type[Tool]] = {}
        for tool in tools:
            if tool.name in named:
                raise ValueError(f"Two tools are named {tool.name!r}.")
            for part in ("effect", "claims", "order"):
                if getattr(tool, part) is getattr(Tool, part):
                    raise ValueError(f"The tool {tool.name!r} does not define `{part}`.")
            named[tool.name] = tool
        self.tools: Mapping[str, type[Tool]] = MappingProxyType(named)

    def bound_to(self, policy: Policy) -> "Plan":
        """Binding only ever removes tools."""
        tools = self.tools.values()
        return Plan(tool for tool in tools if policy.tools.ruling(tool.name).decision != "deny")

    def schemas(self) -> list[ToolSchema]:
        return [
            ToolSchema(name=name, description=tool.description, parameters=_parameters(tool))
            for name, tool in self.tools.items()
        ]

    @cached_property
    def hash(self) -> str:
        text = canonical_json([schema.model_dump() for schema in self.schemas()])
        return hashlib.sha256(text.encode()).hexdigest()


def _parameters(tool: type[Tool]) -> dict[str, Any]:
    schema = tool.model_json_schema()
    # Titles only repeat the names, and every request would pay for them.
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    schema.pop("description", None)
    return schema


AGENT_TOOLS = Plan([Bash, ReadFile, WriteFile, EditFile, Glob, Grep, Git])
OPERATOR_TOOLS = Plan([Exec, Terminal, Check, Setup, WriteBytes, ReadBytes, Upload, Download, Undo])
"""These take host paths and streams, so no model is ever given this plan."""
