"""One job's tasks, dealt out to several jobs."""

import re
from collections.abc import Sequence

from geode_sandbox.bench.job_folder import Job, TaskEntry
from geode_sandbox.core.errors import UsageError
from geode_sandbox.core.text import counted

_SHARD = re.compile(r"([0-9]{1,4})/([0-9]{1,4})")


def checked_shard(text: str) -> str:
    found = _SHARD.fullmatch(text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError("write it as I/N, with I from 1 to N, as in 2/4")
    return f"{int(found[1])}/{int(found[2])}"


def share_of(tasks: Sequence[TaskEntry], shard: str | None) -> list[TaskEntry]:
    """By name, so that every machine deals alike. A task's attempts, and its build, stay as one."""
    if shard is None:
        return list(tasks)
    place, count = map(int, shard.split("/"))
    if count > len(tasks):
        raise UsageError(f"{counted(len(tasks), 'task')} cannot fill {count} shards. Use fewer.")
    return sorted(tasks, key=lambda task: task.name)[place - 1 :: count]


def about_missing_shards(jobs: Sequence[Job]) -> list[str]:
    """The mean of some shards is not the benchmark's."""
    given = {str(shard) for job in jobs if (shard := job.settings.get("shard"))}
    counts = sorted({int(found[2]) for each in given if (found := _SHARD.fullmatch(each))})
    wanted = (f"{place + 1}/{count}" for count in counts for place in range(count))
    if not (missing := [each for each in wanted if each not in given]):
        return []
    names = ", ".join(missing[:10]) + ", …" * (len(missing) > 10)
    return [f"These scores leave out {counted(len(missing), 'shard')}: {names}. Give every folder."]
