"""The command, killed just before a chosen file is written or a chosen kind of ref is moved.

Each line of input is a point and a command's words. It runs in a fork, so imports are paid once.
"""

import json
import os
import signal
import sys

from geode_sandbox.cli.main import main
from geode_sandbox.experiments import campaign, files, seal  # noqa: F401
from geode_sandbox.experiments.repository import Repository

write, move = files.replace_private, Repository.move


def die_if(reached):
    if reached:
        os.kill(os.getpid(), signal.SIGKILL)


def dying_write(path, data):
    die_if(path.name == point)
    write(path, data)


def dying_move(self, *moves):
    die_if(any(f"/{point}/" in each.ref for each in moves))
    move(self, *moves)


files.replace_private, Repository.move = dying_write, dying_move
for line in sys.stdin:
    point, *sys.argv[1:] = json.loads(line)
    if not os.fork():
        os.dup2(2, 1)
        sys.exit(main())
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
