"""Carries out the `computer` tool's actions. It runs in the container, as the workload's user.

A request is a line of JSON, and an empty line stops the action under way. An answer is a header
(its kind, and two lengths), a text and a picture. Pictures may go ahead, while the screen is still
being watched, and the answer then has none unless the screen has changed again.
"""

import json
import struct
import subprocess
import sys
from typing import Any

from keyboard import ANSWER_SECONDS, Keyboard
from mouse import BUTTONS, WHEEL, Mouse
from pacing import STILL_SECONDS, Refusal, pause, settle
from screen import Screen
from Xlib.display import Display
from Xlib.error import ConnectionClosedError

_SETTLE_SECONDS = 2
_DONE, _FAILED, _AHEAD = range(3)
_MOST_AHEAD = 3


class Driver:
    def __init__(self) -> None:
        started = subprocess.run("start-desktop", stdin=subprocess.DEVNULL, stdout=sys.stderr)
        if started.returncode:
            sys.exit(1)
        self._display = Display(":0")
        self._screen = Screen()
        self._keyboard, self._mouse = Keyboard(self._display), Mouse(self._display)
        settle(STILL_SECONDS, 5, self._screen.has_changed)

    def check(self) -> None:
        """Raises if the display has gone. Its events are dropped, or they would pile up."""
        self._display.sync()
        for _ in range(self._display.pending_events()):
            self._display.next_event()

    def perform(self, request: dict[str, Any]) -> tuple[str, bytes]:
        action, screen, text = request["action"], self._screen, ""
        self._ahead: list[bytes] = []
        self._has_moved = False
        if action == "zoom":
            return "", screen.zoom(*request["region"])
        if action == "screenshot":
            text = "The screen is {} by {} pixels.".format(*screen.size)
        elif action == "cursor_position":
            pointer = self._display.screen().root.query_pointer()
            text = "X={},Y={}".format(*screen.from_real(pointer.root_x, pointer.root_y))
        elif action == "wait":
            pause(request.get("seconds", 1))
        else:
            try:
                self._act(action, request)
            finally:
                self._display.sync()
            still = ANSWER_SECONDS if action in ("type", "key") else STILL_SECONDS
            settle(still, _SETTLE_SECONDS, self._stirs)
        picture = screen.picture()
        return text, b"" if [picture] == self._ahead[-1:] else picture

    def _stirs(self) -> bool:
        """The wait hides the time that it takes to encode a picture, send it and check it."""
        if self._screen.has_changed():
            self._has_moved = True
            return True
        picture = self._screen.last_picture()
        if self._has_moved and len(self._ahead) < _MOST_AHEAD:
            self._has_moved = False
            self._ahead.append(picture)
            _answer(picture=picture, kind=_AHEAD)
        return False

    def _act(self, action: str, request: dict[str, Any]) -> None:
        if action == "type":
            self._keyboard.type(request["text"])
        elif action == "key":
            for _ in range(request.get("count", 1)):
                self._keyboard.press(request["keys"], request.get("seconds", 0))
        else:
            given = [(request["x"], request["y"])] if "x" in request else request.get("path", [])
            points = [self._screen.to_real(*point) for point in given]
            with self._keyboard.holding(request.get("keys", "")):
                self._use_mouse(action, points, request)

    def _use_mouse(self, action: str, path: list[tuple[int, int]], request: dict[str, Any]) -> None:
        mouse, button = self._mouse, BUTTONS[request.get("button", "left")]
        if path:
            mouse.move(*path[0])
        if action == "click":
            mouse.click(button, request.get("count", 1))
        elif action == "scroll":
            mouse.click(WHEEL[request["direction"]], request.get("count", 3))
        elif action == "drag":
            mouse.drag(button, path)
        elif action == "mouse_down":
            mouse.press(button)
        elif action == "mouse_up":
            mouse.release(button)


def _answer(text: str = "", picture: bytes = b"", kind: int = _DONE) -> None:
    words = text.encode(errors="replace")
    with open(1, "wb", closefd=False) as host:
        host.write(struct.pack("!BII", kind, len(words), len(picture)) + words + picture)


def serve() -> None:
    sys.stdout = sys.stderr  # Xlib prints its warnings.
    driver = Driver()
    _answer()
    for line in filter(bytes.strip, sys.stdin.buffer):
        try:
            driver.check()
        except ConnectionClosedError:
            driver = Driver()
        try:
            _answer(*driver.perform(json.loads(line)))
        except Refusal as refusal:
            _answer(str(refusal), kind=_FAILED)


def watch() -> None:
    """For a viewer. It only reads, and so does not start a display that has gone."""
    for _ in sys.stdin.buffer:
        _answer(picture=Screen().picture())
