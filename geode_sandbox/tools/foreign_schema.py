"""A JSON Schema that nobody trusts. No pattern, reference or nesting in one can hold up the host.

What cannot be checked within bounds is left for the schema's own server to check.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from jsonschema import (
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    exceptions,
    validators,
)
from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry

from geode_sandbox.core.text import one_line
from geode_sandbox.models.calls import check_storable

_MAX_TEXT = 128 * 1024
_MAX_PARTS = 5000
# For a pattern, the text that it is tried on, and a list whose items are compared in pairs.
_LONGEST_CHECKED = 1000
_CPU_SECONDS = 0.5
_STOCK = Draft202012Validator.VALIDATORS

_deadline: ContextVar[float] = ContextVar("deadline")


def flaw(schema: dict[str, Any]) -> str | None:
    """Why no model can be given it. A provider would refuse every request that held it."""
    try:
        check_storable(schema)
    except ValueError as error:
        return f"its schema cannot be stored: {error}"
    if len(text := json.dumps(schema)) > _MAX_TEXT:
        return f"its schema is over {_MAX_TEXT // 1024} KiB"
    return _flaw(text)


def shown(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers take only a plain object at the top. Arguments are still checked against all."""
    dropped = "$schema", "anyOf", "oneOf", "allOf", "not", "enum"
    kept = {key: value for key, value in schema.items() if key not in dropped}
    return {**kept, "type": "object", "properties": kept.get("properties", {})}


def worst_error(schema: dict[str, Any], arguments: dict[str, Any]) -> ValidationError | None:
    _deadline.set(time.thread_time() + _CPU_SECONDS)
    # At a `$schema` the library would change to a validator of its own, which has no bounds.
    plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
    try:
        # With an empty registry, a `$ref` to an address is never fetched.
        errors = _Bounded(plain, registry=Registry()).iter_errors(arguments)
        error: ValidationError | None = exceptions.best_match(errors)
    except (TimeoutError, RecursionError):
        return ValidationError("checking them against the server's schema takes too long")
    except Exception as failure:  # noqa: BLE001  A `$ref` can lead to any value at all.
        return ValidationError(f"the server's schema is faulty ({type(failure).__name__})")
    return error


@lru_cache(1024)
def _flaw(text: str) -> str | None:
    schema = json.loads(text)
    if len(parts := list(_parts(schema))) > _MAX_PARTS:
        return f"its schema has over {_MAX_PARTS:,} parts"
    for table in (part for part in parts if isinstance(part, dict)):
        for target in map(table.get, ("$ref", "$dynamicRef")):
            if isinstance(target, str) and not target.startswith("#"):
                return f"its schema refers to another document, {one_line(target, 100)}"
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except (SchemaError, RecursionError) as error:
        return f"its schema is not JSON Schema 2020-12: {one_line(str(error.args[0]), 100)}"
    return None


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _parts(child)


def _without_dialect(table: dict[str, Any]) -> dict[str, Any]:
    if isinstance(table.get("$schema"), str):
        del table["$schema"]
    return table


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


@lru_cache(32)
def _compiled(pattern: str) -> SchemaValidator | None:
    """Rust's engine takes linear time, and refuses what would need more."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except PatternError:
        return None


def _matches(pattern: str, text: str) -> bool | None:
    """None where that cannot be told within bounds."""
    _check_time()
    if max(len(pattern), len(text)) > _LONGEST_CHECKED or not (compiled := _compiled(pattern)):
        return None
    return compiled.isinstance_python(text)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, table: Any, value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, part in table.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], part, path=name)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        rest = {k: v for k, v in value.items() if all(_matches(p, k) is False for p in patterns)}
        named = {"properties": schema.get("properties", {})}
        yield from _STOCK["additionalProperties"](validator, part, rest, named)


def _unique_items(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, list) and len(value) <= _LONGEST_CHECKED:
        yield from _STOCK["uniqueItems"](validator, wanted, value, schema)


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        _check_time()
        return method(*arguments, **keywords)

    return timed


_Bounded: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
        # The library follows references and patterns for these by itself, past our clock.
        **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), lambda *_: ()),
    },
)
_Bounded.descend, _Bounded.iter_errors = _timed(_Bounded.descend), _timed(_Bounded.iter_errors)
