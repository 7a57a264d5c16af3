"""The channel's frames. Both ends use this module, and it does no I/O.

A frame is a kind, a stream number, a length, the payload and one closing byte. A payload too long
for one frame goes as PART frames, back to back, and then a last frame of its real kind.
"""

import json
import struct
from typing import Any, NamedTuple

HELLO = 1  # Starts a conversation. The guest sends it back, which marks where its own frames begin.
PING = 2  # Renews the lease.
STOP = 3
REQUEST = 4  # Opens a stream.
REPLY = 5  # Closes it.
DATA = 6
ERRORS = 7  # A program's stderr.
END = 8  # The sender has no more DATA for this stream.
CREDIT = 9  # The receiver has consumed this many bytes, so the sender may send as many more.
CANCEL = 10
RESIZE = 11  # A terminal's new rows and columns.
PART = 12

MAX_FRAME = 256 * 1024
MAX_MESSAGE = 256 * 2**20
WINDOW = 2 * 2**20
"""How many bytes of DATA and ERRORS a stream may have on their way."""

CONNECTION_WINDOW = 256 * 1024
"""Smaller, since a call's frames wait behind whatever a download has on its way."""
MAX_CONNECTIONS = 128

COUNT = struct.Struct("!I")
SIZE = struct.Struct("!HH")
_HEADER = struct.Struct("!BII")
_CLOSE = b"\xa5"

PADDING = bytes(_HEADER.size + MAX_FRAME + 2)
"""Sent on re-attaching. It fills out, and so voids, whatever frame a dead host left unfinished."""

Fields = dict[str, Any]


class WireError(Exception):
    """The bytes are not frames."""


class Frame(NamedTuple):
    kind: int
    stream: int
    payload: bytes


def encode(kind: int, stream: int = 0, payload: bytes | memoryview = b"") -> bytes:
    pieces: list[bytes | memoryview] = []
    rest = memoryview(payload)
    while len(rest) > MAX_FRAME:
        pieces += _HEADER.pack(PART, stream, MAX_FRAME), rest[:MAX_FRAME], _CLOSE
        rest = rest[MAX_FRAME:]
    pieces += _HEADER.pack(kind, stream, len(rest)), rest, _CLOSE
    return b"".join(pieces)


def message(fields: Fields, attachment: bytes = b"") -> bytes:
    """The payload of a REQUEST or a REPLY: one line of JSON, then any bytes."""
    return json.dumps(fields).encode() + b"\n" + attachment


def read_message(payload: bytes) -> tuple[Fields, bytes]:
    line, _, attachment = payload.partition(b"\n")
    try:
        fields = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        raise WireError("a message is not JSON") from error
    if not isinstance(fields, dict):
        raise WireError("a message is not a JSON object")
    return fields, attachment


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._parts = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Frame]:
        buffer = self._buffer
        buffer += data
        frames = []
        while buffer:
            if buffer[0] == 0:
                buffer[:] = buffer.lstrip(b"\0")
                self._parts.clear()
                continue
            if len(buffer) < _HEADER.size:
                break
            kind, stream, length = _HEADER.unpack_from(buffer)
            if kind > PART or length > MAX_FRAME or len(self._parts) + length > MAX_MESSAGE:
                raise WireError(f"a frame of kind {kind} and {length} bytes is not allowed")
            end = _HEADER.size + length
            if len(buffer) <= end:
                break
            payload, closing = bytes(memoryview(buffer)[_HEADER.size : end]), buffer[end]
            del buffer[: end + 1]
            if closing == 0:
                self._parts.clear()
            elif closing != _CLOSE[0]:
                raise WireError("a frame does not end where its header says")
            elif kind == PART:
                self._parts += payload
            elif self._parts:
                frames.append(Frame(kind, stream, b"".join((self._parts, payload))))
                self._parts.clear()
            else:
                frames.append(Frame(kind, stream, payload))
        return frames
