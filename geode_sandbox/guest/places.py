"""The fixed paths of a session's container."""

WORKSPACE = "/workspace"
TOOLBOX = "/.geode"
PROGRAMS = f"{TOOLBOX}/bin"
SCRATCH = "/.geode-run"
PROXY_PORT = 28128

UNRECORDED = frozenset({"/proc", "/sys", "/dev", TOOLBOX, SCRATCH})

# The engine mounts these one by one, so a watch on /etc does not see them change.
ENGINE_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


def within(path: str, folder: str) -> bool:
    return folder in (path, "/") or path.startswith(folder + "/")


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"
