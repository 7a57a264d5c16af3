import base64
import sys
from urllib.parse import urlsplit

import pytest

from geode_sandbox.config.hosts import SUPERVISOR, Target
from geode_sandbox.core.errors import UsageError
from geode_sandbox.sandbox.packages.access import PackageAccess
from geode_sandbox.sandbox.packages.finding import package_access

UUID = "3f2b8c1e-7a4d-4e9b-b6f0-52d1c9a8e734"


def pip():
    return package_access("pip", image_is_ours=True)


def basic(login):
    return base64.b64encode(login.encode()).decode()


def test_the_default_index_and_its_file_host_come_from_pip_and_not_the_repo(user, monkeypatch):
    (user / "pip").mkdir()
    (user / "pip/__init__.py").write_text("raise SystemExit('the repo ran')")
    monkeypatch.chdir(user)
    access = pip()
    index, files = access.hosts
    assert index == (urlsplit(access.environment["PIP_INDEX_URL"]).hostname, 443)
    assert (files.host != index.host, files.port, access.authorization) == (True, 443, {})


def test_logins_stay_on_the_host(user, monkeypatch):
    (user / "pip.conf").write_text(
        "[global]\nindex-url = https://me:url%2Fpassword@a.invalid/simple\n"
        "extra-index-url = http://localhost:8081/simple\ntrusted-host = c.invalid\n"
        "find-links =\n /local/wheels\n https://c.invalid:8443/wheels\n"
        "cert = /ca.pem\nproxy = http://p:proxy-password@proxy.invalid:3128\n"
    )
    (user / ".netrc").write_text("machine localhost login you password netrc-password\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(user / "pip.conf"))
    hosts = a, b, c = Target("a.invalid", 443), Target(SUPERVISOR, 8081), Target("c.invalid", 8443)
    mine, yours = basic("me:url/password"), basic("you:netrc-password")
    assert pip() == PackageAccess(
        hosts=list(hosts),
        authorization={a: f"Basic {mine}", b: f"Basic {yours}"},
        secret_values=[mine, "url/password", "proxy-password", yours, "netrc-password"],
        upstream=dict.fromkeys(hosts, "http://p:proxy-password@proxy.invalid:3128"),
        unverified=[c],
        certificate_files=["/ca.pem"],
        environment={
            "PIP_INDEX_URL": "https://a.invalid/simple",
            "PIP_EXTRA_INDEX_URL": f"http://{SUPERVISOR}:8081/simple",
            "PIP_FIND_LINKS": "https://c.invalid:8443/wheels",
            "PIP_TRUSTED_HOST": f"c.invalid:8443 {SUPERVISOR}:8081",
        },
    )


def test_a_bad_url_is_refused_without_showing_its_password(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter/two@a.invalid/simple")
    with pytest.raises(UsageError, match="percent-encoded") as caught:
        pip()
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("path", ["/x7Kq2mPa/simple", f"/{UUID}/simple", "/simple?key=hunter"])
def test_a_token_in_a_path_or_a_query_is_refused_unshown(monkeypatch, path):
    monkeypatch.setenv("PIP_INDEX_URL", f"https://a.invalid{path}")
    with pytest.raises(UsageError, match="token in its path or query") as caught:
        pip()
    assert path not in str(caught.value)


def test_a_feed_with_a_login_may_be_named_by_a_uuid(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:hunter2@a.invalid/{UUID}/simple")
    assert pip().environment["PIP_INDEX_URL"] == f"https://a.invalid/{UUID}/simple"


def test_a_configuration_that_pip_cannot_read_is_an_error(user, monkeypatch):
    (user / "pip.conf").write_text("index-url = https://me:hunter2@a.invalid\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(user / "pip.conf"))
    with pytest.raises(UsageError, match="pip config list") as caught:
        pip()
    assert "hunter" not in str(caught.value)


def test_with_no_pip_its_configuration_is_enough(user, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(user / "missing"))
    monkeypatch.setenv("PATH", str(user))
    monkeypatch.setenv("PIP_INDEX_URL", "/a/folder")
    with pytest.raises(UsageError, match="--allow HOST"):
        pip()
    monkeypatch.delenv("PIP_INDEX_URL")
    (user / "pip.conf").write_bytes(
        b"\xef\xbb\xbf[global]\r\n\r\nindex-url=https://a.invalid/s\r\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(user / "pip.conf"))
    assert pip().environment == {"PIP_INDEX_URL": "https://a.invalid/s"}
