"""A task's references to host variables. It gets only those that the operator has passed."""

import re
from collections.abc import Mapping

from geode_sandbox.bench.failures import Unsupported

_WHOLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_INNER = r"(?:[^${}]|\$\{[^{}]*\}|\$(?!\{))*"
_IN_TEXT = re.compile(rf"\$(?:(\$)|([A-Za-z_]\w*)|\{{(\w+)(?:(:?)([-+?])({_INNER}))?\}})")


def resolved(env: Mapping[str, str], passed: Mapping[str, str]) -> dict[str, str]:
    """An `env` table of task.toml, where only a whole value can be a reference."""
    references = {key: found for key, value in env.items() if (found := _WHOLE.fullmatch(value))}
    if missing := [m[1] for m in references.values() if m[2] is None and m[1] not in passed]:
        raise _not_passed(missing)
    return {**env, **{key: passed.get(m[1], m[2]) for key, m in references.items()}}


def interpolated(text: str, passed: Mapping[str, str]) -> str:
    """A value in a Compose file."""

    def fill(found: re.Match[str]) -> str:
        dollar, bare, braced, colon, sign, other = found.groups()
        if dollar:
            return "$"
        value = passed.get(bare or braced)
        is_set = value is not None and not (colon and not value)
        if sign == "+":
            return interpolated(other, passed) if is_set else ""
        if value is not None and is_set:
            return value
        if sign == "-":
            return interpolated(other, passed)
        raise _not_passed([bare or braced])

    return _IN_TEXT.sub(fill, text)


def _not_passed(names: list[str]) -> Unsupported:
    names = sorted(set(names))
    options = " ".join(f"-e {name}" for name in names)
    return Unsupported(
        f"It asks for the host's {', '.join(names)}. If you trust the task, pass {options}."
    )
