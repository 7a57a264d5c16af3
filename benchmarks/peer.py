"""The docker SDK alone, on a plain container of the same image."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import docker
from docker.models.containers import Container

from geode_sandbox import Session
from geode_sandbox.sandbox.docker.engine import connect
from geode_sandbox.sandbox.images.recipe import BASE

NAME = "docker SDK"


@cache
def client() -> docker.DockerClient:
    return docker.DockerClient(f"unix://{connect().socket_path}", version="auto")


def start() -> Container:
    labels = {"geode-sandbox.benchmark": "peer"}
    return client().containers.run(BASE.tag, ["sleep", "3600"], detach=True, labels=labels)


@contextmanager
def plain_container() -> Iterator[Container]:
    container = start()
    try:
        yield container
    finally:
        container.remove(force=True)


def their_echo(container: Container) -> str:
    return bytes(container.exec_run(["echo", "hello"]).output).decode()  # type: ignore[arg-type]


async def our_echo(session: Session) -> str:
    result = await session.call("bash", command="echo hello")
    assert result.receipt and result.receipt.state == "committed"
    return result.output


def write(container: Container, name: str, data: bytes) -> None:
    entry, archive = tarfile.TarInfo(name), io.BytesIO()
    entry.size = len(data)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(data))
    container.put_archive("/tmp", archive.getvalue())


def read(container: Container, name: str) -> bytes:
    archive = io.BytesIO(b"".join(container.get_archive(f"/tmp/{name}")[0]))
    with tarfile.open(fileobj=archive) as tar:
        return (tar.extractfile(name) or io.BytesIO()).read()


def upload(container: Container, folder: Path, name: str) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, name)
    container.put_archive("/tmp", archive.getvalue())
