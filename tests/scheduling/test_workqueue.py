"""Everything that makes work available wakes a consumer that waits."""

import asyncio

import anyio
import pytest

from reconcilekit.scheduling.fairness import Fairness
from reconcilekit.scheduling.policy import Quota
from reconcilekit.scheduling.scheduler import Workqueue
from tests.scheduling.helpers import fill

pytestmark = pytest.mark.timeout(30)


async def idle_consumer(queue):
    consumer = asyncio.ensure_future(anext(queue, None))
    await anyio.wait_all_tasks_blocked()
    assert not consumer.done()
    return consumer


async def test_closing_wakes_every_idle_consumer():
    queue = Workqueue(workers=2)
    queue.add("later", after=3600)
    consumers = [await idle_consumer(queue) for _ in range(3)]
    queue.close()
    assert await asyncio.gather(*consumers) == [None] * 3


@pytest.mark.parametrize("after", [0, 0.01])
async def test_a_new_key_or_an_earlier_timer_wakes_a_consumer(after):
    queue = Workqueue(workers=1)
    queue.add("later", after=3600)
    consumer = await idle_consumer(queue)
    queue.add("a", after=after)
    assert (await consumer).key == "a"


@pytest.mark.parametrize("limit", ["default", "total"])
async def test_a_rate_wakes_a_consumer(limit):
    queue = Workqueue(workers=1, fairness=Fairness(**{limit: Quota(rate=1000)}))
    fill(queue, "key", 20)
    for _ in range(20):
        queue.finish(await anext(queue))
    assert queue.depth() == 0


@pytest.mark.parametrize("limit", ["default", "total"])
@pytest.mark.parametrize("by_quota", [True, False])
async def test_a_siblings_finish_or_a_raised_quota_wakes_a_consumer(limit, by_quota):
    fairness = Fairness(**{limit: Quota(max_workers=1)})
    first, second = (Workqueue(workers=2, fairness=fairness) for _ in range(2))
    first.add("a")
    job = await anext(first)
    second.add("b")
    consumer = await idle_consumer(second)
    if by_quota:
        fairness.update(**{limit: Quota(max_workers=2)})
    else:
        first.finish(job)
    assert (await consumer).key == "b"


async def test_a_cancelled_consumer_loses_no_key():
    queue = Workqueue(workers=1)
    cancelled, other = await idle_consumer(queue), await idle_consumer(queue)
    queue.add("a")
    cancelled.cancel()
    assert (await other).key == "a"


async def test_a_consumer_that_never_awaits_lets_other_tasks_run():
    queue = Workqueue(workers=1)
    queue.add("a")
    asyncio.get_running_loop().call_soon(queue.close)
    async for job in queue:
        queue.add("a")
        queue.finish(job)
