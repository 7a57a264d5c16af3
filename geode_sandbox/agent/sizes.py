"""How a model's window is shared out."""

from collections.abc import Iterable
from typing import NamedTuple

from geode_sandbox.models.base import DEFAULT_OUTPUT_TOKENS

_MOST_TOKENS = 200_000
_CRITICAL_SHARE = 0.9


class Sizes(NamedTuple):
    """In tokens, apart from `keep`."""

    compact_at: int
    critical_at: int
    keep: int
    summary: int

    @classmethod
    def of(cls, window: int) -> "Sizes":
        room = window - reply_tokens(window)
        share, keep = (
            (0.5, 5) if window <= 256_000 else (0.7, 8) if window <= 512_000 else (0.8, 10)
        )
        summary = min(max(2000, min(window // 20, 12_000)), room // 8)
        return cls(min(int(share * room), _MOST_TOKENS), int(_CRITICAL_SHARE * room), keep, summary)

    def due_at(self, floor: int) -> int:
        """Where `floor` tokens would not go last time, it waits until there is more to gain."""
        gain = min(self.compact_at // 2, (self.critical_at - floor) // 2)
        due = max(self.compact_at, floor + max(self.compact_at // 4, gain))
        return min(due, self.critical_at) if floor < self.critical_at else due


def reply_tokens(window: int) -> int:
    """Many servers refuse a request whose input and output limit together pass the window."""
    return min(DEFAULT_OUTPUT_TOKENS, window // 4)


def fair_share(lengths: Iterable[int], room: int) -> int:
    """The longest that any of these may stay, if all are to fit and only the longest are cut."""
    ordered = sorted(lengths)
    for at, length in enumerate(ordered):
        if length > (share := room // (len(ordered) - at)):
            return share
        room -= length
    return max(ordered, default=0)
