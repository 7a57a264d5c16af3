"""The real command line, asked about a command without running it."""

import re
import shlex
import subprocess
import tomllib

import typer

from geode_sandbox.cli.app import app
from tests.docs.pages import ROOT, commands

NAMES = ("gsb", "geode-sandbox")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TOP = typer.main.get_command(app)


def all_commands(command=TOP, path=()):
    found = {path: command}
    for name, each in getattr(command, "commands", {}).items():
        found |= all_commands(each, (*path, name))
    return found


def spellings(command):
    """For each option, its names."""
    options = (each for each in command.params if each.param_type_name == "option")
    return [{*each.opts, *each.secondary_opts} for each in options]


def descend(words):
    """The command that the words begin with, and the rest of them."""
    command = TOP
    while words and words[0] in getattr(command, "commands", {}):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse(words):
    command, rest = descend(words)
    assert not rest or not hasattr(command, "commands") or rest[0].startswith("-"), words
    return command.make_context("gsb", rest).params


def cannot_run(text, *, needs):
    """Checks what it can of commands that need what CI lacks. Gives the values of our own."""
    assert needs
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    parsed = []
    for command in commands(text):
        program, *words = shlex.split(command, comments=True)
        for word in (program, *words):
            if word.startswith(("scripts/", "deploy/", "examples/")):
                assert (ROOT / word).exists(), command
        assert set(re.findall(r"install .*\[(\w+)\]", command)) <= EXTRAS.keys(), command
        if program in NAMES:
            parsed.append(parse(words))
    return parsed
