"""The command, killed just before a chosen file is written or a chosen kind of ref is moved."""

import os
import signal
import sys

from geode_sandbox.cli.main import main
from geode_sandbox.experiments import files
from geode_sandbox.experiments.repository import Repository

point = sys.argv.pop(1)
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
main()
