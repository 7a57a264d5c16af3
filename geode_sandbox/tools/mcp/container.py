"""The session's container, as the MCP client uses it."""

from geode_sandbox.sandbox.channel import Sink
from geode_sandbox.sandbox.images.toolbox import INTERPRETER
from geode_sandbox.sandbox.sandbox import Sandbox
from geode_sandbox.tools.service import Service


class McpContainer:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def run(
        self, argv: list[str], env: dict[str, str], cwd: str | None, output: Sink, errors: Sink
    ) -> Service:
        request = {"argv": argv, "env": env, "cwd": cwd}
        return Service(self._sandbox, request, output, errors)

    def dial(self, host: str, port: int, output: Sink, errors: Sink) -> Service:
        argv = [*INTERPRETER, "-m", "guest.relay", host, str(port)]
        # A library that the image preloads could crash our interpreter.
        return self.run(argv, {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}, None, output, errors)
