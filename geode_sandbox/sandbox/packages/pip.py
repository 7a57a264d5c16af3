"""The indexes that pip uses on the host."""

import configparser
import json
import os
import sys
from pathlib import Path

from pydantic import BaseModel
from requests.utils import get_netrc_auth

from geode_sandbox.sandbox.packages.access import PackageAccess
from geode_sandbox.sandbox.packages.asking import ask, misconfigured, not_configured, settings_text
from geode_sandbox.sandbox.packages.sources import (
    Source,
    add_login,
    add_source,
    add_upstream,
    is_web,
    parse_source,
    url_for_container,
)

_NO_PIP = 99
# `pip config` shows only what is set. The parser also knows the defaults, and what overrides what.
_QUESTION = f"""
import json, sys
try:
    from pip._internal.commands import create_command
    from pip._internal.models.index import PyPI
except ImportError:
    sys.exit({_NO_PIP})
options = create_command("install").parse_args([])[0]
print(json.dumps(dict(
    indexes=[] if options.no_index else [options.index_url, *options.extra_index_urls],
    links=options.find_links,
    trusted=options.trusted_hosts,
    cert=options.cert,
    proxy=options.proxy,
    file_hosts={{PyPI.netloc: PyPI.file_storage_domain}},
)))
"""


class _Settings(BaseModel):
    indexes: list[str]
    links: list[str]
    trusted: list[str]
    cert: str | None
    proxy: str | None
    file_hosts: dict[str, str] = {}
    """Where an index keeps its files, if that is on another host."""


def pip_access() -> PackageAccess:
    settings = _from_pip() or _from_configuration()
    indexes = [parse_source(url, "pip") for url in settings.indexes if is_web(url)]
    links = [parse_source(url, "pip") for url in settings.links if is_web(url)]
    if not indexes and not links:
        raise not_configured("pip")
    file_hosts = (settings.file_hosts.get(index.origin.host) for index in indexes)
    sources = [*indexes, *links, *(parse_source(f"https://{h}", "pip") for h in file_hosts if h)]

    access = PackageAccess(certificate_files=[settings.cert] if settings.cert else [])
    for source in sources:
        add_source(access, source, verified=not _is_trusted(source, settings.trusted))
        if settings.proxy:
            add_upstream(access, source.target, settings.proxy)
    for source in sources:  # Afterwards, since a login in a URL comes first.
        if login := get_netrc_auth(f"{source.scheme}://{source.origin}"):
            add_login(access, source.target, *login)

    trusted = (s for s in sources if s.scheme == "http" or s.target in access.unverified)
    variables = {
        "PIP_INDEX_URL": [url_for_container(access, index, "pip") for index in indexes[:1]],
        "PIP_EXTRA_INDEX_URL": [url_for_container(access, index, "pip") for index in indexes[1:]],
        "PIP_NO_INDEX": [] if indexes else ["1"],
        "PIP_FIND_LINKS": [url_for_container(access, link, "pip") for link in links],
        "PIP_TRUSTED_HOST": sorted({source.authority for source in trusted}),
    }
    access.environment = {name: " ".join(words) for name, words in variables.items() if words}
    return access


def _is_trusted(source: Source, trusted: list[str]) -> bool:
    names = {source.origin.bracketed, str(source.origin)}
    return any(entry.lower() in names for entry in trusted)


def _from_pip() -> _Settings | None:
    for python in (sys.executable, "python3"):
        answer = ask(python, "-c", _QUESTION)
        if answer is None or answer.returncode == _NO_PIP:
            continue
        if answer.returncode:
            raise misconfigured("pip", "pip config list")
        return _Settings(**json.loads(answer.stdout.splitlines()[-1]))
    return None


def _from_configuration() -> _Settings:
    """For a host with no pip, whose administrator has still said where packages come from."""
    parser = configparser.RawConfigParser()
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = ("/etc/pip.conf", Path.home() / ".pip/pip.conf", user / "pip/pip.conf")
    try:
        for file in (*files, os.environ.get("PIP_CONFIG_FILE", os.devnull)):
            parser.read_string(settings_text(file))
    except configparser.Error:
        raise misconfigured("pip", "pip config list") from None
    sections = (parser[name] for name in ("global", "install") if name in parser)
    values = {key.replace("-", "_"): value for each in sections for key, value in each.items()}

    def setting(name: str) -> str:
        return os.environ.get(f"PIP_{name.upper()}") or values.get(name, "")

    return _Settings(
        indexes=setting("index_url").split() + setting("extra_index_url").split(),
        links=setting("find_links").split(),
        trusted=setting("trusted_host").split(),
        cert=setting("cert"),
        proxy=setting("proxy"),
    )
