"""Carries the channel between the guest and an `exec`, from a container of its own.

A container's stdout goes to the node's log, so the guest gets two pipes in its place. Here the
workload can neither signal this process nor open its descriptors, even as root.

`relay hold SECONDS` is the container's program. `relay join NAME` is what the host execs: it
hands over its stdin and stdout, and waits. The same NAME again goes on where the last left off.
"""

import os
import select
import socket
import sys
from contextlib import suppress

from ..link import widen
from ..wire import MAX_FRAME
from .places import DOOR, MEETING
from .resumable import Resumable

_MAX_HELD = 4 * 2**20
_LAST_WORDS_SECONDS = 1


class Relay:
    def __init__(self, door: socket.socket, to_guest: int, from_guest: int) -> None:
        self._door, self._to_guest, self._from_guest = door, to_guest, from_guest
        self._name, self._stream = b"", Resumable()
        self._caller: socket.socket | None = None
        self._from_host = self._to_host = -1
        self._for_guest, self._for_host = bytearray(), bytearray()

    def run(self) -> None:
        """Until the guest ends, which it does itself after a silent lease."""
        while True:
            ready = self._wait()
            if self._from_guest in ready:
                if not (data := os.read(self._from_guest, MAX_FRAME)):
                    return self._say_goodbye()
                self._for_host += self._stream.send(data)
            try:
                if self._from_host in ready:
                    self._hear_host()
                if self._caller:
                    _flush(self._to_host, self._for_host)
                else:
                    self._for_host.clear()
            except (OSError, ValueError):
                self._hang_up()
            with suppress(BrokenPipeError):
                _flush(self._to_guest, self._for_guest)
            if self._door.fileno() in ready:
                self._admit()

    def _wait(self) -> set[int]:
        poll = select.poll()
        poll.register(self._door, select.POLLIN)
        # A hang-up is reported whatever is asked for.
        poll.register(self._from_guest, select.POLLIN * (self._stream.unconfirmed < _MAX_HELD))
        if self._for_guest:
            poll.register(self._to_guest, select.POLLOUT)
        if self._caller:
            poll.register(self._from_host, select.POLLIN * (len(self._for_guest) < _MAX_HELD))
            if self._for_host:
                poll.register(self._to_host, select.POLLOUT)
        return {descriptor for descriptor, _ in poll.poll()}

    def _hear_host(self) -> None:
        if not (wire := os.read(self._from_host, MAX_FRAME)):
            raise ConnectionResetError
        data, answer = self._stream.receive(wire)
        self._for_guest += data
        self._for_host += answer

    def _admit(self) -> None:
        caller, _ = self._door.accept()
        name, descriptors, _, _ = socket.recv_fds(caller, 100, 2)
        if len(descriptors) != 2:
            return caller.close()
        self._hang_up()  # An exec can outlive the connection that it was started for.
        if name != self._name:
            self._name, self._stream = name, Resumable()
        self._caller, (self._from_host, self._to_host) = caller, descriptors
        for descriptor in descriptors:
            widen(descriptor)
        self._for_host = bytearray(self._stream.connect())
        return None

    def _hang_up(self) -> None:
        if self._caller:
            os.close(self._from_host)
            os.close(self._to_host)
            self._caller.close()
        self._caller, self._from_host, self._to_host = None, -1, -1

    def _say_goodbye(self) -> None:
        self._for_host += self._stream.end()
        with suppress(OSError):
            while self._caller and self._for_host:
                if not select.select([], [self._to_host], [], _LAST_WORDS_SECONDS)[1]:
                    return
                _flush(self._to_host, self._for_host)


def _flush(descriptor: int, waiting: bytearray) -> None:
    with suppress(BlockingIOError):
        while waiting:
            del waiting[: os.write(descriptor, waiting)]


def hold(seconds: float) -> None:
    door = socket.socket(socket.AF_UNIX)
    door.bind(DOOR)
    door.listen()
    (its_input, to_guest), (from_guest, its_output) = os.pipe(), os.pipe()
    # The guest is the only one to come: this closes before there is any workload.
    with socket.socket(socket.AF_UNIX) as meeting:
        meeting.bind(MEETING)
        meeting.listen()
        meeting.settimeout(seconds)
        with meeting.accept()[0] as guest:
            socket.send_fds(guest, [b"."], [its_input, its_output])
    os.close(its_input)
    os.close(its_output)
    os.set_blocking(to_guest, False)
    Relay(door, to_guest, from_guest).run()


def join(name: str) -> None:
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(DOOR)
        socket.send_fds(door, [name.encode()], [0, 1])
        door.recv(1)


if __name__ == "__main__":
    hold(float(sys.argv[2])) if sys.argv[1] == "hold" else join(sys.argv[2])
