"""The files for looking up names, in a container for which the engine has set up no network."""

import os
from contextlib import suppress


def write_files(hosts: str) -> None:
    """Anew at each start, as the engine would. Those that it has mounted are left alone."""
    with open("/proc/self/mountinfo", "rb") as file:
        mounted = {os.fsdecode(line.split()[4]) for line in file}
    for path, text in ("/etc/hosts", hosts), ("/etc/resolv.conf", ""):
        if os.path.realpath(path) not in mounted:
            # A root workload may have left anything there, so it is never opened.
            with suppress(OSError):
                os.unlink(path)
            with suppress(OSError), open(path, "x") as fresh:
                fresh.write(text)
