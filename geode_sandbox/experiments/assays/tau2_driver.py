# mypy: ignore-errors
"""Runs in the assay's container, where tau2 is installed. The host never imports it."""

import json
import os
import sys
from pathlib import Path

from tau2.agent.llm_agent import LLMAgent
from tau2.registry import registry
from tau2.run import load_tasks, run_tasks

order = json.loads(Path(sys.argv[1]).read_bytes())
known = {task.id: task for task in load_tasks(order["task_set"], order["task_split"])}
if unknown := [name for name in order["task_ids"] if name not in known]:
    sys.exit(f"The task set has no task {unknown[0]!r}.")
tasks, out = [known[name] for name in order["task_ids"]], Path(order["out"])

if "run" not in order:
    out.write_text(json.dumps([task.model_dump(mode="json") for task in tasks]))
    sys.exit()


class DirectedAgent(LLMAgent):
    """Only the agent gets the policy's text. The simulated user is tau2's own."""

    @property
    def system_prompt(self):
        return f"{super().system_prompt}\n\n{order['directives']}".strip()


for arguments in (order["run"]["llm_args_agent"], order["run"]["llm_args_user"]):
    # The variable holds a placeholder, which the proxy on the host swaps for the key.
    arguments["api_key"] = os.environ.get(arguments["api_key"], "none")
registry.register_agent(DirectedAgent, order["run"]["agent"])
run_tasks(tasks=tasks, save_to=out, console_display=False, log_level="ERROR", **order["run"])
