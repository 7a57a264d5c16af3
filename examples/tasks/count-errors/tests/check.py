import json
from pathlib import Path

assert json.loads(Path("/app/errors.json").read_text()) == {"/pay": 2, "/search": 1}
