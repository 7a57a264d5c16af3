"""The steps of a mock model's script."""

DONE = {"text": "done"}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def bash(*commands, **step):
    return {"calls": [call("bash", command=command) for command in commands], **step}


def last_said(mock, request=-1):
    return str(mock.requests[request]["messages"][-1]["content"])
