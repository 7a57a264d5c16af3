"""This installation's Ed25519 key. The private half never leaves the state folder."""

import os
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from geode_sandbox.store.database import damaged, explained, folder_lock

_FORMAT = b"geode-sandbox ed25519 1\n"


def signing_key(folder: Path) -> Ed25519PrivateKey:
    path = folder / "signing.key"
    with explained(path):
        if not path.exists():
            _create(path)
        data = path.read_bytes()
    if not data.startswith(_FORMAT) or len(data) != len(_FORMAT) + 32:
        raise damaged(path, "it is not a signing key")
    return Ed25519PrivateKey.from_private_bytes(data.removeprefix(_FORMAT))


def _create(path: Path) -> None:
    with folder_lock(path.parent):
        if path.exists():
            return
        unfinished = path.with_suffix(".new")
        with open(os.open(unfinished, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_FORMAT + Ed25519PrivateKey.generate().private_bytes_raw())
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(path)
