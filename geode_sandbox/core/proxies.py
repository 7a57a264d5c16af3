"""The proxy that this machine's variables name, for a library that would not heed them."""

import urllib.request
from urllib.parse import urlsplit

from geode_sandbox.core.loopback import is_loopback


def proxy_for(url: str) -> str | None:
    if is_loopback(url) or urllib.request.proxy_bypass(urlsplit(url).hostname or ""):
        return None
    return urllib.request.getproxies().get("https")
