from pathlib import Path

assert Path("/var/lib/enrolled").read_text() == "kestrel"
