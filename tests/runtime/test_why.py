import contextlib
import json

import anyio
import msgspec
import pytest

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.debug.inspection import explain
from reconcilekit.runtime.debug.reports import Explanation, describe
from reconcilekit.runtime.manager import runtime_of
from tests.support.gadgets import NO_RETRIES, Gadget, Noting, gadget, running
from tests.support.looking import Port, cli
from tests.support.replicas import replicas_of
from tests.support.waiting import eventually

HOSTILE = "\x1b[2J\x9b31m\u202e[bold]no\nluck"


async def by_name(obj, ctx):
    match obj.metadata.name.rstrip("0123456789"):
        case "stuck":
            await anyio.sleep_forever()
        case "failing":
            raise OSError(HOSTILE)
        case "hopeless":
            raise rk.TerminalError("no such plan")
        case "polling":
            return rk.Poll(after=600)
        case "unfinished":
            return rk.Requeue(after=600)
    return None


@pytest.fixture
def port():
    return Port()


@pytest.fixture
def why(port, namespace):
    async def ask(name, state, *, within=namespace):
        async def answer():
            query = {"kind": "gadgets", "namespace": within, "name": name}
            _, body = await port.get("/debug/why", params=query)
            [explanation] = msgspec.json.decode(body, type=list[Explanation])
            return explanation.state == state and explanation

        return describe(await eventually(answer))

    return ask


@pytest.fixture
def operator(new_manager, port):
    def start(reconciler=None, *, manager=None, **options):
        made = new_manager(http=port.address, **manager or {})
        made.add(reconciler or Noting(by_name), backoff=NO_RETRIES, **options)
        return running(made)

    return start


async def test_each_way_that_a_pass_can_end(client, namespace, operator, why):
    async with operator():
        for name in ("fine", "failing", "hopeless", "polling", "unfinished"):
            await client.create(gadget(namespace, name))
        await eventually(lambda: has_passes(why, "fine", "settled"))
        headline, _, header, past = (await why("fine", "settled")).splitlines()
        assert headline == f"Gadget {namespace}/fine is settled"
        assert header.split() == ["ENDED", "WAITED", "TOOK", "LANE", "CAUSE", "RESULT"]
        assert past.split()[-3:] == ["change", "create", "settled"]

        text = await why("failing", "backing off")
        assert "the next try is in" in text
        assert " min\n" in text
        assert "lane catch_up, cause retry" in text
        assert "1 in a row" in text
        assert r"Last error: OSError: \x1b[2J\x9b31m\u202e[bold]no\nluck" in text
        assert "Last error: no such plan" in await why("hopeless", "halted")
        assert "settled and polling; the next pass is in 1" in await why("polling", "polling")
        assert "not finished; the next pass is in 10 min" in await why("unfinished", "waiting")


async def has_passes(why, name, state):
    return "RESULT" in await why(name, state)


async def test_running_and_queued(client, namespace, operator, why):
    async with operator(workers=1, fairness=rk.Fairness(by=rk.by_label("team"))):
        for name, team in (("stuck", "a"), ("a1", "a"), ("b1", "b"), ("a2", "a")):
            await client.create(gadget(namespace, name, labels={"team": team}))
        assert "lane change, cause create, group 'a'" in await why("stuck", "running")
        text = await why("a2", "queued")
        assert "Ahead:      1 in its group; other groups sharing its lane: 1\n" in text


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"default": rk.Quota(max_workers=1)}, "its group's max_workers=1"),
        ({"default": rk.Quota(rate=0.001)}, "its group's rate=0.001"),
        ({"total": rk.Quota(max_workers=1)}, "the total's max_workers=1"),
    ],
)
async def test_held_by_a_quota(client, namespace, operator, why, limits, reason):
    async with operator(fairness=rk.Fairness(**limits)):
        await client.create(gadget(namespace, "stuck"))
        await client.create(gadget(namespace, "next"))
        assert reason in await why("next", "held")


async def test_out_of_scope_absent_or_not_seen(client, namespace, operator, why, proxy):
    await client.create(gadget(namespace, "other"))
    async with operator(selector="ours", manager={"kubeconfig": proxy.kubeconfig}):
        assert "does not match: labels ours" in await why("other", "out of scope")
        assert "default is not watched" in await why("x", "out of scope", within="default")
        assert "is not found" in await why("absent", "not found")
        proxy.hold_watches()
        await client.create(gadget(namespace, "late", labels={"ours": ""}))
        assert "the watch has not told of it" in await why("late", "not seen yet")
        proxy.answer(403, path="/gadgets/")
        assert "cannot be read" in await why("late", "unknown")


