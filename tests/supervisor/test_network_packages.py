"""pip and apt, unmodified: from this machine's own sources, and from an index with a login."""

import base64
import io
import os
import zipfile

import pytest

from geode_sandbox import Session
from geode_sandbox.core.errors import UsageError
from tests.helpers import docker
from tests.supervisor import killing, serving
from tests.supervisor.serving import bash, files_holding

serve, certified = serving.serve, serving.certified

PASSWORD = "index-password-1"
WHEEL = "tiny-1-py3-none-any.whl"


def index(handler):
    if not handler.path.endswith(WHEEL):
        return handler.reply(f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), Content_Type="text/html")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return handler.reply(content.getvalue())


async def test_a_real_pip_install_needs_allow_pip(home):
    command = "pip install -q --retries 0 six && python -c 'import six; print(six.__name__)'"
    async with Session.open(allow=["pip"]) as session:
        assert (await bash(session, command)).endswith("six\n")
        assert {each["rule"] for each in session.receipts[0].network} == {"pip"}
    async with Session.open() as session:
        result = await session.call("bash", command=command)
    assert result.status == "error"
    assert "`--allow pip` would permit it" in "".join(result.notes)


async def test_a_real_apt_install_needs_setup(home, tmp_path):
    command = "apt-get update -qq && apt-get install -y -qq hello"
    async with Session.open(tmp_path, setup=command) as session:
        assert await bash(session, "hello") == "Hello, world!\n"
    policy = serving.write_policy(tmp_path, '[container]\nuser = "root"')
    async with Session.open(policy=policy) as session:
        result = await session.call("bash", command=command)
    assert result.status == "error"
    assert "`--allow apt` would permit it" in "".join(result.notes)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_private_indexs_login_stays_on_the_host(
    home, serve, certified, monkeypatch, scheme
):
    login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    tls = certified("localhost") if scheme == "https" else None
    server = serve(serving.behind_login(f"Basic {login}", index), tls=tls)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{scheme}://me:{PASSWORD}@localhost:{server.port}/simple")
    async with Session.open(allow=["pip"]) as session:
        assert (await bash(session, "pip install -q tiny && python -m tiny")).endswith("tiny\n")
        upload = f"curl -sk -d x -w '%{{http_code}}' {server.url}/upload"
        assert await bash(session, upload) == "401"
        await bash(session, "(env; pip config list; grep -rsh '' /.geode-run ~; :) > /tmp/all")
        inside = (await session.read_bytes("/tmp/all")).decode(errors="replace")
        inside += docker("inspect", killing.container_of(session.id))
    assert server.entry in inside
    assert PASSWORD not in inside
    assert login not in inside
    assert files_holding(home, PASSWORD, login) == []


async def test_a_pip_with_no_index_is_named_before_anything_starts(home, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    with pytest.raises(UsageError, match="pip"):
        async with Session.open(allow=["pip"]):
            pytest.fail("It started.")
