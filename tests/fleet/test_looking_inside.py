"""What `why`, `top`, `shards`, `clusters`, the metrics and the test kit show of a fleet.

The members are other names for the one control plane, some of them through a proxy.
"""

import json
import subprocess
import sys

import anyio
import click
import msgspec
import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1Namespace, V1ObjectMeta

import reconcilekit as rk
from reconcilekit.cli.clusters import merged, print_fleet
from reconcilekit.cli.commands import main
from reconcilekit.concurrency import background_tasks
from reconcilekit.coordination.formats import slot_of
from reconcilekit.runtime.debug.reports import ClusterReport, Explanation, FleetReport, describe
from reconcilekit.testing.proxy.faults import Answer
from reconcilekit.testing.reports import queue_report
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, gadget, running
from tests.support.looking import Port
from tests.support.members import Secret, argo_cd_secret, kubeconfig_of, member_secret
from tests.support.waiting import eventually

HOSTILE = "\x1b[2J\x9b31m\u202e[bold]no\nluck"


@pytest.fixture
async def port(control_plane):
    await control_plane.install(Gadget)
    return Port()


@pytest.fixture
def operator(control_plane, namespace, port):
    def make(reconciler, *, in_fleet=True, **options):
        usual = {"http": port.address, "identity": "pod-0", "namespaces": [namespace]}
        fleet = rk.Fleet(namespace=namespace, timeout=600)
        manager = rk.Manager(kubeconfig=control_plane.kubeconfig, fleet=fleet, **usual | options)
        manager.add(reconciler, in_fleet=in_fleet, backoff=NO_RETRIES)
        return manager

    return make


@pytest.fixture
def join(client, namespace, control_plane):
    async def apply(name, *, labels=None, **options):
        kubeconfig = kubeconfig_of(control_plane, **options)
        await client.apply(member_secret(namespace, name, kubeconfig, **labels or {}))

    return apply


@pytest.fixture
def cli(capsys):
    """What a command prints, and then its error. In a thread, which starts sooner than Python."""

    async def run(*args):
        capsys.readouterr()
        try:
            await anyio.to_thread.run_sync(lambda: main(args, standalone_mode=False))
        except click.ClickException as error:
            print(f"Error: {error.message}")
        text = capsys.readouterr().out
        assert text.replace("\n", "").isprintable()
        return text

    return run


@pytest.fixture
def why(port, namespace):
    async def ask(name, cluster, state, *, kind="gadgets", until=lambda _: True):
        async def answer():
            query = {"kind": kind, "namespace": namespace, "name": name, "cluster": cluster}
            _, body = await port.get("/debug/why", params=query)
            explanation, *_ = msgspec.json.decode(body, type=list[Explanation])
            return explanation.state == state and until(explanation) and explanation

        return describe(await eventually(answer))

    return ask


async def states_at(port):
    report = json.loads((await port.get("/debug/clusters"))[1])
    return {one["name"]: one["state"] for one in report["clusters"]}


async def reach(port, **states):
    async def has_them():
        return await states_at(port) == states

    await eventually(has_them)


def rows_of(text):
    return [line.split() for line in text.splitlines()]


def unavailable(scrape):
    found = (one for one in scrape if one.name == "reconcilekit_cluster_unavailable")
    return {(one.labels["name"], one.labels["state"]): one.value for one in found}


class StuckBatches(rk.BatchReconciler[Gadget]):
    name = "batches"

    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx):
        await anyio.sleep_forever()


async def by_name(obj, ctx):
    match obj.metadata.name, ctx.cluster:
        case "stuck", "near":
            await anyio.sleep_forever()
        case "failing", "near":
            raise OSError(HOSTILE)


