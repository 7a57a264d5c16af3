import asyncio
import threading

from geode_sandbox.core.tasks import in_thread


def test_a_closing_loop_cleans_up_only_after_the_thread_has_ended():
    order, cleaned_up = [], threading.Event()

    def work():
        cleaned_up.wait(0.2)
        order.append("work")

    async def owner():
        try:
            await in_thread(work)
        finally:
            order.append("clean up")
            cleaned_up.set()

    async def leave_it_running():
        task = asyncio.create_task(owner())
        await asyncio.sleep(0.01)
        return task

    assert asyncio.run(leave_it_running()).cancelled()
    assert order == ["work", "clean up"]
