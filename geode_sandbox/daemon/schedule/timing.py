"""When a job fires. Moments are seconds since the epoch, and nothing here reads a clock."""

import difflib
import hashlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from itertools import count, islice
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BaseModel
from tzlocal import get_localzone_name

from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import one_line

SHORTEST_INTERVAL = 60
MAX_OFFSET = 15 * 60

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_LONGEST = 3660 * 86400
_CLOCK = r"([01]?[0-9]|2[0-3]):([0-5][0-9])"
_NAMED_CRONS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FIRINGS_SEARCHED = 2000
"""More than a day of them, at the shortest interval."""


class Timing(BaseModel, frozen=True, extra="forbid"):
    """It has one of `at`, `every` and `cron`."""

    zone: str
    at: float | None = None
    every: int | None = None
    cron: str | None = None
    hours: tuple[int, int] | None = None
    """The minutes of the day at which the active hours start and end."""

    def next_after(self, moment: float, anchor: float) -> float | None:
        """An interval is counted from `anchor`, so that a late run delays no later one."""
        firings = islice(self._firings(moment, anchor), _FIRINGS_SEARCHED)
        # In an hour that the clocks repeat, cron's next time of day may be one that has passed.
        return next((each for each in firings if each > moment and self.is_active(each)), None)

    def is_active(self, moment: float) -> bool:
        if self.hours is None:
            return True
        local, (start, end) = self._local(moment), self.hours
        return (local.hour * 60 + local.minute - start) % 1440 < (end - start) % 1440

    def offset(self, id: str) -> int:
        """It keeps jobs that were made together from all firing together."""
        most = min((self.every or 0) // 10, MAX_OFFSET)
        return int.from_bytes(hashlib.sha256(id.encode()).digest()[:4]) % most if most else 0

    def shown(self, moment: float) -> str:
        return f"{self._local(moment):%Y-%m-%d %H:%M %Z}"

    def __str__(self) -> str:
        if self.at is not None:
            return f"at {self.shown(self.at)}"
        text = f"every {_spelled(self.every)}" if self.every else f"cron {self.cron}"
        if self.hours:
            text += ", " + "-".join(f"{each // 60:02}:{each % 60:02}" for each in self.hours)
        return f"{text} ({self.zone})" if self.cron or self.hours else text

    def _firings(self, moment: float, anchor: float) -> Iterator[float]:
        if self.at is not None:
            return iter([self.at])
        if every := self.every:
            return (anchor + n * every for n in count(max(1, int((moment - anchor) // every))))
        return (each.timestamp() for each in CronSim(self.cron or "", self._local(moment)))

    def _local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, ZoneInfo(self.zone))


def parse_timing(
    now: float,
    at: str | None = None,
    every: str | None = None,
    cron: str | None = None,
    zone: str | None = None,
    hours: str | None = None,
) -> Timing:
    if [at, every, cron].count(None) != 2:
        raise UsageError("Say when the job runs, with exactly one of at, every and cron.")
    zone = _zone(zone)
    if at is not None:
        if hours is not None:
            raise UsageError("Active hours are for a job that recurs. Leave them out.")
        return Timing(zone=zone, at=_moment(at.strip(), ZoneInfo(zone), now))
    active = None if hours is None else _hours(hours)
    if every is None:
        return Timing(zone=zone, cron=_cron(cron or ""), hours=active)
    if (seconds := _seconds(every)) < SHORTEST_INTERVAL:
        raise UsageError(f"{_quoted(every)} is too often. The shortest interval is 1m.")
    return Timing(zone=zone, every=seconds, hours=active)


def _zone(name: str | None) -> str:
    if name is None:
        try:
            return get_localzone_name() or "UTC"
        except (LookupError, ValueError) as error:
            raise UsageError("This machine's time zone has no clear name. Name one.") from error
    zones = {each.lower(): each for each in available_timezones()}
    if found := zones.get(wanted := name.strip().lower()[:80]):
        return found
    city = [each for each in zones if each.endswith("/" + wanted.replace(" ", "_"))]
    nearest = zones[min(city or difflib.get_close_matches(wanted, zones, 1, 0))]
    raise UsageError(f"There is no time zone {_quoted(name)}. The nearest is {nearest}.")


def _seconds(text: str) -> int:
    parts = text.strip().lower()
    if not re.fullmatch(r"(?:[0-9]{1,9} ?[wdhms] ?){1,5}", parts):
        raise UsageError(f"{_quoted(text)} is not a length of time. Write one as 30m, 1h30m or 2d.")
    seconds = sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"([0-9]+) ?([a-z])", parts))
    if seconds > _LONGEST:
        raise UsageError(f"{_quoted(text)} is over ten years. Give a shorter time.")
    return seconds


def _spelled(seconds: int) -> str:
    text = ""
    for unit in "dhms":
        number, seconds = divmod(seconds, _UNITS[unit])
        text += f"{number}{unit}" if number else ""
    return text


def _moment(text: str, zone: ZoneInfo, now: float) -> float:
    if text.startswith("+"):
        moment = now + _seconds(text[1:])
    elif clock := re.fullmatch(_CLOCK, text):
        today = datetime.fromtimestamp(now, zone).replace(tzinfo=None)
        wanted = datetime.combine(today, time(*map(int, clock.groups())))  # type: ignore[arg-type]
        moment = _in_zone(wanted + timedelta(days=wanted <= today), zone)
    else:
        try:
            written = datetime.fromisoformat(text.upper())
            moment = written.timestamp() if written.tzinfo else _in_zone(written, zone)
        except (ValueError, OverflowError):
            raise UsageError(
                f"{_quoted(text)} is not a time. Write one as '2030-01-31 09:00', 09:00 or +2h."
            ) from None
    if not now < moment <= now + _LONGEST:
        problem = "has passed" if moment <= now else "is over ten years away"
        raise UsageError(f"{_quoted(text)} {problem} in {zone.key}. Give another time.")
    return moment


def _in_zone(written: datetime, zone: ZoneInfo) -> float:
    first, second = (written.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first.timestamp() > second.timestamp():
        raise UsageError(f"In {zone.key} the clocks skip {written}. Give another time.")
    if first.timestamp() < second.timestamp():
        raise UsageError(
            f"In {zone.key} the clocks show {written} twice. Write {first.isoformat()} or "
            f"{second.isoformat()}."
        )
    return first.timestamp()


def _cron(text: str) -> str:
    fields = _NAMED_CRONS.get(text.strip().lower(), text).split()
    try:
        if len(fields) != 5:
            raise CronSimError(f"It has {len(fields)} fields")
        CronSim(" ".join(fields), datetime.fromtimestamp(0, UTC))
    except (CronSimError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{_quoted(text)} is not a cron line. {error}. Give minute, hour, day, month and "
            "weekday, as in '30 9 * * mon-fri'."
        ) from error
    return " ".join(fields).lower()


def _hours(text: str) -> tuple[int, int]:
    if found := re.fullmatch(f"{_CLOCK} ?- ?{_CLOCK}", text.strip().replace("24:00", "00:00")):
        start, end = (int(found[n]) * 60 + int(found[n + 1]) for n in (1, 3))
        if start != end:
            return start, end
    raise UsageError(
        f"{_quoted(text)} is not a part of the day. Write one as 09:00-17:00 or 22:00-06:00."
    )


def _quoted(text: str) -> str:
    return f"'{one_line(text, 80)}'"
