"""The first moments of the command, and its completion in a shell."""

import os
import subprocess
import sys

import pytest

from geode_sandbox.store.sessions import SessionRecord, Sessions
from geode_sandbox.store.state import open_state
from tests.helpers import COMMAND, gsb

ON_WINDOWS = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; "


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("module", ["typing", "geode_sandbox.cli.bench", "pydantic"])
def test_ctrl_c_during_an_import_gives_no_traceback(home, tmp_path, module):
    (tmp_path / "sitecustomize.py").write_text(f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules.pop({module!r}, None)
def press(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(press)""")
    done = gsb("policy", "check", "untrusted", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stdout, done.stderr.strip()) == (130, "", "")


def test_windows_is_told_to_use_wsl():
    done = python(ON_WINDOWS + "import geode_sandbox.__main__")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: ") and "inside WSL 2" in done.stderr
    assert "inside WSL 2" in python(ON_WINDOWS + "from geode_sandbox import Session").stderr


def completed(*words):
    script = """
eval "$("$1" --show-completion)"
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_geode_sandbox_completion "$1"
echo "${COMPREPLY[@]}"
"""
    command = ["bash", "-c", script, "bash", COMMAND, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.split()


def test_bash_completes_commands_options_and_sessions(home):
    for name in ("fix-one", "fix-two", "other"):
        Sessions(open_state()).add(SessionRecord(id=name))
    assert completed("d") == ["diff", "doctor"]
    assert completed("run", "--ima") == ["--image"]
    assert completed("apply", "fix") == ["fix-two", "fix-one"]
    assert completed("rm", "other", "fix-o") == completed("exec", "--session", "fix-o") != []


def test_a_state_folder_that_cannot_be_opened_completes_nothing(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEODE_SANDBOX_HOME", str(tmp_path / "file"))
    assert completed("log", "") == []
