"""What /metrics reports. No label holds anything that a request chose."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "geode_http_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.turns = Counter(
            "geode_turns", "Turns, by how they ended.", ["mode", "status"], registry=registry
        )
        self.turn_seconds = Histogram(
            "geode_turn_seconds", "From acceptance to result.", buckets=_SECONDS, registry=registry
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"geode_{name}", meaning, registry=self.registry).set_function(read)
