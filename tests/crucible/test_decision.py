import json
import random
from pathlib import Path

import pytest

from geode_sandbox.crucible.comparison import can_be_beaten
from geode_sandbox.crucible.evidence import UNREACHABLE
from geode_sandbox.crucible.records import hints, hints_from
from tests.crucible.making import RULE, attempt, parsed, spoil, verdict
from tests.helpers import gsb

# Attempts that the GEODE project published (mangowhoiscloud/geode-eval-artifacts).
PUBLISHED = Path(__file__).parents[3] / "shared/crucible-records"
NAMES = {"contract": "contract", "baseline": "baseline.attested", "candidate": "candidate.attested"}
STATISTICS = ("baseline_mean", "candidate_mean", "paired_improvement", "improvement_lower_bound")


def decide_in(folder, *more):
    options = [
        word for key, name in NAMES.items() for word in (f"--{key}", folder / f"{name}.json")
    ]
    return gsb("crucible", "decide", *options, *more)


def written(folder, files, encoding="utf-8"):
    for name, values in zip(NAMES.values(), files, strict=True):
        text = json.dumps(values, indent=1)
        (folder / f"{name}.json").write_text(text, encoding, newline="\r\n")
    return folder


def outline(found):
    metric = found["metric"]
    counts = metric["paired_rows"], metric["task_units"], metric["family_units"]
    failed = sorted(name for name, passed in found["vetoes"].items() if not passed)
    assert len({metric[name] is None for name in STATISTICS}) == 1
    return found["verdict"], found["reasons"], failed, counts, metric["baseline_mean"] is not None


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="The published records are not here.")
@pytest.mark.parametrize("name", ["keep", "reject", "invalid"])
def test_a_published_verdict_is_reproduced_in_every_field(name):
    done = decide_in(PUBLISHED / name, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == json.loads((PUBLISHED / name / "verdict.json").read_text())


def test_text_says_not_measured_and_never_zero(tmp_path):
    files = attempt()
    spoil(files[2], "provider_unavailable")
    done = decide_in(written(tmp_path, files, "utf-8-sig"))
    assert done.returncode == 0
    assert done.stdout.startswith("INVALID\n  infrastructure_contamination\n")
    assert done.stdout.count("not measured") == 4
    assert "0" not in done.stdout


def test_a_malformed_file_exits_2_and_prints_no_verdict(tmp_path):
    files = attempt()
    files[1]["rows"][1]["trial"] = True
    done = decide_in(written(tmp_path, files), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "baseline.attested.json: rows.1.trial" in done.stderr


def test_each_family_weighs_the_same():
    before, after = [0, 0, 0, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0, 1]
    found = verdict(*attempt(before, after, families="aaab", trials=2))
    assert outline(found) == ("KEEP", [], [], (8, 4, 2), True)
    assert [found["metric"][name] for name in STATISTICS] == [0.25, 0.75, 0.5, 0.5]


def test_the_order_of_rows_changes_no_statistic():
    generator = random.Random(4)
    rewards = [[generator.random() for _ in range(21)] for _ in range(2)]
    files = attempt(*rewards, families="abcdeab", trials=3)
    first = verdict(*files)["metric"]
    generator.shuffle(files[2]["rows"])
    assert verdict(*files)["metric"] == first


def test_swapped_files_name_only_their_first_difference():
    rules, baseline, candidate = attempt()
    mismatch = "identity_mismatch:{} evidence arm does not match the frozen contract"
    reasons = [mismatch.format("baseline"), mismatch.format("candidate")]
    failed = ["safety", "tool_contract"]
    assert outline(verdict(rules, candidate, baseline)) == (
        ("INVALID", reasons, failed, (0, 0, 0), False)
    )


@pytest.mark.parametrize("change", [{"trial": 1}, {"task_id": "other"}])
def test_an_unexpected_pair_covers_nothing(change):
    files = attempt()
    files[2]["rows"][0] |= change
    files[2]["usage"]["calls"] = 101
    assert verdict(*files)["reasons"] == ["task_coverage_incomplete", "budget_exceeded"]


def test_a_screened_attempt_is_rejected_only_if_its_candidate_never_ran():
    files = attempt()
    spoil(files[2], UNREACHABLE)
    files[1]["usage"]["cost_usd"] = 11
    failed = ["budget", "safety", "task_coverage", "tool_contract"]
    reasons = [UNREACHABLE, "budget_exceeded"]
    assert outline(verdict(*files)) == ("REJECT", reasons, failed, (0, 2, 2), False)
    files[2]["usage"]["calls"] = 1
    assert outline(verdict(*files))[:2] == (
        ("INVALID", ["infrastructure_contamination", "budget_exceeded"])
    )


def test_a_missing_metric_or_check_is_invalid():
    files = attempt()
    files[1]["rows"][0] |= {"metrics": {"speed": 1}}
    files[2]["rows"][1] |= {"checks": {}}
    reasons = ["missing_primary_metric:reward"]
    reasons += ["missing_veto_check:safety", "missing_veto_check:tool_contract"]
    assert outline(verdict(*files)) == (
        ("INVALID", reasons, ["safety", "tool_contract"], (2, 0, 0), False)
    )


def test_every_reason_to_reject_is_given_in_order():
    rule = RULE | {"minimum_tasks": 3, "minimum_families": 3}
    files = attempt((0, 0), (0, 0), promotion=rule)
    files[1]["rows"][0]["checks"]["tool_contract"] = False  # The baseline's checks do not count.
    files[2]["rows"][0]["checks"]["safety"] = False
    files[1]["usage"]["tokens"] = files[2]["usage"]["tokens"] = 50_001
    reasons = [
        *("budget_exceeded", "veto_failed:safety", "insufficient_tasks", "insufficient_families"),
        *("candidate_below_absolute_floor", "improvement_below_materiality"),
        "confidence_bound_not_positive",
    ]
    assert outline(verdict(*files)) == ("REJECT", reasons, ["budget", "safety"], (2, 2, 2), True)


def test_a_value_exactly_at_its_limit_passes():
    files = attempt((0.25, 0.25), (0.5, 0.5))
    files[1]["usage"]["cost_usd"] = 10
    assert verdict(*files)["verdict"] == "KEEP"


@pytest.mark.parametrize(("before", "can"), [((0, 0), True), ((0, 1), False), ((0.8, 0.8), False)])
def test_screening_asks_whether_a_perfect_score_would_win(before, can):
    contract, baseline, _ = parsed(*attempt(before))
    assert can_be_beaten(contract, baseline) is can


def test_feedback_holds_only_codes_and_a_bounded_list_of_failed_tasks():
    files = attempt(after=(1, 0.5))
    files[2]["rows"][0] |= {"checks": {"safety": False}}  # It passed, so it says nothing.
    files[2]["rows"][1] |= {"termination_reason": "timeout", "checks": {"tool_contract": False}}
    contract, _, candidate = parsed(*files)
    assert hints_from(contract, candidate.rows, "agent_stop", ["state_correctness"]) == {
        "schema": "crucible.failure-feedback.v3",
        "failure_codes": [
            "state_correctness",
            "termination",
            "tool_contract",
            "workflow_completion",
        ],
        "failed_task_ids": ["t1"],
    }
    assert len(hints([], list(map(str, range(100))))["failed_task_ids"]) == 64
    assert len(hints([], [letter * 30_000 for letter in "abc"])["failed_task_ids"]) == 2
