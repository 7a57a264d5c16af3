"""A pattern to wait for. A model writes it and the host runs it, so its time must be bounded."""

import re
from collections.abc import Callable

from pydantic_core import SchemaError, SchemaValidator, core_schema

_MAX_LENGTH = 500
_MAX_WEIGHT = 1000
_COUNT = re.compile(r"(?<=(.))\{[\s,]*\d[\d\s,]*\}", re.DOTALL)


def matcher(pattern: str) -> Callable[[str], bool]:
    """Rust's engine, as in grep, never backtracks. Raises `ValueError`."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"it is over {_MAX_LENGTH} characters")
    # With the flag x, a count can be spelled in many ways.
    if _weight(pattern) > _MAX_WEIGHT or re.search(r"\(\?[\w-]*x", pattern):
        raise ValueError("it is too complex. Shorten it, and write + or * in place of {n}")
    try:
        schema = core_schema.str_schema(pattern=f"(?m){pattern}", regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except SchemaError as error:
        cause = str(error).rpartition("rror: ")[2]
        raise ValueError(f"it is not a regular expression in ripgrep's syntax: {cause}") from error


def _weight(pattern: str) -> int:
    """No less than its length with each count written out."""
    length, copies = len(pattern), 1
    for found in _COUNT.finditer(pattern):
        count = max(1, *map(int, re.findall(r"\d+", found[0])))
        if found[1] in ")}?*+":  # What it repeats may be long, or be a repeat itself.
            copies *= count
        else:
            length += count
    return length * copies
