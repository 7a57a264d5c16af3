import json

from tests.cli.commands import succeeds
from tests.helpers import gsb


def test_a_job_is_made_shown_switched_and_deleted_without_a_daemon(home):
    options = "--cron", "30 9 * * MON", "--zone", "asia/tokyo", "--name", "weekly"
    made = gsb("schedule", "create", "-", *options, input="\ufeffSum up\r\n\x1b[2Jthe week\r\n")
    assert "Created weekly: cron 30 9 * * mon (Asia/Tokyo). Next: " in made.stdout
    assert "No daemon is running" in made.stderr
    assert "Sum up \\x1b[2Jthe week" in succeeds("schedule", "list")
    assert json.loads(succeeds("schedule", "disable", "weekly", "--json"))["state"] == "disabled"
    assert "09:30 JST" in succeeds("schedule", "enable", "weekly")
    refused = gsb("schedule", "run", "weekly")
    assert (refused.returncode, "No daemon is running" in refused.stderr) == (2, True)
    shown = json.loads(succeeds("schedule", "status", "weekly", "--json"))
    assert (shown["prompt"], shown["runs"]) == ("Sum up\n\x1b[2Jthe week", [])
    succeeds("schedule", "delete", "weekly")
    refused = gsb("schedule", "create", "Hi", "--at", "+1h", "--channel", "ops")
    assert (refused.returncode, "no [daemon.channels.ops]" in refused.stderr) == (2, True)
    assert succeeds("schedule", "list", "--json") == "[]\n"
