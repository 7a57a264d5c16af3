"""Sorts a provider's error into a failure class, and words it for the user."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from geode_sandbox.models.base import FailureKind, ModelError
from geode_sandbox.models.providers import Endpoint

# A code says more than a status: an empty balance and a busy minute are both 429, and an error
# inside a stream has no status. The four-digit codes are Z.ai's. The first match wins.
_CODES: dict[FailureKind, str] = {
    "billing": r"billing_error|insufficient_quota|credit_balance_exhausted|\w*spend_limit_\w+"
    r"|organization_usage_limit_exceeded|1113|1304|1308|1309|1310|1311",
    "context_overflow": r"context_length_exceeded|model_context_window_exceeded|request_too_large"
    r"|exceed_context_size_error|request_json_values_limit_exceeded|1261",
    "stale_reasoning": r"invalid_encrypted_content",
    "not_found": r"model_not_found|not_found_error|1211",
    "auth": r"authentication_error|invalid_api_key",
    "rate_limit": r"rate_limit_error|rate_limit_exceeded|slow_down|1302|1303|1305",
    "timeout": r"timeout_error",
    "server": r"network_error|1234|1312",
    "invalid_response": r"schema_enforcement_failed",
    "bad_request": r"invalid_prompt|\w+_policy(_violation)?|\w*image\w*|1301",
}

# Gateways put these broad types on anything, so they count only where there is no status.
_BROAD_CODES: dict[FailureKind, str] = {
    "server": r"overloaded_error|api_error|server_error|server_is_overloaded",
    "bad_request": r"invalid_request_error|permission_error|data_residency_mismatch",
}

# Causes that some providers state only in words.
_PHRASES: dict[FailureKind, str] = {
    "billing": r"credit balance is too low",
    "context_overflow": r"prompt is too long|maximum context length"
    r"|exceeds? (the )?(available )?context (size|window|limit|length)",
    "not_found": r"is not a valid model",
    "stale_reasoning": r"bound to a different conversation|Invalid `signature`"
    r"|invalid_encrypted_content",
}

_STATUSES: dict[int, FailureKind] = {
    401: "auth",
    402: "billing",
    404: "not_found",
    408: "timeout",
    409: "server",
    413: "context_overflow",
    429: "rate_limit",
}

_LONGEST_QUOTE = 500


def provider_failure(
    endpoint: Endpoint,
    body: object,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> ModelError:
    """`body` is the error in any provider's shape. `status` is None inside a stream."""
    headers = headers or {}
    codes, words = _read(body)
    retry_after = _retry_after(headers)
    kind = _kind(codes, words, status)
    # OpenRouter's 402 can be temporary. It then has a wait, and no code that says otherwise.
    if status == 402 and retry_after is not None and not _by_code(_CODES, codes):
        kind = "rate_limit"
    if kind == "bad_request" and headers.get("x-should-retry") == "true":
        kind = "server"
    named = [code for code in codes if code != str(status)][:1]
    label = ", ".join([f"HTTP {status}", *named] if status else named)
    cause = f"failed ({label})" if label else "failed"
    return failure(
        endpoint,
        kind,
        f"{cause}: {words}" if words else cause,
        retry_after=retry_after,
        final=headers.get("x-should-retry") == "false",
    )


def failure(
    endpoint: Endpoint,
    kind: FailureKind,
    cause: str,
    *,
    retry_after: float | None = None,
    final: bool = False,
) -> ModelError:
    """`cause` goes on from the model's name, and may quote the server."""
    # A shorter key is a placeholder, such as "x", and hiding it would garble the words.
    if len(endpoint.key) >= 6:
        cause = cause.replace(endpoint.key, "[key]")
    cause = " ".join("".join(c if c.isprintable() else " " for c in cause[:4000]).split())
    if len(cause) > _LONGEST_QUOTE:
        cause = cause[:_LONGEST_QUOTE] + "…"
    message = f"{endpoint.name} {cause.rstrip('.')}. {_remedy(endpoint, kind)}"
    return ModelError(kind, message, retry_after=retry_after, final=final)


def _read(body: object) -> tuple[list[str], str]:
    """An error's codes, the most exact first, and its words."""
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    if not isinstance(body, dict):
        return [], str(body or "")
    details, metadata = body.get("details"), body.get("metadata")
    exact = details.get("error_code") if isinstance(details, dict) else None
    codes = [str(code) for code in (exact, body.get("code"), body.get("type")) if code]
    # OpenRouter's own message says only that the upstream provider failed.
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    words = (body.get("message") or body.get("detail"), upstream)
    return codes, ": ".join(str(part) for part in words if part)


def _kind(codes: list[str], words: str, status: int | None) -> FailureKind:
    if kind := _by_code(_CODES, codes):
        return kind
    for kind, phrase in _PHRASES.items():
        if re.search(phrase, words, re.IGNORECASE):
            return kind
    status = status or next((int(c) for c in codes if re.fullmatch("[45][0-9][0-9]", c)), None)
    if status is None:
        return _by_code(_BROAD_CODES, codes) or "unknown"
    return _STATUSES.get(status, "server" if status >= 500 else "bad_request")


def _by_code(table: dict[FailureKind, str], codes: list[str]) -> FailureKind | None:
    for kind, pattern in table.items():
        if any(re.fullmatch(pattern, code) for code in codes):
            return kind
    return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) and math.isfinite(float(value)):
            return float(value) / scale
    date = parsedate_tz(headers.get("retry-after", ""))
    if date and date[0] <= 9999:
        return max(0.0, mktime_tz(date) - time.time())
    return None


def _remedy(endpoint: Endpoint, kind: FailureKind) -> str:
    match kind:
        case "auth":
            return f"Check the key in {endpoint.provider.key_variable}."
        case "billing":
            return "Add credit or raise the account's limit, or choose another model with -m."
        case "not_found":
            listed = ", ".join(list(endpoint.provider.windows)[:3])
            return f"Check the model id and the base URL, {endpoint.address}." + (
                f" Listed ids include {listed}." if listed else ""
            )
        case "connection":
            return f"Check the network, and that a server is running at {endpoint.address}."
        case "invalid_response":
            return f"Check that {endpoint.address} serves this provider's API, with streaming."
        case "context_overflow":
            return "Shorten the task, or choose a model with a larger context window."
        case "bad_request" | "stale_reasoning":
            return "Asking again will not help: change the task, the model or its options."
        case "timeout" | "rate_limit" | "server" | "empty_output" | "unknown":
            return "Try again later, or choose another model with -m."
