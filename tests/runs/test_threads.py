import asyncio
import threading

import pytest

from repairgym.runs.threads import EpisodeThread


def test_an_episode_that_is_cancelled_as_it_closes_waits_for_the_closing():
    closing, may_close = threading.Event(), threading.Event()

    async def episode():
        async with EpisodeThread(on_exit=lambda: (closing.set(), may_close.wait(60))):
            pass

    async def cancel():
        task = asyncio.create_task(episode())
        await asyncio.to_thread(closing.wait)
        task.cancel()
        ended_early, _ = await asyncio.wait([task], timeout=0.05)
        may_close.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        return ended_early

    assert not asyncio.run(cancel())
