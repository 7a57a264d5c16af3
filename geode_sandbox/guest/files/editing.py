"""edit_file: replace exactly the bytes named, and leave every other as it is."""

import codecs
import os
import re
from itertools import islice

from .. import wire
from .job import Job, Refusal, open_regular
from .writing import overwrite

_MAX_FILE = 100 * 2**20
_MAX_SHOWN_LINES = 40
_MAX_SEARCHED_LINES = 50_000
_LINE_END = re.compile(r"\r?\n")
_WIDE = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def edit(job: Job) -> wire.Fields:
    descriptor, status = open_regular(job.path, os.O_RDONLY)
    with open(descriptor, "rb") as file:
        if status.st_size > _MAX_FILE:
            raise Refusal(f"{job.path} is over {_MAX_FILE} bytes. Change it with sed or a script.")
        data = file.read()
    # Both error handlers give back every byte that they could not decode.
    wide = _WIDE.get(data[:2]) if len(data) % 2 == 0 else None
    codec = (wide, "surrogatepass") if wide else ("utf-8", "surrogateescape")
    request = job.request
    text, count = replace(data.decode(*codec), request["old"], request["new"], request["all"])
    if (edited := text.encode(*codec)) == data:
        raise Refusal(
            "The edit would change nothing: the new text is the same as the old, or differs only "
            "in its line endings. To convert those, use sed or write_file."
        )
    overwrite(job.path, [edited], len(edited))
    return {"count": count}


def replace(text: str, old: str, new: str, every: bool) -> tuple[str, int]:
    """A newline in `old` matches either line ending, and one in `new` becomes the local one."""
    if "\r\n" not in text:
        pattern = re.escape(old)
    else:
        pattern = r"\r?\n".join(map(re.escape, re.split(r"(?<!\r)\n", old)))
    regex = re.compile(pattern)
    if not (first := regex.search(text)):
        raise Refusal(f"The old text was not found, and nothing was changed.{_nearest(text, old)}")
    # The LF of a matched CRLF is not the start of a second match.
    step = 2 if old.startswith("\n") and first[0].startswith("\r") else 1
    if not every and regex.search(text, first.start() + step):
        count = max(2, sum(1 for _ in regex.finditer(text)))
        starts = (match.start() for match in islice(regex.finditer(text), 10))
        lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts)
        raise Refusal(
            f"The old text was found {count} times (from line {lines}), and nothing "
            "was changed. Add nearby text to make it unique, or set all to replace every one."
        )
    adapts = "\n" in new and "\r\n" in text
    return regex.subn(lambda match: _with_local_endings(new, match) if adapts else new, text)


def _with_local_endings(new: str, match: re.Match[str]) -> str:
    """Lines that are quoted only for context keep their own endings, even in a mixed file."""
    old_lines, endings = _LINE_END.split(match[0]), _LINE_END.findall(match[0])
    *lines, last = new.split("\n")
    same = 0
    while same < min(len(lines), len(endings)) and lines[same].rstrip("\r") == old_lines[same]:
        same += 1
    if (added := len(lines) - len(endings)) < 0:
        del endings[same : same - added]
    else:
        local = endings[same] if same < len(endings) else _ending_at(match.string, match.end())
        endings[same:same] = [local] * added
    pairs = zip(lines, endings, strict=True)
    return "".join(line + ("\n" if line.endswith("\r") else end) for line, end in pairs) + last


def _ending_at(text: str, position: int) -> str:
    newline = text.find("\n", position)
    newline = text.rfind("\n") if newline < 0 else newline
    return "\r\n" if newline > 0 and text[newline - 1] == "\r" else "\n"


def _nearest(text: str, old: str) -> str:
    import difflib  # Only a miss needs it.

    lines, wanted = text.split("\n"), old.strip("\n").split("\n")
    bare = [line.strip()[:200] for line in lines[:_MAX_SEARCHED_LINES]]
    anchors = sorted(enumerate(wanted), key=lambda each: -len(each[1].strip()))[:3]
    starts = {
        max(0, number - offset)
        for offset, anchor in anchors
        for close in difflib.get_close_matches(anchor.strip()[:200], set(bare) - {""}, 3, 0.4)
        for number in [number for number, line in enumerate(bare) if line == close][:10]
    }
    if not starts:
        return " Nothing in the file is close to it. Read the file again."

    def likeness(start: int) -> float:
        pairs = zip(bare[start:], wanted[:_MAX_SHOWN_LINES], strict=False)
        return sum(difflib.SequenceMatcher(None, a, b.strip()[:200]).ratio() for a, b in pairs)

    best = max(sorted(starts), key=likeness)
    shown = lines[best : best + min(len(wanted), _MAX_SHOWN_LINES)]
    excerpt = "\n".join(line.rstrip("\r")[:500] for line in shown)
    # As read_file shows the bytes that are not text.
    excerpt = re.sub("[\ud800-\udfff]", "\ufffd", excerpt)
    return f" The nearest match starts at line {best + 1}:\n{excerpt}"
