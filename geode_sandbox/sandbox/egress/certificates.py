"""The certificates that the host trusts, which its containers then trust too."""

import os
import re
import ssl
from collections.abc import Iterable
from pathlib import Path

import certifi

from geode_sandbox.core.errors import UsageError

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def host_certificates(more: Iterable[str]) -> str:
    """Only the certificates: a PEM file can hold a private key beside them."""
    system = ssl.get_default_verify_paths().cafile or certifi.where()
    named = filter(None, map(os.environ.get, _VARIABLES))
    folders = filter(os.path.isdir, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep))
    found: dict[bytes, None] = {}
    for path in dict.fromkeys([system, *named, *folders, *more]):
        try:
            hashed = filter(Path.is_file, Path(path).glob("*.[0-9]"))
            for file in sorted(hashed) if os.path.isdir(path) else [Path(path)]:
                found |= dict.fromkeys(_CERTIFICATE.findall(file.read_bytes().replace(b"\r", b"")))
        except OSError as error:
            raise UsageError(
                f"The certificates in {path} cannot be read: {error.strerror}. "
                "Correct the variable or the setting that names that file."
            ) from error
    return "".join(f"{certificate.decode()}\n" for certificate in found)
