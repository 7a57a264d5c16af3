"""Why the daemon turns a request down. The API gives each class its own status."""

from geode_sandbox.core.errors import GeodeError, UsageError


class Busy(GeodeError):
    """There was no room. No model was called and nothing is held, so it is safe to try again."""

    exit_code = 4


class Stopping(Busy):
    """The daemon is shutting down, and takes no new work."""


class Postponed(GeodeError):
    """The daemon stopped during an accepted turn, and will go on with it when it starts again."""

    exit_code = 4


class Cancelled(GeodeError):
    """The turn was cancelled before it began. One that had begun gives a result instead."""

    exit_code = 130


class Forbidden(UsageError):
    """The request asks for more than the operator allows."""


class NotFound(UsageError):
    pass


class Conflict(UsageError):
    """The request is well formed, but does not fit the session as it is."""
