#!/bin/bash
python3 - <<'PYTHON'
import json
from collections import Counter

rows = (line.split() for line in open("access.log"))
errors = Counter(path.partition("?")[0] for _, _, path, status in rows if int(status) >= 500)
json.dump(errors, open("errors.json", "w"))
PYTHON
