"""The proxy that this machine's variables name, for a library that would not heed them."""

import urllib.request
from urllib.parse import urlsplit


def proxy_for(url: str) -> str | None:
    host = urlsplit(url).hostname or ""
    is_direct = host in ("localhost", "::1") or host.startswith("127.")
    if is_direct or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get("https")
