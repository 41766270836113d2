import asyncio
from contextlib import suppress

from waypost.serving.tasks import supervised


def test_a_daemon_stops_even_if_a_task_meets_an_error_at_that_moment():
    """As when a directory server loses etcd just as it is told to stop."""
    watching, ended = asyncio.Event(), []

    async def watch():
        watching.set()
        try:
            await asyncio.Future()
        finally:
            raise ConnectionError

    async def follow():
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(watch())
        await asyncio.Future()

    async def daemon():
        async with supervised() as tasks:
            tasks.start(follow())
            await watching.wait()
        ended.append(True)

    asyncio.run(asyncio.wait_for(daemon(), 20))
    assert ended


def test_work_that_is_started_while_a_daemon_is_dying_is_dropped_quietly():
    started = []

    async def die():
        raise ConnectionError

    async def daemon():
        async with supervised() as tasks:
            tasks.start(die())
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            tasks.start(asyncio.sleep(0))
            started.append(True)

    with suppress(ExceptionGroup):
        asyncio.run(daemon())
    assert started
