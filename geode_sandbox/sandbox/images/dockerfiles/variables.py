"""The values that ARG and ENV give, for the few words that we must fill in ourselves."""

import re
from collections import ChainMap
from collections.abc import Mapping

from geode_sandbox.sandbox.images.dockerfiles.syntax import WORD, BuildFailed

_REFERENCE = r"\$(?P<bare>\w+)|\$\{(?P<braced>\w+)(?:(?P<colon>:?)(?P<sign>[-+])"
_REFERENCE += r"(?P<other>(?:[^{}]|\{[^{}]*+\})*+))?\}"
_MAX_FILLED = 2**24


class Variables:
    def __init__(
        self, given: Mapping[str, str], automatic: Mapping[str, str], escape: str = "\\"
    ) -> None:
        """`given` count only once an ARG names them. `automatic` are known to any FROM."""
        sign = re.escape(escape)
        quoted = rf"""'(?P<single>[^']*+)'|"(?P<double>(?:{sign}.|[^"{sign}])*+)\""""
        self._in_text = re.compile(f"{sign}(?P<escaped>.)|{_REFERENCE}")
        self._in_word = re.compile(f"{self._in_text.pattern}|{quoted}")
        self._given, self._room = given, _MAX_FILLED
        self._arguments = self._outer = dict(automatic)
        self._env: dict[str, str] = {}

    def begin_stage(self, env: dict[str, str]) -> None:
        """ENV lines go on to change `env`."""
        self._arguments, self._env = {}, env

    def follow_arg(self, text: str) -> None:
        for name, equals, default in (word.partition("=") for word in WORD.findall(text)):
            value = self.word(default) if equals else self._outer.get(name)
            if (value := self._given.get(name, value)) is not None:
                self._arguments[name] = value

    def follow_env(self, text: str) -> None:
        first, rest = [*text.split(None, 1), "", ""][:2]
        words = WORD.findall(text) if "=" in first else [f"{first}={rest}"]
        pairs = (word.partition("=") for word in words)
        self._env.update({name: self.word(value) for name, _, value in pairs})

    def word(self, text: str) -> str:
        return self._fill(self._in_word, text, ChainMap(self._env, self._arguments))

    def outer_word(self, text: str) -> str:
        """With only the ARGs before the first FROM."""
        return self._fill(self._in_word, text, self._outer)

    def text(self, text: str) -> str:
        """Quotes mean nothing in it."""
        return self._fill(self._in_text, text, ChainMap(self._env, self._arguments))

    def _fill(self, pattern: re.Pattern[str], text: str, values: Mapping[str, str]) -> str:
        def filled(found: re.Match[str]) -> str:
            if found.lastgroup in ("escaped", "single"):
                return found[found.lastgroup]
            if found.lastgroup == "double":
                return self._fill(self._in_text, found["double"], values)
            value = values.get(found["bare"] or found["braced"])
            is_set = bool(value) if found["colon"] else value is not None
            if found["sign"] == ("+" if is_set else "-"):
                return self._fill(pattern, found["other"], values)
            self._room -= len(value or "")
            if self._room < 0:  # A few lines of `ENV a=$a$a` could fill the host's memory.
                raise BuildFailed("Its Dockerfile's variables come to over 16 MiB.")
            return value or ""

        return pattern.sub(filled, text)
