"""Running replicas outlive whatever happens to their Leases, and write them with the right verb."""

import json
import time

import pytest
from kubernetes_asyncio.client import V1Lease

import reconcilekit as rk
from reconcilekit.coordination.leases import CompareAndSwap, Create, Edit, Failure, Get
from reconcilekit.coordination.transport import LEASES, STATE_ANNOTATION, Transport
from tests.support.gadgets import Noting, gadget
from tests.support.rbac import READ, grant, kubeconfig_of, rule
from tests.support.replicas import has_passed, replicas_of
from tests.support.waiting import eventually


def lease(namespace, name, **spec):
    head = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    return head | {"metadata": {"name": name, "namespace": namespace}, "spec": spec}


def transport_of(client, namespace):
    return Transport(client._rest, namespace, name="gadgets", is_group=False, timeout=30)


@pytest.fixture
def replicas(new_manager, namespace):
    def start(**options):
        return replicas_of(new_manager, lease_namespace=namespace, lease_duration=2, **options)

    return start


@pytest.mark.parametrize("is_group", [False, True])
async def test_refusals_do_not_end_a_replica_that_holds_nothing(
    client, namespace, replicas, proxy, is_group
):
    await client.create(
        lease(namespace, "gadgets", holderIdentity="another", leaseDurationSeconds=600)
    )
    sharded = {"sharding": rk.Sharding(group="gadgets", slots=1)}
    async with replicas(**sharded if is_group else {"leader_election": "gadgets"}) as group:
        if is_group:
            holder = await group.start(Noting())
            await eventually(lambda: holder.slots)
        idle = await group.start(Noting(), kubeconfig=proxy.kubeconfig)
        for status in (401, 403, 404, 422, 200):
            fault = proxy.answer(status, path="/leases")
            proxy.cut_watches(path="/leases")
            await eventually(lambda fault=fault: fault.hits > 2)
            fault.release()
            await eventually(lambda: idle.is_ready and proxy.open_watches(path="/leases"))


async def test_a_malformed_lease_in_the_watch_does_not_end_the_leader(
    client, namespace, replicas, proxy
):
    await client.create(lease(namespace, "gadgets"))
    odd = {"metadata": {"name": "gadgets", "uid": "u", "resourceVersion": "soon"}}
    async with replicas(leader_election="gadgets") as group:
        leader = await group.start(Noting(), kubeconfig=proxy.kubeconfig)
        event = json.dumps({"type": "MODIFIED", "object": odd}).encode()
        proxy.end_watches(path="/leases", last_bytes=event + b"\n")
        await eventually(lambda: len(proxy.seen(path="/leases", watch=True)) > 1 and leader.slots)


@pytest.mark.parametrize("note", ["garbage", '{"v":1,"x":' + "[" * 50_000], ids=["text", "deep"])
async def test_a_spoilt_table_idles_a_running_replica_until_it_is_deleted(
    client, namespace, replicas, capsys, note
):
    table = lease(namespace, "gadgets.shards")
    async with replicas(sharding=rk.Sharding(group="gadgets", slots=2)) as group:
        member = await group.start(Noting())
        await eventually(lambda: member.slots)
        await client.patch(table, {"metadata": {"annotations": {STATE_ANNOTATION: note}}})
        await eventually(lambda: not member.slots and not member.is_ready)
        await eventually(lambda: "does not hold a shard table" in capsys.readouterr().err)
        await client.delete(table)
        await eventually(lambda: member.slots and member.is_ready)


async def test_a_lease_whose_transitions_are_at_their_limit_can_be_won(client, namespace, replicas):
    await client.create(lease(namespace, "gadgets", leaseTransitions=2**31 - 1))
    async with replicas(leader_election="gadgets") as group:
        leader = await group.start(Noting())
        await eventually(lambda: leader.slots, timeout=10)


