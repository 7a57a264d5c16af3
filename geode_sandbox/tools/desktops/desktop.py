"""A session's desktop: starting it, and seeing each action through."""

import asyncio
from contextlib import suppress
from typing import Any

from geode_sandbox.tools.desktops.driver import Driver, DriverFault
from geode_sandbox.tools.desktops.live_screen import LiveScreen
from geode_sandbox.tools.tool import Done, OutcomeLost
from geode_sandbox.tools.workshop import Workshop

_START_SECONDS, _STOP_SECONDS = 60, 3


class Desktop:
    """It starts at the first action, and again at the next one after any loss."""

    def __init__(self, workshop: Workshop) -> None:
        self._sandbox = workshop.sandbox
        self._live = workshop.part(LiveScreen)
        self._driver: Driver | None = None
        workshop.closing.push_async_callback(self._give_up)

    async def perform(self, request: dict[str, Any], sends_input: bool) -> Done:
        try:
            driver = await self._ready()
        except (DriverFault, TimeoutError) as fault:
            reason = str(fault) or f"it took over {_START_SECONDS} s"
            return Done(f"The desktop did not start: {reason}", "failed")
        driver.send(request)
        try:
            return await driver.answer()
        except DriverFault as fault:
            await self._give_up()
            problem = f"The desktop failed: {fault}. It starts again at the next action."
            if sends_input:
                raise OutcomeLost(problem) from fault
            return Done(problem, "failed")
        except asyncio.CancelledError:
            await self._interrupt(driver)
            raise

    async def _ready(self) -> Driver:
        if self._driver and self._driver.is_sound:
            return self._driver
        await self._give_up()
        driver = self._driver = Driver(self._sandbox, "serve")
        try:
            async with asyncio.timeout(_START_SECONDS):
                await driver.answer()
        except BaseException:
            await self._give_up()
            raise
        await self._live.open()
        return driver

    async def _interrupt(self, driver: Driver) -> None:
        """Killing the driver would close every window, so it is first asked to stop."""
        driver.service.write(b"\n")
        with suppress(DriverFault, TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                await driver.answer()
            return
        await self._give_up()

    async def _give_up(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            await driver.stop()
