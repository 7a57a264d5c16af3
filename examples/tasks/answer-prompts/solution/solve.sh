#!/bin/bash
python3 - <<'PYTHON'
import os, pty, re

pid, terminal = pty.fork()
if pid == 0:
    os.execlp("enrol", "enrol")
screen = b""
while b"Enrolled" not in screen:
    screen += os.read(terminal, 1024)
    if screen.endswith(b"name: "):
        os.write(terminal, b"kestrel\n")
    elif question := re.search(rb"(\d+) \+ (\d+)\? $", screen):
        os.write(terminal, b"%d\n" % sum(map(int, question.groups())))
PYTHON