async def test_a_failing_watch_is_named_beside_what_the_cache_says(
    client, namespace, operator, why, proxy
):
    async def warns():
        return "because the watch is failing" in await why("one", "settled")

    await client.create(gadget(namespace))
    async with operator(manager={"kubeconfig": proxy.kubeconfig}):
        assert not await warns()
        proxy.refuse()
        await eventually(warns)


async def test_not_started(new_manager, port, why):
    opening = anyio.Event()

    @contextlib.asynccontextmanager
    async def lifespan():
        opening.set()
        yield await anyio.sleep_forever()

    manager = new_manager(http=port.address)
    manager.add(Noting(lifespan=lifespan))
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        await opening.wait()
        assert "its lifespan is opening" in await why("any", "not started")


async def test_in_a_batch(client, namespace, operator, why):
    class BySource(rk.BatchReconciler[Gadget]):
        def batch_key(self, obj):
            return obj.spec.source

        async def reconcile_batch(self, batch, ctx):
            await anyio.sleep_forever()

    async with operator(BySource()):
        await client.create(gadget(namespace, "foreign"))
        await client.create(gadget(namespace, "first", source="lb"))
        assert "group 'lb'" in await why("first", "running")
        await client.create(gadget(namespace, "second", source="lb"))
        assert "group 'lb'" in await why("second", "queued")
        assert "batch_key is None" in await why("foreign", "out of scope")


async def test_on_another_replica_and_the_shards_command(
    client, control_plane, namespace, new_manager, port, why
):
    names = {f"g{number}" for number in range(16)}
    for name in names:
        await client.create(gadget(namespace, name))
    sharding = rk.Sharding(group="gadgets", by=rk.by_object, slots=8)
    common = {"sharding": sharding, "lease_namespace": namespace, "lease_duration": 3}
    async with replicas_of(new_manager, **common) as replicas:
        one = await replicas.start(Noting(), http=port.address)
        # A new table is waited out first.
        [early] = await explain(runtime_of(one.manager), "gadget", rk.Key(namespace, "g0"))
        assert early.state in ("between replicas", "not seen yet")
        two = await replicas.start(Noting())
        await replicas.settle(8)
        assert "on another replica: pod-1" in await why(
            min(two.stored("Gadget")), "on another replica"
        )
        await why(min(one.stored("Gadget")), "settled")
        assert "4 of 8 slots here, 0 unowned; pod-0 4, pod-1 4" in (await port.cli("top"))[1]

        where = "--kubeconfig", str(control_plane.kubeconfig), "-n", namespace
        _, text = await cli("shards", *where)
        title, _, *rows = text.splitlines()
        assert title == "gadgets: 8 slots by object, 0 unowned"
        assert [row.split()[:4] for row in rows] == [[f"pod-{n}", "live", "4", "4"] for n in "01"]
        [group] = json.loads((await cli("shards", "gadgets", "--json", *where))[1])
        assert [0 <= member["heartbeatAge"] < 3 for member in group["members"]] == [True, True]
        assert await cli("shards", "typo", *where) == (
            1,
            f"Error: Namespace {namespace} has no shard group typo. It has: gadgets.\n",
        )


async def test_the_commands_print_text_that_cannot_drive_a_terminal(
    client, namespace, operator, port, why
):
    async with operator(workers=1):
        for name in ("failing", "stuck", "next"):
            await client.create(gadget(namespace, name))
        await why("next", "queued")
        asked = "why", "Gadget/failing", "-n", namespace
        outputs = [
            await port.cli(*args)
            for args in (asked, (*asked, "--json"), ["top"], ["top", "--json"])
        ]
        assert await port.get("/debug/why?kind=gadget") == (400, "Give kind= and name=.")
        assert "Ask about Gadget" in (await port.cli("why", "pod/x"))[1]
    for code, text in outputs:
        assert code == 0
        assert text.replace("\n", "").isprintable()
        assert "[bold]no" in text
    (_, words), (_, explained), (_, screen), (_, snapshot) = outputs
    assert words.startswith(f"Gadget {namespace}/failing is backing off")
    assert json.loads(explained)[0]["lastError"] == f"OSError: {HOSTILE}"
    rows = [line.split() for line in screen.splitlines()]
    assert ["gadget", "3", "1/1", "1", "0", "0"] in [row[:6] for row in rows]
    assert [f"{namespace}/stuck", "change", "create"] in [row[:3] for row in rows]
    assert json.loads(snapshot)["groups"][0]["depth"] == {
        "change": 1,
        "catch_up": 0,
        "background": 0,
    }
    code, text = await port.cli("top")
    assert (code, "kubectl port-forward" in text) == (1, True)
