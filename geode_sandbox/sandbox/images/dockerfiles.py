"""The images that a Dockerfile builds on, and putting others in their place."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase

_GAP = r"(?:[ \t]|\\[ \t]*\r?\n)+"
_NOISE = r"""(?m)^[ \t]*#.*\n|[\\`][ \t]*\r?\n|[\\"']"""
_FROM = re.compile(rf"\s*FROM(?:{_GAP}--\S+)*{_GAP}([^\s\\]+)(?:{_GAP}AS{_GAP}(\S+))?", re.I)
_COPY_FROM = re.compile(rf"\s*COPY(?:{_GAP}--\S+)*?{_GAP}--from=([^\s\\]+)", re.I)
_ARG = re.compile(r"""\s*ARG[ \t]+(\w+)(?:=["']?([^\s"']*))?""", re.I)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_HEREDOC = re.compile(r"""(?<=\s)\d*<<-?["']?([A-Za-z_]\w*)""")
_NEEDS_BUILDKIT = re.compile(r"\s*(?:RUN|COPY|ADD)\s+(?:--\S+\s+)*--(?!from=|chown=)", re.I)
_DOWNLOAD = re.compile(r"\s*(?:ONBUILD\s+)?ADD\s.*(?:://|@|\$)", re.I | re.S)


def replace_bases(text: str, arguments: Mapping[str, str], choose: Callable[[str], str]) -> str:
    """`choose` is given each outside image, with its variables filled in, and gives one to use."""
    values: dict[str, str] = {}
    stages, pieces, has_begun = {"scratch"}, [], False
    for instruction, heredocs in _instructions(text):
        if not has_begun and (argument := _ARG.match(instruction)):
            values[argument[1]] = arguments.get(argument[1], _filled(argument[2] or "", values))
        start = _FROM.match(instruction)
        if found := start or _COPY_FROM.match(instruction):
            name = _filled(found[1], values)
            is_outside = name.lower() not in stages and not name.isdigit() and "$" not in name
            if is_outside and (chosen := choose(name)) != name:
                instruction = instruction[: found.start(1)] + chosen + instruction[found.end(1) :]
        if start:
            has_begun = True
            stages.add((start[2] or "").lower())
        pieces += [instruction, heredocs]
    return "".join(pieces)


def needs_buildkit(text: str) -> bool:
    return any(heredocs or _NEEDS_BUILDKIT.match(each) for each, heredocs in _instructions(text))


def may_download(text: str) -> bool:
    """The engine itself fetches an ADD's URL, whatever network the build has."""
    return any(_DOWNLOAD.match(re.sub(_NOISE, "", each)) for each, _ in _instructions(text))


def stand_in(name: str, image_map: Mapping[str, str]) -> str | None:
    """A key with no digest also matches the name with any digest. It may hold `*`."""
    tagged, _, digest = _short(name).partition("@")
    forms = [f"{tagged}@{digest}", tagged, tagged if ":" in tagged else f"{tagged}:latest"]
    forms.append(tagged.removesuffix(":latest"))
    matches = (to for form in forms for key, to in image_map.items() if _short(key) == form)
    globs = (
        to for form in forms for key, to in image_map.items() if fnmatchcase(form, _short(key))
    )
    return next(matches, None) or next(globs, None)


def _short(name: str) -> str:
    return name.removeprefix("docker.io/").removeprefix("library/")


def _filled(word: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda m: values.get(m[1] or m[2]) or m[3] or m[0], word)


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each with the text of its heredocs, in which a line may look like an instruction."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    last_seen = {line.strip(): at for at, line in enumerate(lines)}
    at = 0
    while at < len(lines):
        begin, at = at, at + 1
        if lines[begin].lstrip().startswith("#"):
            yield lines[begin], ""
            continue
        goes_on = lines[begin].rstrip().endswith("\\")
        while goes_on and at < len(lines):
            line, at = lines[at].strip(), at + 1
            goes_on = not line or line.startswith("#") or line.endswith("\\")
        instruction, end = "".join(lines[begin:at]), at
        for word in _HEREDOC.findall(instruction):
            if last_seen.get(word, -1) >= at:
                at = next(n for n in range(at, len(lines)) if lines[n].strip() == word) + 1
        yield instruction, "".join(lines[end:at])
