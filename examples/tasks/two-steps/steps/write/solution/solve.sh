#!/bin/bash
cat >slug.py <<'PYTHON'
import re


def slug(title):
    return "-".join(re.findall(r"[^\W_]+", title.lower()))
PYTHON