async def test_an_object_in_a_member_is_explained_in_each_state(
    client, namespace, operator, port, proxy, join, why, cli
):
    for name in ("one", "failing"):
        await client.create(gadget(namespace, name))
    await client.create(member_secret(namespace, "broken", "no kubeconfig"))
    stall = proxy.stall()
    await join("far", server=proxy.url)
    async with running(operator(reconciler := Noting(by_name))):
        assert "waiting for its cluster to connect" in await why("one", "far", "cluster connecting")
        assert f"Secret {namespace}/broken: " in await why("one", "broken", "cluster refused")
        assert "Did you mean far?" in await why("one", "fra", "not in the fleet")
        assert "cannot see into: 2. Name one with --cluster" in await why("one", "", "unknown")

        await client.delete(Secret, "broken", namespace=namespace)
        stall.release()
        assert f"Gadget {namespace}/one in far is settled" in await why("one", "", "settled")
        await why("absent", "far", "not found")
        await why("absent", "", "not found")
        await join("near")
        await why("failing", "near", "backing off")
        assert "Last error" not in await why("failing", "far", "settled")
        text = await why("failing", "", "in several clusters")
        assert "far: ready\n" in text
        assert "near: ready. Its last pass failed: OSError" in text

        proxy.refuse()
        await reach(port, far="down", near="ready")
        assert "out of date, because its cluster is down" in await why("one", "far", "settled")
        assert "Cannot reach" in await why("absent", "far", "cluster down")
        reconciler.enqueue(rk.Key(namespace, "one"), cluster="far")
        await why("one", "far", "parked")
        asked = "why", "gadget/one", "-n", namespace, "--http", port.address
        first, reason, *_ = (await cli(*asked, "--cluster", "far")).splitlines()
        assert first == f"Gadget {namespace}/one in far is parked until its cluster is back"
        assert "Cannot reach" in reason
        assert (await port.scrape())("reconcilekit_parked_objects") == 1

        proxy.heal()
        assert "external" in await why("one", "far", "settled", until=lambda it: it.passes[1:])


async def test_a_kind_that_a_member_does_not_allow_is_out_of_scope(
    client, control_plane, namespace, operator, why
):
    class Wide(rk.Reconciler[V1Namespace]):
        async def reconcile(self, obj, ctx): ...

    await client.create(argo_cd_secret(namespace, "narrow", control_plane, namespaces=namespace))
    async with running(operator(Wide())):
        text = await why("one", "narrow", "out of scope", kind="namespaces")
    assert "Its kind is cluster-scoped" in text


async def test_an_object_at_home_names_its_unavailable_members(
    client, namespace, operator, port, proxy, join, why, cli
):
    async def copy(obj, ctx):
        for cluster in [*ctx.clusters(selector="!spare"), "gone"]:
            child = V1ConfigMap(metadata=V1ObjectMeta(name=f"copy-{cluster}"))
            try:
                await ctx.apply(child, cluster=cluster)
            except rk.ClusterUnavailable:
                continue

    class Calling(StuckBatches):
        async def reconcile_batch(self, batch, ctx):
            ctx.client_for("far")

    proxy.refuse()
    await client.create(gadget(namespace))
    await client.create(member_secret(namespace, "broken", "no kubeconfig"))
    await join("far", server=proxy.url)
    await join("near")
    await join("spare", labels={"spare": "yes"})
    owns = (rk.Watch(V1ConfigMap, in_fleet=True),)
    manager = operator(Noting(copy, owns=owns, finalizer=FINALIZER), in_fleet=False)
    manager.add(Calling(), backoff=NO_RETRIES)
    async with running(manager):
        await reach(port, broken="refused", far="down", near="ready", spare="unused")
        assert "Clusters:   far: down" in await why("one", "", "backing off", kind="batches")
        lines = (await why("one", "", "settled")).splitlines()
        assert lines[2].startswith("  Clusters:   broken: refused. Secret ")
        assert lines[3].startswith("              far: down. Cannot reach ")
        assert lines[4] == "              gone: not in the fleet"
        assert "only at home" in await cli(
            "why", "gadget/one", "--cluster", "near", "--http", port.address
        )


