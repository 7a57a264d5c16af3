"""`shell`, in a real pseudo-terminal."""

import fcntl
import json
import os
import select
import signal
import subprocess
import termios
import time

import pytest

from geode_sandbox import Session
from tests.helpers import COMMAND, containers_of, gsb

PROMPT = b"@sandbox:/workspace$ "


class Terminal:
    def __init__(self, session):
        self.session, self.shown, self._read_to = session, b"", 0
        self.ours, self.theirs = os.openpty()
        termios.tcsetwinsize(self.ours, (30, 100))
        self.settings = termios.tcgetattr(self.theirs)
        self.process = subprocess.Popen(
            [COMMAND, "shell", session],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
            env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def type(self, keys):
        os.write(self.ours, keys)

    def expect(self, text):
        deadline = time.monotonic() + 60
        while (at := self.shown.find(text, self._read_to)) < 0:
            assert time.monotonic() < deadline, self.shown
            if select.select([self.ours], [], [], 0.1)[0]:
                self.shown += os.read(self.ours, 65536)
        self._read_to = at + len(text)

    def receipt(self):
        (receipt,) = json.loads(gsb("log", self.session, "--json").stdout)["receipts"]
        return receipt["tool"], receipt["state"], [each["path"] for each in receipt["changes"]]


@pytest.fixture
async def terminal(home):
    async with Session.open(keep=True) as session:
        pass
    terminal = Terminal(session.id)
    try:
        terminal.expect(PROMPT)
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.ours)
        os.close(terminal.theirs)


def test_a_shell_is_a_whole_terminal_with_a_receipt(terminal):
    terminal.type(b"stty size; sh -c 'echo $((6 * 7)); exec sleep 600'\r")
    terminal.expect(b"30 100\r\n42")
    terminal.type(b"\x03")
    terminal.expect(PROMPT)

    termios.tcsetwinsize(terminal.ours, (40, 120))
    terminal.type(b"until [ \"$(stty size)\" = '40 120' ]; do sleep 0.01; done; echo $((7 * 7))\r")
    terminal.expect(b"49\r\n")

    terminal.type(rb"printf '\e]52;c;aGk=\a\e[31mred\n'; touch made; exit 7" + b"\r")
    terminal.expect(b"\x1b[31mred")
    terminal.expect(b"Receipt 1:\r\n  + made\r\n")
    assert terminal.process.wait(60) == 7
    assert b"\x1b]52" not in terminal.shown
    assert termios.tcgetattr(terminal.theirs) == terminal.settings
    assert terminal.receipt() == ("shell", "committed", ["/workspace/made"])


def test_a_shell_that_is_ended_from_outside_restores_the_terminal(terminal):
    terminal.type(rb"touch made; printf '\e[?1000h\e[?25l'; sleep 600" + b"\r")
    terminal.expect(b"\x1b[?25l")
    terminal.process.send_signal(signal.SIGTERM)
    terminal.expect(b"\x1b[?1000;")
    terminal.expect(b"\x1b[?25;7h")
    assert terminal.process.wait(60) == 130
    assert termios.tcgetattr(terminal.theirs) == terminal.settings
    assert terminal.receipt() == ("shell", "committed", ["/workspace/made"])
    assert containers_of(terminal.session, running=True) == []


def test_without_a_terminal_it_says_what_to_use(home):
    done = gsb("shell", stdin=subprocess.DEVNULL)
    assert done.returncode == 2
    assert "needs a terminal" in done.stderr
    assert "exec --session" in done.stderr
