"""What `--allow pip`, `apt` or `npm` stands for on this host."""

from geode_sandbox.config.hosts import PACKAGE_CLIENTS
from geode_sandbox.core.errors import UsageError
from geode_sandbox.sandbox.docker.engine import Engine, connect
from geode_sandbox.sandbox.packages.access import PackageAccess
from geode_sandbox.sandbox.packages.apt import apt_access
from geode_sandbox.sandbox.packages.npm import npm_access
from geode_sandbox.sandbox.packages.pip import pip_access


def package_access(
    client: str, *, image_is_ours: bool, engine: Engine | None = None
) -> PackageAccess:
    """Blocks. Call it through `Engine.run`, since apt may need our base image built."""
    match client:
        case "pip":
            return pip_access()
        case "npm":
            return npm_access()
        case "apt":
            return apt_access(engine or connect(), image_is_ours=image_is_ours)
    raise UsageError(f"{client!r} is not a package client. Use {', '.join(PACKAGE_CLIENTS)}.")