async def test_top_clusters_and_a_timeout_show_outsiders_text_as_text(
    client, control_plane, namespace, operator, port, proxy, join, cli, monkeypatch
):
    status = {"kind": "Status", "code": 500, "message": HOSTILE + "!" * 5000}
    monkeypatch.setattr(Answer, "_document", lambda _: status)
    proxy.answer(500)
    for name in ("stuck", "failing"):
        await client.create(gadget(namespace, name))
    await join("near", labels={"tier": "gold"})
    for secret, name in (("far", "[red]far"), ("twin", "near")):
        argo = argo_cd_secret(namespace, name, control_plane, server=proxy.url)
        await client.create(argo | {"metadata": argo["metadata"] | {"name": secret}})
    manager, at = operator(reconciler := Noting(by_name)), ("--http", port.address)
    manager.add(StuckBatches(), in_fleet=True)

    async def is_batch_running():
        return "all@near" in (await port.get("/metrics"))[1]

    async with running(manager):
        await reach(port, **{"[red]far": "down", "near": "ready"})
        await eventually(lambda: len(reconciler.passes) == 2 and manager.failures())
        await eventually(is_batch_running)
        top, table, details, as_json, why = [
            await cli(*args, *at)
            for args in (
                ["top"],
                ["clusters"],
                ["clusters", "near", "[red]far"],
                ["clusters", "--json"],
                ["why", "batches/stuck", "-n", namespace, "--cluster", "near"],
            )
        ]
        assert "Did you mean 'near'?" in await cli("clusters", "naer", *at)
        assert (await port.get("/debug/clusters", headers={"X-Forwarded-For": "a"}))[0] == 403
        timeout, scrape = await queue_report(manager, client), await port.scrape()

    assert top.splitlines()[1] == "Fleet: 1 down, 1 ready, 1 duplicate; down: [red]far"
    starts = [row[:3] for row in rows_of(top)]
    assert ["all", "near", "batches"] in starts
    assert [f"{namespace}/stuck", "near", "gadget"] in starts
    assert [f"{namespace}/failing", "near", "gadget"] in starts
    assert "group 'all'" in why

    header, far, near, twin = rows_of(table)
    assert header == ["CLUSTER", "STATE", "HOLDER", "FOR", "OBJECTS", "LAST", "ERROR"]
    assert far[:3] == ["[red]far", "down", "pod-0"]
    assert (near[:3], near[-1]) == (["near", "ready", "pod-0"], "2")
    assert twin[:4] == ["near", "duplicate", "Secret", f"{namespace}/twin"]
    assert details.startswith("near has been ready for ")
    assert "tier=gold" in details
    assert all(r"[bold]no\nluck" in text for text in (table, details, timeout))
    error = json.loads(as_json)["clusters"][0]["lastError"]
    assert HOSTILE in error
    assert len(error) < 1100
    assert unavailable(scrape) == {("[red]far", "down"): 1, ("near", "duplicate"): 1}

    assert f"Gadget {namespace}/stuck in near is running" in timeout
    assert "name: stuck" in timeout
    assert "Clusters that are not ready: 1\n  [red]far: down. " in timeout


async def test_metrics_add_members_up_and_keep_nothing_of_one_that_left(
    client, namespace, operator, port, proxy, join
):
    def counters(scrape):
        return {
            (one.name, *sorted(one.labels.items())): one.value
            for one in scrape
            if one.name.endswith("_total")
        }

    async def has_watch_errors():
        scrape = await port.scrape()
        return scrape("reconcilekit_watch_errors_total", kind="Gadget") and scrape

    await client.create(gadget(namespace))
    await join("near")
    await join("far-away", server=proxy.url)
    async with running(operator(Noting())):
        await reach(port, **{"near": "ready", "far-away": "ready"})
        well = await port.scrape()
        proxy.refuse()
        await reach(port, **{"near": "ready", "far-away": "down"})
        outage = await eventually(has_watch_errors)
        await client.delete(Secret, "far-away", namespace=namespace)
        await reach(port, near="ready")

        async def has_let_go():
            scrape = await port.scrape()
            return scrape("reconcilekit_cache_objects", kind="Gadget") == 1 and scrape

        after = await eventually(has_let_go)

    assert well("reconcilekit_cache_objects", kind="Gadget") == 2
    assert well("reconcilekit_cache_objects", kind="Secret") == 2
    assert well("reconcilekit_watches", kind="Gadget", state="up") == 2
    assert well("reconcilekit_lists_total", kind="Gadget") == 2
    assert well("rest_client_requests_total", host="(fleet)", code="200") >= 4
    assert (well("reconcilekit_clusters", state="ready"), unavailable(well)) == (2, {})
    assert outage("reconcilekit_watches", state="down") == 0
    assert outage("reconcilekit_clusters", state="down") == 1
    assert unavailable(outage) == {("far-away", "down"): 1}
    assert after("reconcilekit_clusters") == 1
    assert "far-away" not in repr(after)
    now = counters(after)
    assert [series for series, value in counters(outage).items() if now[series] < value] == []


async def test_only_the_members_that_have_been_unavailable_longest_are_named(
    client, control_plane, namespace, operator, port
):
    async def refuse(names):
        for name in names:
            argo = argo_cd_secret(namespace, name, control_plane, config="{")
            await client.create(argo | {"metadata": argo["metadata"] | {"name": name[:9]}})

        async def are_known():
            return (await states_at(port)).keys() >= set(names)

        await eventually(are_known)

    first = [f"old-{number}" for number in range(19)]
    async with running(operator(Noting())):
        await refuse([*first, "z" * 253])
        await refuse(["a", "b"])
        found = unavailable(await port.scrape())
    named = {(name, "refused"): 1 for name in (*first, "z" * 128)}
    assert found == named | {("(other)", "refused"): 2}


