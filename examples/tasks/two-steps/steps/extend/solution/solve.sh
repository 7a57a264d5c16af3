#!/bin/bash
cat >slug.py <<'PYTHON'
import re
import unicodedata


def slug(title):
    plain = "".join(c for c in unicodedata.normalize("NFD", title) if not unicodedata.combining(c))
    return "-".join(re.findall(r"[^\W_]+", plain.lower()))
PYTHON
