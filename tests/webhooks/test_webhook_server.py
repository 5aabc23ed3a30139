"""The webhook server itself: bad requests, metrics, its probe, its start and its end."""

import asyncio
import base64
import contextlib
import json
import ssl
import time

import aiohttp
import anyio
import attrs
import pytest

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime import serving
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.webhooks import server
from reconcilekit.testing.certificates import Authority
from tests.support.gadgets import Gadget, Noting, config_map, gadget, running
from tests.support.looking import Port
from tests.support.reviews import GROUP, Vault, allow, manager_with, vault, webhook
from tests.support.waiting import eventually

ConfigMap = rk.Untyped.of("v1", "ConfigMap")
JSON = {"Content-Type": "application/json"}


def review(name="one", **changes):
    request = {
        "uid": "1",
        "kind": {"group": GROUP, "version": "v1", "kind": "Vault"},
        "operation": "CREATE",
        "object": vault(name),
    }
    envelope = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
    return json.dumps(envelope | {"request": request | changes}).encode()


class Site:
    """Makes a Manager on loopback ports, and calls it as the API server would."""

    def __init__(self, folder, **options):
        authority = Authority()
        for name, pem in zip(("tls.crt", "tls.key"), authority.issue_server(), strict=True):
            (folder / name).write_text(pem)
        self.trust = ssl.create_default_context(cadata=authority.certificate)
        self.http, self.address = Port(), Port().address
        self.options = options | {
            "http": self.http.address,
            "webhook_address": self.address,
            "webhook_cert_dir": folder,
        }

    def manager(self, *webhooks, **options):
        return manager_with(*webhooks, **self.options | options)

    async def post(self, body, *, path="/validate-vault", headers=JSON):
        async with (
            aiohttp.ClientSession() as session,
            session.post(
                f"https://{self.address}{path}", data=body, headers=headers, ssl=self.trust
            ) as reply,
        ):
            return reply.status, await reply.text(), reply.headers.get("Connection")

    async def response(self, body, **options):
        return json.loads((await self.post(body, **options))[1])["response"]

    @contextlib.asynccontextmanager
    async def connection(self, *, tls=True):
        host, port = self.address.split(":")
        reader, writer = await asyncio.open_connection(host, port, ssl=self.trust if tls else None)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def is_ready(self):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            return (await self.http.get("/readyz/webhooks"))[0] == 200


@pytest.fixture(scope="module", autouse=True)
def _kinds(control_plane):
    anyio.run(control_plane.install, Vault, Gadget)


@pytest.fixture
def site(tmp_path, control_plane, namespace):
    return Site(tmp_path, kubeconfig=control_plane.kubeconfig, namespaces=[namespace])


async def test_a_malformed_review_is_refused_and_reaches_no_handler(site):
    seen = []

    async def validate(obj, request):
        seen.append(obj.metadata.name)

    deep = review(object="here").replace(b'"here"', b'{"a":' * 100_000 + b"1" + b"}" * 100_000)
    bodies = [
        *(b"", b"{", b"[]", b"null", b"\xff\xfe", review()[:-5], deep),
        review().replace(b"k8s.io/v1", b"k8s.io/v1beta1"),
        *(review(uid=None), review(operation="CONNECT"), review(operation="UPDATE")),
        *(review(object=None), review(object=[]), review(kind={"version": "v1", "kind": "Pod"})),
    ]
    async with running(site.manager(webhook(validate=validate))):
        assert [(await site.post(body))[0] for body in bodies] == [400] * len(bodies)
        assert "reviews only Vault" in (await site.post(bodies[-1]))[1]
        assert (await site.post(review(), headers={"Content-Type": "text/plain"}))[0] == 415
        assert (await site.post(b"", headers=JSON | {"Content-Encoding": "gzip"}))[0] == 415
        assert (await site.post(review(), path="/validate-other"))[0] == 404
        assert await site.response(review()) == {"allowed": True, "uid": "1"}
    assert seen == ["one"]


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_an_oversized_review_is_refused_before_its_end(site, is_chunked):
    size = server.MOST_BYTES + 1
    head = b"POST /validate-vault HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (size, b" " * size)
    async with (
        running(site.manager(webhook(validate=allow))),
        site.connection() as (reader, writer),
    ):
        writer.write(head + (chunked if is_chunked else b"Content-Length: %d\r\n\r\n" % size))
        assert b" 413 " in await reader.readline()


async def test_the_patch_holds_only_what_changed(site):
    async def mutate(obj, request):
        if obj.metadata.name == "one":
            obj.spec.region = "eu"

    async with running(site.manager(webhook(mutate=mutate))):
        sent = vault(retention={}, unknown={"a": None})
        changed = await site.response(review(object=sent), path="/mutate-vault")
        assert json.loads(base64.b64decode(changed["patch"])) == [
            {"op": "add", "path": "/spec/region", "value": "eu"}
        ]
        assert "patch" not in await site.response(review("two"), path="/mutate-vault")


