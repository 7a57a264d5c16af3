"""Tells a token in the path of a source's URL from the name of a team, a feed or a build."""

import re
from urllib.parse import unquote

_SHORTEST, _SHORTEST_BESIDE_A_LOGIN = 6, 16
_LONGEST_NUMBER = 10
_SNAPSHOT_TIME = re.compile(r"\d{8}T\d{6}Z")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_WORDS = re.compile(r"(?:[A-Z]*+[a-z]{3,}+)++[A-Z]*\d*")
_HEX = re.compile(r"[0-9a-f]+", re.IGNORECASE)
_UNSPEAKABLE = re.compile(r"[b-df-hj-np-tv-xz]{7}", re.IGNORECASE)


def holds_token(path: str, has_login: bool) -> bool:
    """A host that is given a login seldom wants a token too, and may name a feed by a UUID."""
    text = _SNAPSHOT_TIME.sub("", unquote(path))
    if "?" in path or (_UUID.search(text) and not has_login):
        return True
    shortest = _SHORTEST_BESIDE_A_LOGIN if has_login else _SHORTEST
    return not all(map(_is_name, re.findall(rf"[A-Za-z0-9]{{{shortest},}}", text)))


def _is_name(run: str) -> bool:
    parts = _PART.findall(run)
    if any(map(_UNSPEAKABLE.search, parts)):
        return False
    if len(run) >= _SHORTEST_BESIDE_A_LOGIN:
        return bool(_WORDS.fullmatch(run))
    if run.isdigit():
        return len(run) <= _LONGEST_NUMBER
    # Random text changes between upper case, lower case and digits far more often than a name.
    is_choppy = len(parts) > 3 and (len(run) < 3 * len(parts) or not run.isalpha())
    return not is_choppy and not _HEX.fullmatch(run)
