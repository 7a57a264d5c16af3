"""A mock model that does as each prompt says, so that many sessions can share it."""

import re

from tests.mocks.chat import MockChat


class Puppet(MockChat):
    """A line `$ COMMAND` is a bash call, and `hang` a reply that never comes.

    It answers with the results of its calls, or else with the names of its tools.
    """

    def __init__(self):
        super().__init__([_obey] * 100_000)

    @property
    def options(self):
        return [*super().options, "--judge", "none"]

    def heard(self, text):
        """The requests whose last message holds this text."""
        return [body for body in self.requests if text in body["messages"][-1]["content"]]


def _obey(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return {"text": last["content"]}
    if commands := re.findall(r"^\$ (.*)", last["content"], re.MULTILINE):
        return {"calls": [{"name": "bash", "arguments": {"command": each}} for each in commands]}
    names = sorted(tool["function"]["name"] for tool in body.get("tools", ()))
    hangs = re.search(r"^hang\b.*\Z", last["content"], re.MULTILINE)
    return {"text": " ".join(names) or "no tools", "delay": 600 if hangs else 0}
