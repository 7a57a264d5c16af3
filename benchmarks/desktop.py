"""The `computer` tool against xdotool and scrot through `docker exec`, on one page in Firefox."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

from benchmarks import peer
from benchmarks.measuring import Row, faster, interleaved, timed
from geode_sandbox import Session
from geode_sandbox.sandbox.backend import SESSION_LABEL

_ROUNDS = 20
_PEER = "docker exec"
_SETUP = "apt-get update && apt-get install --yes --no-install-recommends xdotool scrot"
# Each click rewrites the whole page, so no screenshot is like the one before it.
_PAGE = """<title>words</title><body style="height:100vh;user-select:none"><script>
const word = () => Math.random().toString(36).slice(2, 5 + Math.random() * 6);
(onclick = () => document.body.textContent = Array.from({length: 600}, word).join(" "))();
</script>"""
_CLICK = "xdotool mousemove 600 400 click 1"
_SHOOT = "scrot --overwrite /dev/shm/shot.png && cat /dev/shm/shot.png"


async def measure(scratch: Path) -> AsyncIterator[Row]:
    async with Session.open(image="desktop", setup=_SETUP) as session:
        await session.write_bytes("/tmp/page.html", _PAGE.encode())
        opening = "start-desktop; browser /tmp/page.html & xdotool search --sync --name ^words"
        assert (await session.call("bash", command=opening)).status == "ok"
        await asyncio.sleep(10)  # Firefox goes on starting after its window is up.
        (container,) = peer.client().containers.list(
            filters={"label": f"{SESSION_LABEL}={session.id}"}
        )
        seen: set[bytes] = set()

        async def ours(action: str, **arguments: int) -> bool:
            result = await session.call("computer", action=action, **arguments)
            assert result.receipt and result.receipt.images
            is_new = result.images[0] not in seen
            seen.add(result.images[0])
            return is_new

        def theirs(script: str) -> bool:
            output = container.exec_run(["sh", "-c", script], user="1000").output
            return isinstance(output, bytes) and output.startswith(b"\x89PNG")

        times: tuple[list[float], list[float]] = [], []
        for _ in range(_ROUNDS):
            theirs(f"{_CLICK}; sleep 0.2")
            times[0].append(await timed(lambda: ours("screenshot"), True))
            times[1].append(await timed(lambda: theirs(_SHOOT), True))
        yield faster("screenshot of a changed page", median(times[0]), median(times[1]), _PEER, 2)
        # The peer gets both in one exec, and nothing checks that its picture shows the click.
        times = await interleaved(
            lambda: ours("click", x=600, y=400),
            lambda: theirs(f"{_CLICK} && {_SHOOT}"),
            _ROUNDS,
            expected=True,
        )
        yield faster("click, then screenshot", median(times[0]), median(times[1]), _PEER, 2)
