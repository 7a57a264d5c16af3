"""Harbor from PyPI, with our plug-ins. It needs Python 3.12, and Compose v2 for its own sandbox."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.environments import CHECKOUT, peer_python

HARBOR = "harbor==0.26.0"

_PEERS = Path(sys.prefix, "peers")


class Harbor(NamedTuple):
    python: Path
    variables: dict[str, str]

    def run(self, *arguments: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
        """`arguments` are Python's."""
        env = {**os.environ, **self.variables, **variables}
        return subprocess.run([self.python, *arguments], env=env, capture_output=True, text=True)

    def job(self, out: Path, *options: str | Path, **variables: str) -> list[dict[str, Any]]:
        """`harbor run`. Gives each trial's result."""
        where = "--jobs-dir", out.parent, "--job-name", out.name
        program = self.python.with_name("harbor")
        ran = self.run(program, "run", "--quiet", "--yes", *where, *options, **variables)
        if ran.returncode:
            raise RuntimeError(f"harbor run failed:\n{ran.stdout}{ran.stderr}")
        return [json.loads(path.read_text()) for path in out.glob("*/result.json")]


def install_harbor(with_compose: bool) -> Harbor:
    python = peer_python(HARBOR, _new_python(), beside=["--editable", f"{CHECKOUT}[harbor]"])
    return Harbor(python, {"HARBOR_TELEMETRY": "0", **(_compose() if with_compose else {})})


def _new_python() -> str:
    if sys.version_info >= (3, 12):
        return sys.executable
    if _works("python3.12", "-m", "venv", "--help"):
        return "python3.12"
    return str(_from_conda_forge("python", "python=3.12", "Python 3.12"))


def _compose() -> dict[str, str]:
    if _works("docker", "compose", "version"):
        return {}
    program = _from_conda_forge("docker-compose", "docker-compose", "Docker Compose v2")
    (config := _PEERS / "docker-config").mkdir(exist_ok=True)
    (config / "config.json").write_text(json.dumps({"cliPluginsExtraDirs": [str(program.parent)]}))
    return {"DOCKER_CONFIG": str(config)}


def _from_conda_forge(program: str, package: str, name: str) -> Path:
    path = _PEERS / f"conda-{program}" / "bin" / program
    if not path.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"Harbor needs {name}. Install it, or micromamba, which can then fetch it.")
        create = "micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"
        subprocess.run([*create, f"--prefix={path.parent.parent}", package], check=True)
    return path


def _works(program: str, *arguments: str) -> bool:
    found = shutil.which(program)
    return bool(found and not subprocess.run([found, *arguments], capture_output=True).returncode)
