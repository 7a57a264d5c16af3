"""Job folders with chosen results, for what a real job would take too long to reach."""

import json

from geode_sandbox.bench.job_folder import EARLIER_TRIES, Job, TaskEntry, Trial


def write_job(folder, tasks, model="local/one", attempts=None, checksum="same"):
    """`tasks` gives each attempt's reward: None for an invalid one, or a dict of its fields."""
    entries = [TaskEntry(name=name, path=name, checksum=checksum) for name in tasks]
    attempts = attempts or max(map(len, tasks.values()))
    fields = {"agent": "geode-sandbox", "model": model, "attempts": attempts, "tasks": entries}
    folder.mkdir()
    (folder / "job.json").write_text(Job(id=folder.name, started_at=0, **fields).model_dump_json())
    for place, (task, rewards) in enumerate(tasks.items()):
        for attempt, reward in enumerate(rewards, 1):
            fields = reward if isinstance(reward, dict) else {"reward": reward}
            write_try(folder / f"t{place}__{attempt}", task=task, attempt=attempt, **fields)
    return folder


def write_earlier_try(job, **fields):
    write_try(job / EARLIER_TRIES / "first", reward=None, **fields)


def write_try(folder, reward, receipts=(), verifier=None, **fields):
    ending = {"cause": "build"} if reward is None else {"status": "scored"}
    fields = {"started_at": 0, "ended_at": 2, **ending, **fields}
    (folder / "verifier").mkdir(parents=True)
    trial = Trial(name=folder.name, reward=reward, **fields)
    (folder / "trial.json").write_text(trial.model_dump_json())
    lines = (json.dumps(receipt.to_json()) + "\n" for receipt in receipts)
    (folder / "receipts.jsonl").write_text("".join(lines))
    if verifier is not None:
        (folder / "verifier/test-stdout.txt").write_text(verifier)
