"""Turns `-m PROVIDER/MODEL` into a model, without importing an SDK until it is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field

from geode_sandbox.models.base import Model


@dataclass(frozen=True)
class ModelChoice:
    name: str
    provider: str
    _loader: Callable[[int], Model] = field(repr=False, compare=False)

    def load(self, replies_so_far: int = 0) -> Model:
        """Import the SDK and build the adapter. This blocks for about a second."""
        return self._loader(replies_so_far)


def choose_model(
    spec: str | None, base_url: str | None = None, *, idle_seconds: float = 300
) -> ModelChoice:
    raise NotImplementedError
