"""An apply is sent only if it would change something, and always then."""

import base64
import copy
import json
import os
import random

import pytest
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from reconcilekit.api.write import APPLY_PATCH
from reconcilekit.runtime.manager import runtime_of
from tests.support.children import LABELS, child, workload
from tests.support.gadgets import QUICK_RETRIES, Noting, config_map, gadget

OWNS = (
    k8s.V1ConfigMap,
    k8s.V1Secret,
    k8s.V1Service,
    k8s.V1Deployment,
    k8s.V1StatefulSet,
    k8s.V1NetworkPolicy,
)


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def limits(**values):
    return {"limits": values}


CLAIM = {
    "metadata": {"name": "data"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1024Mi"}}},
}
FROM_FIELD = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
AS_SENT = {
    "quantities": workload(
        resources=limits(cpu="0.5", memory="1024Mi"), ports=[{"containerPort": 80}]
    ),
    "numbers": workload(
        resources=limits(cpu=2),
        pod={"volumes": [{"name": "a", "emptyDir": {"sizeLimit": "2000M"}}]},
    ),
    "empties": workload(args=[], env=env(EMPTY=""), pod={"volumes": [], "nodeSelector": {}}),
    "none": workload(spec={"replicas": None}),
    "service": child("v1", "Service", spec={"selector": LABELS, "ports": [{"port": 80}]}),
    "secret": child("v1", "Secret", stringData={"a": "b"}),
    "namesake of a Secret's field": child("v1", "ConfigMap", data={"stringData": "a"}),
    "no data": child("v1", "ConfigMap", data={}),
    "finalizers": child(
        "v1", "ConfigMap", metadata={"name": "child", "finalizers": ["a.b/c", "a.b/a"]}
    ),
    "policy": child(
        "networking.k8s.io/v1", "NetworkPolicy", spec={"podSelector": {}, "ingress": []}
    ),
}
REWRITTEN = {
    "default in an atomic value": workload(env=[FROM_FIELD]),
    "claims": workload("StatefulSet", spec={"serviceName": "web", "volumeClaimTemplates": [CLAIM]}),
    "rounded": workload(resources=limits(cpu="0.0001")),
}


def applier(documents, **declared):
    async def act(obj, ctx):
        for document in documents:
            await ctx.apply(document)

    return Noting(act, **{"owns": OWNS} | declared)


async def one_more_pass(reconciler, manager, namespace):
    reconciler.enqueue(rk.Key(namespace, "one"))
    await manager.wait_settled()
    assert not manager.failures()


def applies(manager, result):
    labels = {"controller": "gadget", "result": result}
    return manager.registry.get_sample_value("reconcilekit_applies_total", labels)


@pytest.mark.parametrize("name", [*AS_SENT, *REWRITTEN])
async def test_a_child_comes_to_rest(client, namespace, operate, proxy, name):
    reconciler, sent = applier([(AS_SENT | REWRITTEN)[name]]), []
    await client.create(gadget(namespace))
    for _ in ("first run", "restart"):
        proxy.requests.clear()
        async with operate(reconciler, through=proxy) as manager:
            await manager.wait_settled()
            await one_more_pass(reconciler, manager, namespace)
        sent.append(len(proxy.seen(path="/child")))
        assert applies(manager, "sent") == sent[-1]
        assert applies(manager, "skipped") >= 1

    assert sent == [1, int(name in REWRITTEN)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (workload(env=env(A="0.5")), workload(env=env(A="500m"))),
        (workload(env=env(A="1", B="2")), workload(env=env(B="2", A="1"))),
        (workload(env=env(A="1")), workload(env=env(A=""))),
        (workload(args=["a", "b"]), workload(args=["a"])),
        (workload(spec={"replicas": 3}), workload()),
        (workload(spec={"replicas": 1}), workload(spec={"replicas": 0})),
        (
            workload(ports=[{"containerPort": 53, "protocol": "UDP"}]),
            workload(ports=[{"containerPort": 53}]),
        ),
        (
            child("v1", "ConfigMap", data={"limits": "1"}),
            child("v1", "ConfigMap", data={"limits": "1.0"}),
        ),
    ],
)
async def test_the_least_change_is_sent(client, namespace, operate, before, after):
    await client.create(gadget(namespace))
    async with operate(reconciler := applier(documents := [before])) as manager:
        await manager.wait_settled()
        documents[:] = [after]
        await one_more_pass(reconciler, manager, namespace)
    assert applies(manager, "sent") == 2


