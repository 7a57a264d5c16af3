"""The end of a program's output, however much it prints."""


class Tail:
    def __init__(self, size: int) -> None:
        self.data, self._size = b"", size

    async def add(self, data: bytes) -> None:
        self.data = (self.data + data)[-self._size :]
