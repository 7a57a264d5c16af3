"""Harbor decides from an exception's class name alone whether a trial counts."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from geode_sandbox.bench.failures import HOPELESS, Invalid
from geode_sandbox.core.errors import GeodeError

_NOT_THE_AGENTS_FAULT = "RuntimeRequestError"


@functools.cache
def named(name: str) -> type[RuntimeError]:
    return type(name, (RuntimeError,), {})


@contextmanager
def in_harbors_names() -> Iterator[None]:
    """Under a name of our own, a failure of the provider or the sandbox would be scored."""
    try:
        yield
    except GeodeError as error:
        if isinstance(error, Invalid) and error.error not in HOPELESS:
            raise named(error.error)(str(error)) from error
        raise named(_NOT_THE_AGENTS_FAULT)(str(error)) from error
