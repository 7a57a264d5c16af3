"""A session's secrets: sealed in its record, opened for the proxy, and known to the redactor."""

import base64
import hashlib
import os
from collections.abc import Iterable

from geode_sandbox.config.hosts import parse_rule
from geode_sandbox.config.policy import Policy
from geode_sandbox.config.secrets import seal, secret_value, unseal
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.redaction import Redactor
from geode_sandbox.models.providers import KEY_VARIABLES
from geode_sandbox.sandbox.egress.credentials import Secret
from geode_sandbox.sandbox.packages.access import PackageAccess


def sealed_secrets(policy: Policy, earlier: dict[str, str]) -> dict[str, str]:
    """A session keeps its secrets, encrypted, so that it can still redact them after a resume."""
    sealed = dict(earlier)
    for name in policy.secrets:
        try:
            value = secret_value(name)
        except UsageError:
            if name not in earlier:
                raise
            continue
        if name in earlier and _unsealed(name, earlier[name]) != value:
            sealed[f"{name} {len(sealed)}"] = earlier[name]  # The container may still hold it.
        sealed[name] = base64.b64encode(seal(value.encode())).decode()
    return sealed


def _unsealed(name: str, sealed: str) -> str:
    return unseal(base64.b64decode(sealed), f"The session's secret {name}").decode()


def opened_secrets(policy: Policy, sealed: dict[str, str]) -> list[Secret]:
    """A value that has been replaced is bound to no host, and is only redacted."""
    return [
        Secret(
            name,
            f"geode-placeholder-{hashlib.sha256(name.encode()).hexdigest()[:16]}",
            list(map(parse_rule, policy.secrets[name].hosts)) if name in policy.secrets else [],
            _unsealed(name, value),
        )
        for name, value in sealed.items()
    ]


def redactor_for(secrets: Iterable[Secret], packages: Iterable[PackageAccess] = ()) -> Redactor:
    keys = (os.environ.get(name, "").strip() for name in KEY_VARIABLES)
    logins = (value for access in packages for value in access.secret_values)
    return Redactor([*keys, *logins, *(secret.value for secret in secrets)])
