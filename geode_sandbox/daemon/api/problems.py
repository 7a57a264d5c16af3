"""An error as the API reports it."""

from typing import Any

from geode_sandbox.core.errors import GeodeError
from geode_sandbox.core.text import cut
from geode_sandbox.daemon.errors import Busy

_MAX_MESSAGE = 8000


def problem(error: BaseException) -> dict[str, Any]:
    if not isinstance(error, GeodeError):
        error = GeodeError("The request met a fault of ours. The daemon's log has the details.")
    return {
        "status": "busy" if isinstance(error, Busy) else "error",
        "kind": type(error).__name__,
        "error": cut(str(error), _MAX_MESSAGE),
        "exit_code": error.exit_code,
    }
