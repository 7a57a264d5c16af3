"""A toy to try Crucible on, with no key: `python toy.py FOLDER [PORT]`.

It writes a repository with a policy file, and twelve tasks. Then it serves a scripted model, which
passes a task only if the policy file tells it to use capital letters.
"""

import json
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORDS = "agate basalt chert dolomite emery flint gneiss halite ilmenite jasper kyanite lava"
ADVICE = "Write every answer in capital letters."


def write_example(folder):
    repo = folder / "agent"
    repo.mkdir(parents=True)
    (repo / "policy.md").write_text("Do the task.\n")
    git = ["git", "-C", repo, "-c", "user.name=Toy", "-c", "user.email=toy@example.invalid"]
    for words in (["init", "-q"], ["add", "policy.md"], ["commit", "-q", "-m", "Start"]):
        subprocess.run([*git, *words], check=True)
    for word in WORDS.split():
        task = folder / "tasks" / word
        (task / "tests").mkdir(parents=True)
        (task / "environment").mkdir()
        (task / "task.toml").write_text('[environment]\ndocker_image = "geode-sandbox/base"\n')
        (task / "instruction.md").write_text(f"Write the word {word} to /tmp/answer.\n")
        test = f"grep -cx {word.upper()} /tmp/answer > /logs/verifier/reward.txt"
        (task / "tests/test.sh").write_text(f"#!/bin/bash\n{test}\n")


def next_step(messages):
    """A command to run, and what to say after it."""
    system, task = messages[0]["content"], messages[1]["content"]
    if word := re.search(r"Write the word (\w+)", task):
        return f"echo {word[1].upper() if ADVICE in system else word[1]} > /tmp/answer", "Done."
    # As the producer, it has a better idea once it hears that tasks failed.
    line = ADVICE if "workflow_completion" in task else "Be polite."
    return f"echo '{line}' >> policy.md", f"Added: {line}"


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        command, answer = next_step(messages)
        if any(message["role"] == "tool" for message in messages):
            choice = {"delta": {"content": answer}, "finish_reason": "stop"}
        else:
            function = {"name": "bash", "arguments": json.dumps({"command": command})}
            call = {"index": 0, "id": "call_1", "function": function}
            choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunk = json.dumps({"choices": [{"index": 0, **choice}]})
        self.wfile.write(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    write_example(Path(sys.argv[1]))
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 8765), Model)
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