async def test_a_standby_outlives_the_namespace_of_its_lease(
    client, control_plane, new_manager, capsys
):
    home = control_plane.create_namespace()
    await client.create(lease(home, "gadgets", holderIdentity="another", leaseDurationSeconds=600))
    options = {"leader_election": "gadgets", "lease_namespace": home, "lease_duration": 2}
    async with replicas_of(new_manager, **options) as group:
        standby = await group.start(Noting())
        await client.delete({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": home}})
        await eventually(lambda: "Cannot read or write the Leases" in capsys.readouterr().err)
        await standby.stop()


async def test_an_update_keeps_what_others_wrote_and_brings_nothing_back(client, namespace, proxy):
    owner = await client.create(lease(namespace, "owner"))
    theirs = lease(namespace, "gadgets", acquireTime="2020-01-01T00:00:00.000000Z")
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    theirs["metadata"] |= {"labels": {"a": "b"}, "annotations": {"c": "d"}}
    theirs["metadata"] |= {"ownerReferences": [reference]}
    await client.create(theirs)
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as proxied:
        transport = transport_of(proxied, namespace)
        _, [listed] = await transport._list()
        seen = await transport.send(
            CompareAndSwap(listed, Edit(holder="us", annotation="ours", renew=True))
        )
        stored = json.loads(seen.stored)
        assert stored["metadata"]["labels"] == {"a": "b"}
        assert stored["metadata"]["annotations"] == {"c": "d", STATE_ANNOTATION: "ours"}
        assert stored["metadata"]["ownerReferences"] == [reference]
        assert stored["spec"]["acquireTime"] == theirs["spec"]["acquireTime"]

        await client.delete(theirs)
        assert isinstance(await transport.send(CompareAndSwap(seen, Edit(renew=True))), Failure)
        assert await transport.send(Get("gadgets")) is Failure.ABSENT
    assert (len(proxy.seen(method="PUT")), len(proxy.seen(method="PATCH"))) == (2, 0)


async def test_a_role_without_update_costs_one_refusal_and_no_renewal(
    client, control_plane, namespace, replicas, proxy, capsys
):
    account = namespace, "released"
    rules = [
        rule("coordination.k8s.io", "leases", [*READ, "create", "patch"]),
        rule("runtime.example.com", "gadgets gadgets/status", [*READ, "patch"]),
    ]
    await grant(client, account, rules, namespace=namespace)
    await client.create(lease(namespace, "gadgets"))
    await client.create(gadget(namespace))
    config = proxy.config(**{"as": "system:serviceaccount:{}:{}".format(*account)})
    async with replicas(leader_election="gadgets") as group:
        leader = await group.start(Noting(), kubeconfig=config)
        await eventually(lambda: leader.reconciler.passes)
        await has_passed(2, since=time.monotonic())
        await eventually(lambda: len(proxy.seen(method="PATCH", path="/leases")) > 3)
        await leader.stop()
    assert len(proxy.seen(method="PUT", path="/leases")) == 1
    assert not (await client.get(V1Lease, "gadgets", namespace=namespace)).spec.holder_identity
    assert '"error"' not in capsys.readouterr().err


async def test_a_passing_refusal_does_not_turn_updates_into_patches(client, namespace, proxy):
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as proxied:
        transport = transport_of(proxied, namespace)
        renewal = CompareAndSwap(await transport.send(Create("gadgets", Edit())), Edit(renew=True))
        proxy.answer(403, times=2)
        with pytest.raises(rk.Forbidden):
            await transport.send(renewal)
        await transport.send(renewal)
    assert [one.method for one in proxy.seen(path="/leases/")] == ["PUT", "PATCH", "PUT"]


@pytest.mark.parametrize("home", ["kube-system", "default"])
async def test_renewals_get_the_priority_of_leader_election(client, control_plane, namespace, home):
    async def dispatched():
        metrics = (await client._rest.connection.request("GET", "/metrics", accept="*/*")).decode()
        name = "apiserver_flowcontrol_dispatched_requests_total"
        wanted = f'{name}{{flow_schema="{schema}",priority_level="leader-election"}}'
        return sum(int(one.split()[1]) for one in metrics.splitlines() if one.startswith(wanted))

    account, schema = (home, namespace), "system-leader-election"
    rules = [rule(LEASES.group, "leases", ["get", "create", "update", "patch"])]
    await grant(client, account, rules, namespace=home)
    async with rk.Client.connect(kubeconfig=kubeconfig_of(control_plane, account)) as own:
        transport = transport_of(own, home)
        seen = await transport.send(Create(namespace, Edit(holder="us")))
        if home != "kube-system":
            schema = namespace
            await client.create(flow_schema(account))
            await eventually(lambda: _after(transport.send(Get(namespace)), dispatched))
        before = await dispatched()
        for _ in range(5):
            seen = await transport.send(CompareAndSwap(seen, Edit(renew=True)))
        assert await dispatched() - before == 5


async def _after(request, check):
    await request
    return await check()


def flow_schema(account):
    """As docs/scaling.md describes it."""
    home, name = account
    subject = {"kind": "ServiceAccount", "serviceAccount": {"namespace": home, "name": name}}
    leases = rule(LEASES.group, "leases", ["get", "create", "update", "patch"])
    return {
        "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
        "kind": "FlowSchema",
        "metadata": {"name": name},
        "spec": {
            "priorityLevelConfiguration": {"name": "leader-election"},
            "matchingPrecedence": 200,
            "rules": [{"subjects": [subject], "resourceRules": [leases | {"namespaces": [home]}]}],
        },
    }
