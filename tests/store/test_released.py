"""What the first release stored goes on working."""

import json

from geode_sandbox import Session
from geode_sandbox.store.state import open_state
from tests.helpers import write_replay

OPTIONS = (
    "image env model base_url check check_timeout setup no_cache judge budget max_turns backend "
    "keep title task"
)
LOOP = "system tools plan_hash replies usage cost_usd warned_of_budget pending receipts_told turn"
TURN = "rounds revisions guards candidate answer verified reason error exit_code"
RECEIPT = (
    "tool operation started_at state number effect arguments arguments_sha256 decision locks step "
    "call_id container boot ended_at outcome exit_code output notes changes unseen processes "
    "network git_head format session previous"
)


def only(keys, value):
    return {key: value[key] for key in keys.split()}


def rewrite(database, table, column, change):
    for row, text in database.query(f"SELECT rowid, {column} FROM {table}"):
        changed = json.dumps(change(json.loads(text)))
        database.query(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changed, row)


async def test_a_session_with_only_the_first_releases_fields_resumes(home, tmp_path):
    model = write_replay(tmp_path / "replay", ["echo a > a"], "done", ["cat a"], "again")
    async with Session.open(model=model, keep=True) as session:
        await session.run("Go")
    state = open_state()
    rewrite(state.receipts, "receipts", "body", lambda body: only(RECEIPT, body))
    rewrite(
        state.receipts,
        "sessions",
        "record",
        lambda r: r | {"options": only(OPTIONS, r["options"]) | {"is_setup": False}},
    )
    rewrite(
        state.checkpoints,
        "checkpoints",
        "state",
        lambda s: only(LOOP, s) | {"turn": only(TURN, s["turn"]), "plan_hash": "other tools"},
    )
    async with Session.resume(session.id) as session:
        result = await session.run("More")
        assert (result.answer, [each.path for each in result.changed]) == (
            "again",
            ["/workspace/a"],
        )
        assert [each.output for each in session.receipts] == ["", "a\n"]
