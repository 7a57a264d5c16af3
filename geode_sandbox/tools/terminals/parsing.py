"""From a program's bytes to the screen's methods.

pyte's own parser draws parts of the sequences that it does not know, raises on some that vim
sends, and keeps an unfinished one however long it grows.
"""

import codecs
import re
from contextlib import suppress

import pyte

from geode_sandbox.tools.terminals.screen import Screen

_TOKEN = re.compile(
    r"(?P<text>[^\x00-\x1f\x7f-\x9f]+)"
    r"|\x1b\[(?P<parameters>[0-?]{0,256})(?P<between>[ -/]{0,4})(?P<action>[@-~])"
    r"|(?P<string>\x1b[\]PX^_])[^\x07\x18\x1a\x1b]*(?:\x07|(?P<open>\Z))?"
    r"|(?P<unfinished>\x1b(?:\[[0-?]{0,256})?[ -/]{0,4}\Z)"
    r"|\x1b(?P<escape>[ -/]{0,4}[0-~])"
    r"|(?P<control>.)",
    re.DOTALL,
)
_NUMBERS = re.compile(r"\??[0-9;]*")
_SUBPARAMETERS = re.compile(r"[0-9]*:[0-9:]*")
_ACTIONS = pyte.Stream.csi | {
    "S": "scroll_up",
    "T": "scroll_down",
    "Z": "back_tab",
    "`": "cursor_to_column",
    "b": "repeat",
    "s": "save_cursor",
    "u": "restore_cursor",
}
_ESCAPES = pyte.Stream.escape
_SWITCHES = [
    *(b"\x1bc", b"\x1b(B", b"\x1b(0", b"\x1b[r", b"\x1b[m", b"\x1b[0m"),
    *(b"\x1b[?%d%c" % (mode, action) for mode in (1, 7, 25, 1049) for action in b"hl"),
]


class Parser:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, data: bytes) -> None:
        text, self._held = self._held + self._decoder.decode(data), ""
        for token in _TOKEN.finditer(text):
            match token.lastgroup:
                case "text":
                    self._screen.draw(token[0])
                case "control" if method := pyte.Stream.basic.get(token[0]):
                    getattr(self._screen, method)()
                case "action" if not token["between"]:
                    self._act(token["action"], token["parameters"])
                case "escape":
                    self._escape(token["escape"])
                case "unfinished":
                    self._held = token[0]
                case "open":
                    self._held = token["string"]  # Its text is never shown.

    def skip(self, data: bytes) -> None:
        """Pass over these bytes, but for the last of each switch that bears on later ones."""
        self._decoder.reset()
        self._held = ""
        switches = _SWITCHES if b"\x1b" in data else []
        for place, switch in sorted((data.rfind(each), each) for each in switches):
            if place >= 0:
                self.feed(switch)
        self._screen.shift_in()
        self._screen.carriage_return()

    def _act(self, action: str, parameters: str) -> None:
        if ":" in parameters:  # A colour or a kind of underline, which we do not show.
            parameters = _SUBPARAMETERS.sub("39", parameters)
        is_private = parameters.startswith("?")
        if action not in _ACTIONS or not _NUMBERS.fullmatch(parameters):
            return
        if is_private and action not in "hlJK":
            return
        given = parameters.removeprefix("?")
        numbers = [min(int(each or 0), 9999) for each in given.split(";")] if given else []
        # pyte raises for too many or too few numbers, and for a row in a mode with no margins.
        with suppress(TypeError, AssertionError):
            method = getattr(self._screen, _ACTIONS[action])
            method(*numbers, private=True) if is_private else method(*numbers)

    def _escape(self, code: str) -> None:
        if code[0] in "()":
            self._screen.define_charset(code[1:], code[0])
        elif code == "E":
            self._screen.carriage_return()
            self._screen.index()
        elif code in _ESCAPES:
            getattr(self._screen, _ESCAPES[code])()
