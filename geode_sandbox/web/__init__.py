"""What our servers and pages share: the guard, the look, and how a call is shown."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