async def test_metrics_count_each_end_and_a_hang_holds_up_no_other_review(site):
    async def validate(obj, request):
        if obj.metadata.name == "hangs":
            await anyio.sleep_forever()
        if obj.metadata.name != "one":
            raise rk.Denied("no") if obj.metadata.name == "denied" else KeyError

    async def in_flight():
        return (await site.http.scrape())("controller_runtime_webhook_requests_in_flight")

    async with running(site.manager(webhook(validate=validate, timeout=30))):
        abandoned = asyncio.create_task(site.post(review("hangs")))
        await eventually(in_flight)
        for body in (review(), review("denied"), review("raises"), b""):
            await site.post(body)
        late = await site.response(review("hangs"), path="/validate-vault?timeout=1s")
        assert "took more than 0.75 s" in late["status"]["message"]
        assert await in_flight() == 1
        abandoned.cancel()

        async def is_idle():
            return await in_flight() == 0

        await eventually(is_idle)
        metric, path = await site.http.scrape(), {"webhook": "/validate-vault"}
    requests = "controller_runtime_webhook_requests_total"
    assert [metric(requests, **path, code=code) for code in ("200", "400", "500")] == [4, 1, 1]
    assert metric("controller_runtime_webhook_latency_seconds_count", **path) == 6
    assert metric("controller_runtime_webhook_panics_total") == 1
    for result in ("allowed", "denied", "error", "timeout"):
        assert metric("reconcilekit_webhook_reviews_total", **path, result=result) == 1


async def test_it_is_ready_and_reads_live_before_its_caches_fill(site, client, namespace, proxy):
    async def validate(obj, request):
        one = await request.client.get(ConfigMap, "one")
        request.warn(one["data"]["text"])

    await client.create(config_map(namespace, text="read"))
    made = webhook(validate=validate, caches=(ConfigMap,))
    manager = site.manager(made, kubeconfig=proxy.kubeconfig, shutdown_grace=0)
    first_list = proxy.hold_reply(path="/configmaps", times=1)
    async with background_tasks() as tasks:
        tasks.start_soon(manager.serve)
        await eventually(lambda: first_list.hits)
        assert await site.is_ready()
        assert (await site.http.get("/readyz"))[0] == 503
        assert (await site.response(review(namespace=namespace)))["warnings"] == ["read"]


@pytest.mark.parametrize("mode", ["leader_election", "sharding"])
async def test_every_replica_serves(site, tmp_path_factory, namespace, mode):
    other = Site(tmp_path_factory.mktemp("other"), **site.options)
    value = "webhooks" if mode == "leader_election" else rk.Sharding(group="webhooks")
    options = {mode: value, "lease_namespace": namespace, "shutdown_grace": 1}
    first = site.manager(webhook(validate=allow), identity="first", **options)
    second = other.manager(webhook(validate=allow), identity="second", **options)
    first.add(Noting())
    second.add(Noting())
    async with running(first), running(second):
        assert (await site.response(review()))["allowed"]
        assert (await other.response(review()))["allowed"]


async def test_at_a_stop_it_turns_unready_drains_and_finishes_what_it_began(site, monkeypatch):
    monkeypatch.setattr(server, "DRAIN_SECONDS", 1.5)
    began, may_end = anyio.Event(), anyio.Event()

    async def validate(obj, request):
        if obj.metadata.name == "slow":
            began.set()
            await may_end.wait()

    async def is_closed():
        try:
            await site.post(review())
        except aiohttp.ClientConnectionError:
            return True

    manager = site.manager(webhook(validate=validate, timeout=30))
    serving_task = asyncio.create_task(manager.serve())
    await manager.wait_ready()
    assert await site.is_ready()
    assert (await site.post(review()))[2] is None
    slow = asyncio.create_task(site.response(review("slow")))
    await began.wait()
    async with site.connection():  # An idle one must not hold up the end.
        manager.stop()
        assert not await site.is_ready()
        assert (await site.post(review()))[::2] == (200, "close")
        await eventually(is_closed, every=0.05)
        assert time.monotonic() >= runtime_of(manager).stopped_at + server.DRAIN_SECONDS
        assert not serving_task.done()
        may_end.set()
        assert (await slow)["allowed"]
        await serving_task


async def test_a_review_waits_for_few_steps_of_computing_passes(site, client, namespace):
    async def compute(obj, ctx):
        time.sleep(0.02)
        return rk.Requeue()

    for number in range(32):
        await client.create(gadget(namespace, f"old-{number}"))
    manager, reconciler = site.manager(webhook(validate=allow)), Noting(compute)
    manager.add(reconciler)
    body, waited = review(), []
    head = b"POST /validate-vault HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    async with running(manager), site.connection() as (reader, writer):
        await eventually(lambda: len(reconciler.passes) > 32)
        for _ in range(5):
            before = len(reconciler.passes)
            writer.write(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            assert b'"allowed":true' in await reader.readuntil(b"}}")
            waited.append(len(reconciler.passes) - before)
    # Without turns, each of a review's several turns of the loop would wait for 15 passes.
    assert sorted(waited)[2] < 8


async def test_idle_connections_make_room_and_a_silent_one_is_dropped(site, monkeypatch):
    def limited(context):
        return attrs.evolve(serving.Tls(context), most_connections=2, handshake_seconds=1)

    monkeypatch.setattr(server, "Tls", limited)

    async def is_dropped(reader):
        with contextlib.suppress(ConnectionResetError):
            return await reader.read() == b""
        return True

    async with (
        running(site.manager(webhook(validate=allow))),
        site.connection() as (oldest, _),
        site.connection(tls=False) as (silent, _),
    ):
        assert (await site.response(review()))["allowed"]
        assert await is_dropped(oldest)
        assert await is_dropped(silent)


async def test_a_taken_port_or_no_certificate_is_named(site):
    async with running(site.manager(webhook(validate=allow))):
        with pytest.raises(rk.SetupError, match=r"Cannot listen on 127.* with --webhook-address"):
            await site.manager(webhook(validate=allow), http=None).serve()
    with pytest.raises(rk.SetupError, match="Webhooks need a certificate"):
        await site.manager(webhook(validate=allow), webhook_cert_dir=None).serve()
