# mypy: ignore-errors
"""mini-swe-agent's Docker environment. It has only commands, so files go through those."""

import subprocess

from minisweagent.environments.docker import DockerEnvironment

from benchmarks.contestants.contestant import Contestant, Unable, compete


class Mini(Contestant):
    async def start(self):
        self._box = DockerEnvironment(image=self.image, run_args=["--rm", *self.docker_options])

    async def stop(self):
        self._box.cleanup()  # It leaves `docker stop` running in the background.
        container, self._box.container_id = self._box.container_id, None
        subprocess.run(["docker", "wait", container], check=True, stdout=subprocess.DEVNULL)

    async def run(self, command):
        result = self._box.execute({"command": command})
        if "Argument list too long" in result["exception_info"]:
            raise Unable
        return result["output"]

    async def write(self, path, text, data):
        await self.run(f"printf %s {text} >{path}")

    async def read(self, path):
        return await self.run(f"cat {path}")


compete(Mini())
