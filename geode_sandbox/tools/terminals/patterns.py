"""A pattern to wait for. A model writes it and the host runs it, so its time must be bounded."""

import math
import re
from collections.abc import Callable

from pydantic_core import SchemaError, SchemaValidator, core_schema

_MAX_LENGTH = 500
_MAX_WEIGHT = 3000


def matcher(pattern: str) -> Callable[[str], bool]:
    """Rust's engine, as in grep, never backtracks. Raises `ValueError`."""
    if len(pattern) > _MAX_LENGTH:
        raise ValueError(f"it is over {_MAX_LENGTH} characters")
    # A count copies what it repeats, and with the flag x one can be spelled in many ways.
    counts = (max(map(int, re.findall(r"\d+", each))) for each in _counts(pattern))
    weight = len(pattern) * math.prod(max(count, 1) for count in counts)
    if weight > _MAX_WEIGHT or re.search(r"\(\?[\w-]*x", pattern):
        raise ValueError("it is too complex. Shorten it, and write + or * in place of {n}")
    try:
        schema = core_schema.str_schema(pattern=f"(?m){pattern}", regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except SchemaError as error:
        cause = str(error).rpartition("rror: ")[2]
        raise ValueError(f"it is not a regular expression in ripgrep's syntax: {cause}") from error


def _counts(pattern: str) -> list[str]:
    return re.findall(r"\{[\s,]*\d[\d\s,]*\}", pattern)