async def test_a_shard_group_is_seen_whole(
    client, control_plane, namespace, operator, port, join, why, cli
):
    names, ports = ["m1", "m2", "m3", "m4"], [port, Port()]
    assert len({slot_of(name, 64) for name in names}) == 4
    await client.create(gadget(namespace))
    for name in names:
        await join(name, labels={"id": name})
    sharding = rk.Sharding(group="fleet", by=rk.by_cluster, slots=64)
    common = {"sharding": sharding, "lease_namespace": namespace, "lease_duration": 3}
    where = "shards", "--kubeconfig", str(control_plane.kubeconfig), "-n", namespace

    async def shared_out():
        views = [await states_at(one) for one in ports]
        halves = ["on another replica"] * 2 + ["ready"] * 2
        is_even = all(sorted(view.values()) == halves for view in views)
        return is_even and {name: f"pod-{int(views[1][name] == 'ready')}" for name in names}

    async with background_tasks() as tasks:
        for number, one in enumerate(ports):
            manager = operator(Noting(), http=one.address, identity=f"pod-{number}", **common)
            tasks.start_soon(manager.serve)
            await manager.wait_ready()
        holders = await eventually(shared_out)
        theirs = min(name for name in names if holders[name] == "pod-1")
        assert "on another replica: pod-1" in await why("one", theirs, "on another replica")
        assert "cannot see into: 2" in await why("one", "", "in several clusters")

        first, second = (("--http", one.address) for one in ports)
        alone = await cli("clusters", *first)
        assert [theirs, "on", "another", "replica", "pod-1"] in rows_of(alone)
        assert alone.endswith("add an --http for each of: pod-1\n")
        nobody = Port().address
        *rows, error = rows_of(await cli("clusters", *first, "--http", nobody, *second))[1:]
        assert [row[:3] for row in rows] == [[name, "ready", holders[name]] for name in names]
        assert " ".join(error).startswith(f"Error: No operator answers at {nobody}")

        assert "add --fleet-namespace or --cluster" in await cli(*where)
        expected = {name: [name, str(slot_of(name, 64)), holders[name]] for name in names}
        for flag in ("--cluster", "--key"):
            assert rows_of(await cli(*where, flag, theirs))[-1] == expected[theirs]
        whole = *where, "--fleet-namespace", namespace
        rows = rows_of(await cli(*whole))
        assert [row[4] for row in rows[1:4]] == ["CLUSTERS", "2", "2"]
        assert rows[-4:] == sorted(expected.values(), key=lambda row: row[2])
        [group] = json.loads(await cli(*whole, "--fleet-selector", f"id={theirs}", "--json"))
        assert [member["clusters"] for member in group["members"]] == [[], [theirs]]


def test_a_member_that_replicas_share_is_as_bad_as_the_worst_sees_it(capsys):
    def view(replica, state, lease="web", **more):
        facts = {"name": "far", "origin": "Secret a/far", "labels": {}, "objects": 7, **more}
        clusters = [ClusterReport(replica=replica, state=state, **facts)]
        return FleetReport(replicas=[replica], lease=lease, clusters=clusters)

    down = view("b", "down", parked=2, last_error="No route.")
    print_fleet(merged([view("a", "ready"), down, down, view("c", "down", parked=1)]))
    assert rows_of(capsys.readouterr().out)[1:] == [["far", "down", "b", "7", "3", "No", "route."]]
    with pytest.raises(rk.SetupError, match="shard groups: other, web"):
        merged([down, view("a", "ready", lease="other")])


WITHOUT_A_FLEET = """
import sys, aiohttp, anyio, reconcilekit as rk, reconcilekit.cli.commands

class Idle(rk.Reconciler[rk.Untyped.of("v1", "ConfigMap")]):
    async def reconcile(self, obj, ctx): ...

async def main(kubeconfig, namespace, address):
    manager = rk.Manager(kubeconfig=kubeconfig, namespaces=[namespace], http=address)
    manager.add(Idle())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await manager.wait_ready()
        for path in "metrics", "debug/top", "debug/why?kind=configmap&name=a", "debug/clusters":
            async with aiohttp.request("GET", f"http://{address}/{path}") as reply:
                print(await reply.text())
        manager.stop()
    print(*(name for name in sorted(sys.modules) if "fleet" in name or "debug.members" in name))

anyio.run(main, *sys.argv[1:])
"""


def test_an_operator_without_a_fleet_pays_nothing(control_plane, namespace):
    command = [sys.executable, "-c", WITHOUT_A_FLEET, control_plane.kubeconfig, namespace]
    text = subprocess.check_output([*command, Port().address], text=True)
    *_, clusters, modules = text.splitlines()
    assert modules == "reconcilekit.runtime.fleet reconcilekit.runtime.fleet.base"
    assert clusters.startswith("This operator has no fleet.")
    assert "reconcilekit_watches" in text
    assert not any(word in text for word in ("reconcilekit_cluster", "_parked_", "(fleet)"))
