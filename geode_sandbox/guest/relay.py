"""A program that joins its stdin and stdout to one TCP connection: `relay HOST PORT`."""

import os
import socket
import sys
import threading
from contextlib import suppress


def main(host: str, port: str) -> None:
    try:
        connection = socket.create_connection((host, int(port)))
    except (OSError, ValueError) as error:
        sys.exit(f"{host}:{port} cannot be reached from the container: {error}")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, 2**18):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=send, daemon=True).start()
    with suppress(OSError):
        while data := connection.recv(2**18):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
