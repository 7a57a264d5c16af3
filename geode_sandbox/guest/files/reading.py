"""read_file: some lines of a text file, or the whole of an image."""

import codecs
import io
import os

from .. import wire
from . import pictures
from .job import Job, Refusal, open_regular

_IMAGES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}
_BLOCK = 2**16
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read(job: Job) -> wire.Fields:
    descriptor, status = open_regular(job.path, os.O_RDONLY)
    with open(descriptor, "rb") as file:
        start = file.peek(4096)
        for magic, media_type in _IMAGES.items():
            if start.startswith(magic):
                if status.st_size > job.request["max_image"]:
                    raise Refusal(
                        f"{job.path} is an image of {status.st_size} bytes, and the limit is "
                        f"{job.request['max_image']}. Make a smaller copy and read that."
                    )
                pictures.check(job.path, image := file.read(status.st_size))
                job.send(image)
                return {"media_type": media_type}
        wide = start.startswith(_WIDE_MARKS)
        if b"\0" in start and not wide:
            raise Refusal(
                f"{job.path} is a binary file of {status.st_size} bytes. "
                "Look at it with a program such as file or od."
            )
        text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "replace", newline="\n")
        return _lines(text, job.request["offset"], job.request["limit"], job.request["max_text"])


def _skip(text: io.TextIOBase, lines: int) -> int:
    """Gives how many there were to skip."""
    left, last = lines, "\n"
    # So few characters cannot hold too many line ends.
    while left and (piece := text.read(min(left - 1, _BLOCK)) + text.readline(_BLOCK)):
        left, last = left - piece.count("\n"), piece[-1]
    return lines - left + (last != "\n")


def _lines(text: io.TextIOBase, offset: int, limit: int, room: int) -> wire.Fields:
    skipped = _skip(text, max(offset - 1, 0))
    lines: list[str] = []
    clipped = more = False
    while line := text.readline(room + 1):
        more = len(lines) == limit or len(line) > room
        if more and not lines:
            lines, clipped = [line[:room]], True
        if more:
            break
        lines.append(line)
        room -= len(line)
    counts = {"skipped": skipped, "lines": len(lines), "more": more, "clipped": clipped}
    return {"output": "".join(lines), **counts}
