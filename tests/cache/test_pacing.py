import asyncio
import types

from reconcilekit import concurrency


async def test_a_walk_lets_others_run_whenever_its_turn_is_used_up(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(concurrency, "time", clock)
    monkeypatch.setattr(concurrency, "TURN_SECONDS", 3 * concurrency.ITEMS_BETWEEN_LOOKS)
    others_ran_at = set()

    async for _ in concurrency.paced(range(7 * concurrency.ITEMS_BETWEEN_LOOKS)):
        clock.now += 1
        asyncio.get_running_loop().call_soon(lambda: others_ran_at.add(clock.now))

    assert others_ran_at == {concurrency.TURN_SECONDS, 2 * concurrency.TURN_SECONDS}
