#!/usr/bin/env python3
import random
import sys
from pathlib import Path

if not sys.stdin.isatty():
    sys.exit("enrol needs a terminal.")
name = input("The machine's name: ")
for _ in range(2):
    a, b = random.randrange(100), random.randrange(100)
    if input(f"What is {a} + {b}? ").strip() != str(a + b):
        sys.exit("That is wrong.")
Path("/var/lib/enrolled").write_text(name)
print("Enrolled.")
