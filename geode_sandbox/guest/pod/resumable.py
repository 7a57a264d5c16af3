"""A byte stream that outlives its connections. Both ends use this module, and it does no I/O.

Each piece says how many bytes its sender has received so far. An end keeps what it has sent until
it hears that it arrived, and sends the rest again on the next connection.
"""

import struct

_HEADER = struct.Struct("!QI")
_END = 2**32 - 1
_TELL_BYTES = 256 * 1024


class Resumable:
    """Each method gives the bytes to put on the present connection."""

    def __init__(self) -> None:
        self.is_joined = False
        """The other end has said, on this connection, where it had got to."""
        self.has_ended = False
        self._kept = bytearray()
        self._confirmed = self._received = self._told = self._left = 0
        self._partial = b""

    @property
    def unconfirmed(self) -> int:
        return len(self._kept)

    def connect(self) -> bytes:
        """Nothing more from an earlier connection may be given to `receive`."""
        self.is_joined, self._left, self._partial = False, 0, b""
        return self._piece(b"")

    def send(self, data: bytes) -> bytes:
        self._kept += data
        return self._piece(data) if self.is_joined else b""

    def end(self) -> bytes:
        return _HEADER.pack(self._received, _END)

    def receive(self, wire: bytes) -> tuple[bytes, bytes]:
        """The stream's next bytes, and then any answer. Raises `ValueError` for nonsense."""
        rest, self._partial = memoryview(self._partial + wire), b""
        pieces, answer = [], b""
        while rest:
            if self._left:
                pieces.append(piece := rest[: self._left])
                rest, self._left = rest[len(piece) :], self._left - len(piece)
                self._received += len(piece)
            elif len(rest) < _HEADER.size:
                self._partial = bytes(rest)
                break
            else:
                answer += self._take_header(*_HEADER.unpack_from(rest))
                rest = rest[_HEADER.size :]
        if self._received - self._told >= _TELL_BYTES:
            answer += self._piece(b"")
        return b"".join(pieces), answer

    def _take_header(self, confirmed: int, length: int) -> bytes:
        if not 0 <= confirmed - self._confirmed <= len(self._kept):
            raise ValueError("the two ends disagree on what was sent")
        del self._kept[: confirmed - self._confirmed]
        self._confirmed, self.has_ended = confirmed, length == _END
        self._left = 0 if self.has_ended else length
        was_joined, self.is_joined = self.is_joined, True
        return b"" if was_joined or not self._kept else self._piece(bytes(self._kept))

    def _piece(self, data: bytes) -> bytes:
        self._told = self._received
        return _HEADER.pack(self._received, len(data)) + data
