"""Cutting a stream of bytes into lines, with a bound on what is held."""


class LineTooLong(Exception):
    pass


class Lines:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that this ends, without their newlines. Raises `LineTooLong`."""
        *lines, rest = data.split(b"\n")
        if lines and self.unfinished:
            lines[0] = bytes(self.unfinished) + lines[0]
            self.unfinished.clear()
        self.unfinished += rest
        if max(map(len, (self.unfinished, *lines))) > self._limit:
            raise LineTooLong
        return lines
