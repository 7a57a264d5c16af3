import os

from tests.cli.commands import succeeds
from tests.helpers import gsb, write_replay

HEAVY = {"anthropic", "openai", "docker", "rich", "cryptography"}
# Typer itself loads pydantic to parse a command's options. Our models must not add to that.
MODELS = {"geode_sandbox.core.messages", "geode_sandbox.config.toml_files"}


def test_commands_that_only_read_import_no_heavy_library(home, tmp_path):
    succeeds("run", "Grüße ✓", "-m", write_replay(tmp_path / "r", ["echo x > a"], "done"))
    # Latin-1 lacks a character of that task, which must not spoil a listing.
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "latin-1"}
    for arguments in (["--help"], ["run", "--help"], ["ls"], ["log"], ["log", "--json"], ["diff"]):
        done = gsb(*arguments, env=env, encoding="latin-1")
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, imported & (HEAVY | MODELS)) == (0, set()), arguments
        assert "typer" in imported and done.stdout
        assert arguments != ["--help"] or "pydantic" not in imported
