"""Real tau2 in its container, on its own retail tasks. `scripts/try-tau2` runs this."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.experiments.world import GOOD, outcome, read
from tests.helpers import gsb

KEY = "sk-tau2-5d1e90c4a7b3f268"
TRAIN, SEALED = TRAIN_IDS, SEALED_IDS


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body))
        is_down = "OUTAGE" in body["messages"][0]["content"]
        choice = {"index": 0, "finish_reason": "stop", "message": reply_to(body)}
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        data = json.dumps({"model": body["model"], "choices": [choice], "usage": usage}).encode()
        self.send_response(400 if is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
