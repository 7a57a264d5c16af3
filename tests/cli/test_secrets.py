import json
import os
import pty
import subprocess

from geode_sandbox.config.secrets import list_secrets, secret_value
from tests.helpers import COMMAND, gsb


def test_a_secret_is_stored_from_stdin_listed_and_removed(home):
    stored = gsb("secret", "set", "MY_TOKEN", "--json", input=b"canary-value\r\n", text=False)
    assert json.loads(stored.stdout) == {"stored": "MY_TOKEN"}
    assert secret_value("MY_TOKEN") == "canary-value"
    assert json.loads(gsb("secret", "ls", "--json").stdout) == ["MY_TOKEN"]
    assert [gsb("secret", "rm", "MY_TOKEN").returncode for _ in range(2)] == [0, 2]


def test_a_value_in_the_arguments_is_refused_and_not_repeated(home):
    for arguments in (["MY_TOKEN", "canary-value"], ["MY_TOKEN=canary-value"]):
        done = gsb("secret", "set", *arguments, input="other-value")
        assert (done.returncode, "canary" in done.stdout + done.stderr) == (2, False)
    assert list_secrets() == []


def test_at_a_terminal_the_value_is_not_shown(home):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([COMMAND, "secret", "set", "A"], start_new_session=True, **streams):
        shown = os.read(ours, 1000)
        os.write(ours, b"canary-value\n")
    shown += os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert (b"Value of A" in shown, b"canary" in shown) == (True, False)
    assert secret_value("A") == "canary-value"
