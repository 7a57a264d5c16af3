"""A mock of Jev's one route."""

import json

from aiohttp import web

from tests.mocks.server import KEY, MockServer


def choice(chosen, **probabilities):
    shares = dict.fromkeys(("supported", "contradicted", "insufficient_evidence"), 0.1)
    answer = {"type": "choice", "choice": chosen, "confidence": 0.7}
    return {"verdict": answer | {"probabilities": shares | {chosen: 0.8} | probabilities}}


class MockJev(MockServer):
    """A step is the `answers` of a response, or an HTTP status."""

    key_variable = "TYPESAFE_API_KEY"
    path = "/systemone"

    async def _answer(self, request):
        self.requests.append(body := json.loads(raw := await request.read()))
        is_sound = body.keys() == {"model", "state", "questions"} and len(raw) <= 64 * 1024
        if request.headers.get("Authorization") != f"Bearer {KEY}" or not is_sound:
            return self._failure({"status": 400})
        if isinstance(step := self.script.pop(0), int):
            return self._failure({"status": step})
        usage = {"input_tokens": 1000, "output_tokens": 0}
        return web.json_response({"model": body["model"], "answers": step, "usage": usage})