async def test_a_skipped_apply_returns_the_stored_child(client, namespace, operate):
    seen = []

    async def act(obj, ctx):
        seen.append((await ctx.apply(workload()))["status"])

    await client.create(gadget(namespace))
    async with operate(Noting(act, owns=OWNS)) as manager:
        await manager.wait_settled()
        stored = await client.get(k8s.V1Deployment, "child", namespace=namespace)
        await client.patch_status(stored, {"replicas": 1})
        await client.patch(stored, {"metadata": {"labels": {"added": "by-others"}}})
        await manager.wait_settled()

    assert (seen[-1], applies(manager, "sent")) == ({"replicas": 1}, 1)


@pytest.mark.parametrize(
    "owns",
    [
        (),
        (rk.Watch(k8s.V1ConfigMap, selector="a"),),
    ],
)
async def test_what_the_cache_cannot_show_is_sent(client, namespace, operate, owns, capsys):
    reconciler = applier([config_map(namespace, a="b")], owns=owns)
    await client.create(gadget(namespace))
    async with operate(reconciler) as manager:
        await manager.wait_settled()
        await one_more_pass(reconciler, manager, namespace)

    assert (applies(manager, "sent"), applies(manager, "skipped")) == (len(reconciler.passes), 0)
    assert capsys.readouterr().err.count("is not in `owns`") == (not owns)


async def test_a_child_that_is_watched_by_its_metadata_rests_and_is_repaired(
    client, namespace, operate
):
    owns = (rk.Watch(k8s.V1ConfigMap, metadata_only=True),)
    await client.create(gadget(namespace))
    async with operate(
        reconciler := applier([config_map(namespace, "a", a="b")], owns=owns)
    ) as manager:
        await manager.wait_settled()
        await one_more_pass(reconciler, manager, namespace)
        assert applies(manager, "sent") == 1
        await client.patch(k8s.V1ConfigMap, "a", {"data": {"a": "drift"}}, namespace=namespace)
        await manager.wait_settled()
    assert (await client.get(k8s.V1ConfigMap, "a", namespace=namespace)).data == {"a": "b"}


async def test_nothing_is_remembered_of_a_child_that_has_gone(client, namespace, operate):
    await client.create(gadget(namespace))
    async with operate(applier(documents := [REWRITTEN["rounded"]])) as manager:
        await manager.wait_settled()
        remembered = runtime_of(manager).controllers[0].home.deps.rewritten
        assert len(remembered) == 1
        documents.clear()
        await client.delete(k8s.V1Deployment, "child", namespace=namespace)
        await manager.wait_settled()
        assert not remembered


def children_for(size):
    rng = random.Random(size)

    def some(*items):
        return rng.sample(items, rng.randint(0, len(items)))

    resources = limits(cpu=rng.choice(["0.5", "500m", 1, "0.0001"]), memory="1024Mi")
    variables = some(*env(A=rng.choice(["0.5", "500m"]), B="", C="c"), FROM_FIELD)
    ports = [{"name": f"p{port}", "port": port} for port in [80, *some(81, 82)]]
    return [
        child("v1", "ConfigMap", data=dict(some(("a", "1"), ("b", rng.choice("12"))))),
        child("v1", "Secret", stringData=dict(some(("a", "1"), ("b", "2")))),
        child(
            "v1", "Service", spec={"selector": dict(some(("a", "1"), ("b", "2"))), "ports": ports}
        ),
        workload(
            resources=resources,
            env=variables,
            args=some("x", "y"),
            spec=some(("replicas", rng.randint(0, 2))),
        ),
    ]


def places_in(value, path=()):
    """The path of every field and item below `value`."""
    steps = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for step in steps:
        yield (*path, step)
        yield from places_in(value[step], (*path, step))


