"""A session in a pod: a call against `kubectl exec`, and the costs that size a cluster."""

import json
import time
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks import cluster, peer
from benchmarks.cluster import kubectl
from benchmarks.measuring import Row, faster, interleaved, ms, timed
from geode_sandbox import Session

_PRINTED = 50_000_000
_PRINT = ["head", "-c", str(_PRINTED), "/dev/zero"]
_PEER = "kubectl exec"


async def measure(scratch: Path) -> AsyncIterator[Row]:
    if not cluster.IS_GIVEN:
        yield Row("Kubernetes", "not measured", "no cluster: see scripts/test-kubernetes")
        return
    (config := scratch / "config.toml").write_text(cluster.deliver_ours())
    try:
        starts = [await timed(_open_and_echo, "hello\n") for _ in range(4)]
        yield Row("a pod: start, one call, remove", ms(median(starts[1:])))
        async with Session.open(backend="kubernetes") as session:
            async for row in _in_one_pod(session):
                yield row
    finally:
        config.unlink()


async def _open_and_echo() -> str:
    async with Session.open(backend="kubernetes") as session:
        return await peer.our_echo(session)


async def _in_one_pod(session: Session) -> AsyncIterator[Row]:
    selector = f"--selector=geode-sandbox.session={session.id}"
    (pod,) = json.loads(kubectl("get", "pods", selector, "--output=json"))["items"]
    name, node = pod["metadata"]["name"], pod["spec"]["nodeName"]
    inside = "exec", name, "--container=sandbox", "--"
    ours, theirs = await interleaved(
        lambda: peer.our_echo(session),
        lambda: kubectl(*inside, "bash", "-c", "echo hello"),
        rounds=10,
        each=(50, 3),
        expected="hello\n",
    )
    yield faster("echo in a pod", median(ours), median(theirs), _PEER, 20)
    began = time.process_time()
    for _ in range(200):
        await peer.our_echo(session)
    yield Row("the host's CPU for that call", ms((time.process_time() - began) / 200))
    summary = json.loads(kubectl("get", f"--raw=/api/v1/nodes/{node}/proxy/stats/summary"))
    for each in summary["pods"]:
        if each["podRef"]["name"] == name and "memory" in each:
            yield Row("memory of the pod", f"{each['memory']['workingSetBytes'] / 2**20:.0f} MiB")
    ours, theirs = await interleaved(
        lambda: _printed(session), lambda: len(kubectl(*inside, *_PRINT)), 3, expected=_PRINTED
    )
    yield Row("50 MB printed in a pod", ms(median(ours)), f"{ms(median(theirs))} ({_PEER})")


async def _printed(session: Session) -> int:
    sizes = []

    async def count(data: bytes) -> None:
        sizes.append(len(data))

    await session.exec(*_PRINT, stdout=count)
    return sum(sizes)
