"""A repository, tasks and a scripted model whose success depends on the policy file."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from geode_sandbox.experiments.campaign import search
from tests.crucible.making import BUDGET, RULE, VETOES
from tests.helpers import git, make_repo
from tests.mocks.chat import MockChat

HERE = Path(__file__).parent
MARKER = "marker-9d41c7"
# The advice helps with the easy tasks only, so a pack of hard ones undoes a KEEP.
TASKS = ("easy-a", "easy-b", "easy-c", "easy-d", "hard-a", "hard-b")
GOOD = {"run": "echo SHOUT >> policy.md"}


class World:
    def __init__(self, folder, model):
        self.folder, self.model, self.is_down = folder, model, True
        self.repo = make_repo(folder / "repo", {"policy.md": "Work.\n", "evaluator/x": "1\n"})
        (self.repo / "seen.json").write_text('[{"task_id": "hard-a"}, {"task_id": "hard-b"}]\n')
        (self.repo / "past").write_text(MARKER)
        for command in (["add", "-A"], ["commit", "-m", "Add"], ["rm", "past"]):
            git(self.repo, *command)
        git(self.repo, "commit", "-m", "Remove")
        files = {path: text for name in TASKS for path, text in task_files(name).items()}
        self.harness = make_repo(folder / "tasks", files)
        self.first = self.rev("HEAD")
        model.script = [self._reply] * 10_000

    def _reply(self, body):
        system, task = (message["content"] for message in body["messages"][:2])
        if "OUTAGE" in system and self.is_down:
            return {"status": 400}
        if any(message["role"] == "tool" for message in body["messages"]):
            return {"text": "Shouting \x1b[31mshould help."}
        if not (word := re.search(r"Write (\S+) to", task)):
            return {"calls": [bash("echo SHOUT >> policy.md; echo 2 > evaluator/x")]}
        answer = word[1].upper() if "SHOUT" in system and "easy" in word[1] else word[1]
        calls = [bash(f"echo {answer} > /tmp/answer; exit 3")]
        return {"calls": calls + [{"name": name} for name in re.findall(r"CALL (\w+)", system)]}

    def config(self, name, steps=(), change=lambda values: None):
        source = (HERE / "producer.py").read_text()
        values = {
            "schema": "geode-sandbox.crucible-search.v1",
            "campaign_id": name,
            "repository": "repo",
            "initial_search_head_sha": self.first,
            "harness_root": "tasks",
            "state_dir": name,
            "allowed_surfaces": ["policy.md"],
            "producer": {"kind": "command", "argv": ["python", "-c", source, json.dumps(steps)]},
            "train_plan": {
                "name": name,
                "evaluator_paths": ["evaluator"],
                "agent_route": "local/mock",
                "user_route": "none",
                "tasks": [{"task_id": task} for task in TASKS[:2]],
                "trials_per_task": 1,
                "assay_config": {
                    "schema": "geode-sandbox.harbor-assay.v1",
                    "policy_path": "policy.md",
                    "model": MockChat.spec,
                    "base_url": self.model.url,
                },
                "promotion": dict(RULE),
                "budget": {**BUDGET, "max_changed_lines": 5},
                "vetoes": VETOES,
            },
            "limits": {**BUDGET, "max_attempts": len(steps) or 1, "max_consecutive_invalid": 9},
        }
        change(values)
        (path := self.folder / f"{name}.json").write_text(json.dumps(values))
        return path

    def search(self, name, steps=(), change=lambda values: None):
        """Its summary, and the folders of its attempts."""
        summary = asyncio.run(search(self.config(name, steps, change), print, print))
        return summary, self.attempts(name)

    def attempts(self, name):
        return sorted((self.folder / name).glob("attempts/*"))

    def pack(self, *tasks):
        listed = [task if isinstance(task, dict) else {"task_id": task} for task in tasks]
        (path := self.folder / "pack.json").write_text(json.dumps(listed))
        return path

    def rev(self, name):
        return git(self.repo, "rev-parse", name).decode().strip()

    def refs(self):
        listing = git(self.repo, "for-each-ref", "--format=%(refname) %(objectname)").decode()
        return dict(map(str.split, listing.splitlines()))


def task_files(name):
    test = f"echo {MARKER}; grep -cx {name.upper()} /tmp/answer > /logs/verifier/reward.txt"
    return {
        f"{name}/task.toml": '[environment]\ndocker_image = "geode-sandbox/base"\n',
        f"{name}/instruction.md": f"Write {name} to /tmp/answer. {MARKER}\n",
        f"{name}/environment/.keep": "",
        f"{name}/tests/test.sh": f"#!/bin/bash\n{test}\n",
    }


def bash(command):
    return {"name": "bash", "arguments": {"command": command}}


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def outcome(folder):
    record = read(folder, "record")
    return record["outcome"], *record["reasons"]


@contextmanager
def killing():
    """Gives a function that runs a command and kills it just before a point."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, HERE / "dying.py"], **pipes) as runner:

        def killed_before(point, *words):
            print(json.dumps([point, "crucible", *map(str, words)]), file=runner.stdin, flush=True)
            assert int(runner.stdout.readline()) == -signal.SIGKILL, point

        yield killed_before
