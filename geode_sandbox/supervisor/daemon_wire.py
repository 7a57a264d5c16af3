"""Events and results as JSON values, in a form from which they can be made again."""

import functools
import re
import typing
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from geode_sandbox.core.events import CallEnded, Event


def kind_of(event_type: type) -> str:
    """`call_ended` for `CallEnded`."""
    return re.sub(r"\B([A-Z])", r"_\1", event_type.__name__).lower()


def encoded(value: Any) -> Any:
    if isinstance(value, CallEnded):
        value = replace(value, result=replace(value.result, images=[]))
    value_type: Any = type(value)
    return _adapter(value_type).dump_python(value)


def decoded(value_type: Any, data: Any) -> Any:
    return _adapter(value_type).validate_python(data)


def decoded_event(kind: str, data: Any) -> Event | None:
    """None for one of the daemon's own events, which no session emits."""
    event_type = _EVENT_TYPES.get(kind)
    return decoded(event_type, data) if event_type else None


@functools.cache
def _adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


_EVENT_TYPES = {kind_of(each): each for each in typing.get_args(Event)}
