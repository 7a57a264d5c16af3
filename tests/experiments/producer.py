"""A command producer. Its argument lists a shell command for each attempt, which it commits."""

import json
import os
import subprocess
import sys

with open(os.environ["CRUCIBLE_PROPOSAL_REQUEST"]) as file:
    request = json.load(file)
step = json.loads(sys.argv[1])[request["iteration"] - 1]
said = subprocess.check_output(step["run"], shell=True, text=True).strip()
subprocess.check_call("git add -A && git commit -q --allow-empty -m Change", shell=True)
proposal = {
    "schema": "crucible.candidate.v2",
    **{key: request[key] for key in ("attempt_id", "request_id", "parent_sha")},
    "candidate_sha": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
    "mutation": {"surface": "policy.md", "hypothesis": said or step["run"]},
    "usage": {"wall_seconds": 0.5, "calls": 1, "tokens": 7, "cost_usd": 0.25},
} | step.get("claim", {})
with open(os.environ["CRUCIBLE_CANDIDATE_OUTPUT"], "w") as file:
    json.dump(proposal, file)
subprocess.check_call(step.get("then", "true"), shell=True)