def vandalised(stored, rng):
    """The object with one thing changed, removed, added or reordered, which may be invalid."""
    stored = copy.deepcopy(stored)
    editable = {name: stored[name] for name in ("data", "spec") if name in stored}
    *path, last = rng.choice([*places_in(editable), ("metadata", "ownerReferences")])
    holder = stored
    for step in path:
        holder = holder[step]
    value = holder[last]
    if rng.random() < 0.3:
        del holder[last]
    elif isinstance(value, list):
        holder[last] = [*reversed(value), *(["z"] if last == "args" else [])]
    elif isinstance(value, dict):
        value["z"] = "1" if last in ("limits", "selector", "labels") else "MQ=="
    else:
        holder[last] = value + 1 if isinstance(value, int) else rng.choice(["2", "Mg==", ""])
    return stored


class World:
    """One owner and its children, and all that can happen to them."""

    def __init__(self, client, owner, seed):
        self.client, self.owner, self.rng, self.size = client, owner, random.Random(seed), 1

    async def request(self, method, document, body=None, **params):
        rest = self.client._rest
        kind = await rest.discovery.resolve(document["apiVersion"], document["kind"])
        reply = await rest.connection.request(
            method,
            kind.path(self.owner.metadata.namespace, "child"),
            params=params,
            body=body and json.dumps(body).encode(),
            content_type=APPLY_PATCH if method == "PATCH" else None,
        )
        return json.loads(reply)

    async def apply(self, document, **params):
        """As an operator that always sends would."""
        reference = {"apiVersion": "runtime.example.com/v1", "kind": "Gadget", "name": "one"}
        reference |= {
            "uid": self.owner.metadata.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }
        body = {**document, "metadata": {"name": "child", "ownerReferences": [reference]}}
        if texts := body.pop("stringData", None):
            body["data"] = {
                name: base64.b64encode(text.encode()).decode() for name, text in texts.items()
            }
        return await self.request(
            "PATCH", document, body, fieldManager="gadget", force="true", **params
        )

    async def disturb(self):
        rng = self.rng
        at, what = (
            rng.randrange(4),
            rng.choice(["spec", "edit", "edit", "edit", "delete", "twin", "wipe"]),
        )
        document = children_for(self.size)[at]
        if what == "spec":
            self.size = rng.randrange(1000)
            await self.client.patch(self.owner, {"spec": {"size": self.size}})
        elif what == "delete":
            await self.request("DELETE", document)
        elif what == "twin":  # Another replica, under our own name.
            await self.apply(children_for(rng.randrange(1000))[at])
        else:
            stored = await self.request("GET", document)
            if what == "wipe":
                stored["metadata"]["managedFields"] = [{}]
            edited = stored if what == "wipe" else vandalised(stored, rng)
            await self.request(
                "PUT", document, edited, fieldManager=rng.choice(["gadget", "other"])
            )

    async def try_to_disturb(self):
        """Returns whether the server took it."""
        try:
            await self.disturb()
        except rk.ApiError as error:
            if error.status not in (400, 404, 409, 422):
                raise
            return False
        return True

    async def check(self, manager):
        await manager.wait_settled()
        for document in children_for(self.size):
            try:
                sent = await self.apply(document, dryRun="All")
            except rk.Invalid:
                # Somebody's edit clashes with ours, so the operator must be saying so too.
                assert manager.failures()
                await self.request("DELETE", document)
                await self.check(manager)
                return
            if not manager.failures():
                assert content(await self.request("GET", document)) == content(sent)
        assert not manager.failures()


def content(stored):
    """Without versions and times, which move for some applies that change nothing."""
    managed = stored["metadata"].get("managedFields", ())
    ours = [
        one["fieldsV1"]
        for one in managed
        if (one["manager"], one["operation"]) == ("gadget", "Apply")
    ]
    metadata = {name: stored["metadata"].get(name) for name in ("labels", "ownerReferences")}
    return {**stored, "metadata": metadata}, ours


@pytest.mark.parametrize("seed", range(30 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 3))
async def test_children_equal_what_always_sending_would_make(client, namespace, operate, seed):
    async def act(obj, ctx):
        for document in children_for(obj.spec.size):
            await ctx.apply(document)

    world, skipped, disturbances = World(client, await client.create(gadget(namespace)), seed), 0, 0
    for _ in range(4):
        async with operate(Noting(act, owns=OWNS[:4]), backoff=QUICK_RETRIES) as manager:
            await world.check(manager)
            for _ in range(12):
                disturbances += await world.try_to_disturb()
                await world.check(manager)
        skipped += applies(manager, "skipped")
        for _ in range(3):
            await world.try_to_disturb()
    assert skipped > 100
    assert disturbances > 20
