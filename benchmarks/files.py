"""Files in and out. Each write is of new content, in the workspace, so the host stores it too."""

import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from statistics import median

from docker.models.containers import Container

from benchmarks import peer
from benchmarks.measuring import Row, faster, interleaved, timed
from geode_sandbox import Session

_UPLOADED = 5000


async def measure(scratch: Path) -> AsyncIterator[Row]:
    async with Session.open() as session:
        with peer.plain_container() as plain:
            for row in await _bytes(session, plain, "4 KiB", 4096, (50, 3), write_target=2):
                yield row
            for row in await _bytes(session, plain, "10 MiB", 10 * 2**20, (1, 1), write_target=1):
                yield row
            yield await _upload(session, plain, scratch)


def make_tree(top: Path, files: int) -> Path:
    for number in range(files):
        folder = top / f"d{number // 100}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"f{number}.txt").write_text(os.urandom(16).hex() * 8)
    return top


async def _bytes(
    session: Session,
    plain: Container,
    name: str,
    size: int,
    each: tuple[int, int],
    write_target: float,
) -> list[Row]:
    data = os.urandom(size)
    fresh = iter([os.urandom(16) + data[16:] for _ in range(10 * each[0])])
    ours, theirs = await interleaved(
        lambda: session.write_bytes("file", next(fresh)),
        lambda: peer.write(plain, "file", data),
        rounds=9,
        each=each,
    )
    write = faster(f"write {name}", median(ours), median(theirs), peer.NAME, write_target)
    await session.write_bytes("file", data)
    ours, theirs = await interleaved(
        lambda: session.read_bytes("file"), lambda: peer.read(plain, "file"), 9, each, data
    )
    return [write, faster(f"read {name}", median(ours), median(theirs), peer.NAME, 2)]


async def _upload(session: Session, plain: Container, scratch: Path) -> Row:
    ours, theirs = [], []
    for name in [f"tree{number}" for number in range(5)]:
        tree = make_tree(scratch / name, _UPLOADED)
        ours.append(await timed(partial(session.upload, tree, name)))
        theirs.append(await timed(partial(peer.upload, plain, tree, name)))
        stored = [c for c in session.receipts[-1].changes if c.after and c.after.stored]
        assert len(stored) == _UPLOADED
    return faster(f"upload {_UPLOADED:,} small files", median(ours), median(theirs), peer.NAME, 2)
