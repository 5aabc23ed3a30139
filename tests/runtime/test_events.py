import reconcilekit as rk
from tests.support.gadgets import Noting, gadget
from tests.support.waiting import eventually

Event = rk.Untyped.of("events.k8s.io/v1", "Event")


async def events_after(act, client, namespace, operate, **options):
    await client.create(gadget(namespace))
    async with operate(Noting(act), **options) as manager:
        await manager.wait_settled()
        assert not manager.failures()
    return await client.list(Event, namespace=namespace)


async def test_repeats_are_counted_on_one_event(client, namespace, operate):
    results = [rk.Requeue(after=0.02), rk.Requeue(after=0.02), None]

    async def act(obj, ctx):
        ctx.event("Waiting", "for the cloud", warning=True)
        return results.pop(0)

    [event] = await events_after(act, client, namespace, operate)

    assert (event["type"], event["reason"], event["note"]) == (
        "Warning",
        "Waiting",
        "for the cloud",
    )
    assert (event["series"]["count"], event["regarding"]["name"]) == (3, "one")


async def test_a_long_message_is_cut_between_characters(client, namespace, operate):
    async def act(obj, ctx):
        ctx.event("R" * 200, "€" * 1000)

    [event] = await events_after(act, client, namespace, operate)

    assert event["note"] == "€" * 341


async def test_one_object_cannot_flood_the_server(client, namespace, operate):
    async def act(obj, ctx):
        for number in range(100):
            ctx.event("Step", str(number))

    assert len(await events_after(act, client, namespace, operate)) == 25


async def test_a_refused_event_does_not_fail_the_pass(client, namespace, operate, proxy):
    async def act(obj, ctx):
        ctx.event("Deployed")

    refused = proxy.answer(403, method="POST", path="events")

    assert await events_after(act, client, namespace, operate, through=proxy) == []
    assert refused.hits == 1


async def test_repeats_are_counted_after_a_lost_reply(client, namespace, operate, proxy):
    lost = proxy.lose_reply(method="POST", path="events", times=1)

    async def act(obj, ctx):
        ctx.event("Waiting")
        await eventually(lambda: client.list(Event, namespace=namespace))
        ctx.event("Waiting")

    [event] = await events_after(act, client, namespace, operate, through=proxy)

    assert (lost.hits, event["series"]["count"]) == (1, 2)
