"""Prints the host's CPU time for one request: `python -m tests.models.measure_step`.

The mock runs in another thread, so the main thread's clock counts only the client.
"""

import asyncio
import os
import statistics
import time

import anthropic
import openai

from geode_sandbox.models.catalog import choose_model
from tests.mocks.anthropic import MockAnthropic
from tests.mocks.chat import MockChat
from tests.mocks.responses import MockResponses
from tests.mocks.server import KEY
from tests.models.conversation import LS, answered, request

STEP = {"text": "Looking.", "thinking": "Hm. " * 25, "calls": [LS]}
RESULT = "a line of output, forty characters long\n" * 15


def sdk_create(mock):
    if isinstance(mock, MockAnthropic):
        client = anthropic.AsyncAnthropic(api_key=KEY, base_url=mock.url)
        return client, client.messages.create
    client = openai.AsyncOpenAI(api_key=KEY, base_url=mock.url)
    resource = client.responses if isinstance(mock, MockResponses) else client.chat.completions
    return client, resource.create


async def sdk_seconds(mock):
    """The last request again, through the SDK's own `create`."""
    client, create = sdk_create(mock)
    body, seconds = mock.requests[-1], []
    async with client:
        for _ in range(5):
            began = time.thread_time()
            async for _ in await create(**body):
                pass
            seconds.append(time.thread_time() - began)
    return statistics.median(seconds)


async def measure(mock):
    os.environ.update(mock.env)
    # Checking every prefix would take the mock minutes.
    mock.check = lambda *_: None
    model = choose_model(mock.spec, mock.url).load()
    history, seconds = [], []
    for step in range(1, 1001):
        mock.requests.clear()
        began = time.thread_time()
        reply = await model.complete(request(*history))
        seconds.append(time.thread_time() - began)
        history += answered(reply, RESULT)
        if step in (10, 1000):
            ours, theirs = statistics.median(seconds[-7:]), await sdk_seconds(mock)
            print(f"{mock.spec}, step {step}: {ours * 1e3:.1f} ms; create: {theirs * 1e3:.1f} ms")
    await model.aclose()


if __name__ == "__main__":
    for server in (MockAnthropic, MockResponses, MockChat):
        with server([STEP] * 1010) as running:
            asyncio.run(measure(running))
