"""The real exporter sends to a receiver on loopback."""

import base64
import json
import textwrap

import anyio
import pytest
from kubernetes_asyncio.client import CoreV1Api, V1ConfigMap, V1ObjectMeta, V1Secret
from opentelemetry import trace

import reconcilekit as rk
from reconcilekit.runtime.tracing import passes
from reconcilekit.runtime.tracing.headers import parent_in
from tests.support import kettles, members
from tests.support.gadgets import NO_RETRIES, QUICK_RETRIES, Gadget, Noting, config_map, gadget
from tests.support.rbac import grant, kubeconfig_of, rule
from tests.support.reviews import webhook

PASSWORD = "correct-horse"


def manager_of(*reconcilers, **options):
    manager = rk.Manager()
    for reconciler in reconcilers:
        manager.add(reconciler, **options)
    return manager


def logged(capsys):
    return {line["event"]: line for line in map(json.loads, capsys.readouterr().err.splitlines())}


class Maps(rk.Reconciler[V1ConfigMap]):
    name = "maps"

    async def reconcile(self, obj, ctx):
        pass


async def test_one_trace_shows_where_the_time_of_a_change_went(
    collector, rk_run, rk_client, namespace, control_plane, capsys
):
    tracer = trace.get_tracer("mine")

    def render(ctx):
        with tracer.start_as_current_span("render"):
            ctx.log.info("rendering")

    async def act(obj, ctx):
        with tracer.start_as_current_span("deploy"):
            await ctx.run_blocking(render, ctx)
            await ctx.apply(config_map(namespace))
        obj.status.note = "done"

    async def validate(obj, request):
        with tracer.start_as_current_span("check"):
            request.log.info("checking")
            await request.client.get(Gadget, "one", live=True)

    manager = rk.Manager()
    manager.add(
        Noting(act, name="gadgets", owns=(V1ConfigMap,)), debounce=rk.Debounce(quiet=0.1, longest=1)
    )
    manager.add(Maps())
    manager.add_webhook(webhook(V1ConfigMap, name="guard", validate=validate))
    # The server passes on only an administrator's `traceparent`, and an operator is none.
    account = namespace, "operator"
    await grant(rk_client, account, [rule("*", "*", ["*"])])
    async with rk_run(manager, kubeconfig=kubeconfig_of(control_plane, account)) as operator:
        await rk_client.create(gadget(namespace))
        await operator.settle()

    [root] = collector.named("reconcile gadgets", cause="create")  # The end has sent them all.
    assert collector.tree(root) == textwrap.dedent(
        """\
        reconcile gadgets
          pass
            deploy
              patch configmaps
                validate guard
                  check
                    get gadgets
              render
            patch gadgets/status
            reconcile gadgets
              pass
                deploy
                  render
              wait
            reconcile maps
              pass
              wait
          wait
        """
    )
    work, wait = collector.children(root)
    assert (root.parent, root.links) == ("", [])
    assert root.start == wait.start < wait.end == work.start < work.end <= root.end
    assert wait.seconds > 0.09, "the debounce is part of the wait"
    assert root.attributes == {
        "k8s.namespace.name": namespace,
        "reconcilekit.name": "one",
        "reconcilekit.kind": "Gadget",
        "reconcilekit.controller": "gadgets",
        "reconcilekit.cause": "create",
        "reconcilekit.lane": "change",
        "reconcilekit.result": "settled",
    }
    assert root.resource["service.name"] == "gadgets"
    for woken in ("reconcile gadgets", "reconcile maps"):
        assert collector.child(work, woken).links == [work.id]
    [apply], [review] = collector.named("patch configmaps"), collector.named("validate guard")
    assert (apply["http.response.status_code"], apply["name"]) == (201, "one")
    assert (review["operation"], review["result"]) == ("CREATE", "allowed")

    lines = logged(capsys)
    assert lines["rendering"]["trace_id"] == lines["checking"]["trace_id"] == root.trace
    assert lines["checking"]["span_id"] == review.id
    assert "trace_id" not in lines["running"]
    assert {one.trace for one in collector.spans} == {root.trace}, "lists and watches make none"


async def test_retries_and_requeues_stay_in_the_trace_but_polls_and_edits_start_anew(
    collector, rk_run, rk_client, namespace, proxy, capsys
):
    outcomes = [rk.TransientError("not yet"), rk.Requeue(after=0), rk.Poll(after=0.01), None, None]

    async def act(obj, ctx):
        if isinstance(outcome := outcomes.pop(0), Exception):
            obj.status.note = "trying"
            raise outcome
        return outcome

    manager = manager_of(Noting(act, name="gadgets"), backoff=QUICK_RETRIES)
    async with rk_run(manager, kubeconfig=proxy.kubeconfig):
        proxy.answer(429, retry_after=1, method="PATCH", times=1)
        await rk_client.create(gadget(namespace))
        await collector.wait_for("reconcile gadgets", 4)
        await rk_client.patch(gadget(namespace), {"spec": {"size": 2}})
        spans = await collector.wait_for("reconcile gadgets", 5)

    assert [(one["cause"], one["result"], one.has_failed) for one in spans] == [
        ("create", "failed", True),
        ("retry", "requeued", False),
        ("requeue", "polling", False),
        ("poll", "settled", False),
        ("update", "settled", False),
    ]
    first, second = (collector.child(one, "pass").id for one in spans[:2])
    assert [(one.parent, one.links) for one in spans] == [
        ("", []),
        (first, [first]),
        (second, [second]),
        ("", []),
        ("", []),
    ]
    assert logged(capsys)["pass failed"]["trace_id"] == spans[0].trace
    [save] = collector.named("patch gadgets/status")
    assert (save["http.request.resend_count"], save.has_failed) == (1, False)
    assert save["delay_seconds"] > 0.9


@pytest.mark.parametrize(
    ("limit", "value", "sizes"), [("MOST_PASSES", 3, [3, 3, 1]), ("LONGEST_SECONDS", 0, [1] * 7)]
)
async def test_passes_that_wake_each_other_make_a_chain_of_bounded_traces(
    collector, rk_run, rk_client, namespace, monkeypatch, limit, value, sizes
):
    async def act(obj, ctx):
        if obj.spec.size < 7:
            await ctx.client.patch(obj, {"spec": {"size": obj.spec.size + 1}})

    monkeypatch.setattr(passes, limit, value)
    async with rk_run(Noting(act, name="gadgets")):
        await rk_client.create(gadget(namespace))
        spans = await collector.wait_for("reconcile gadgets", 7)

    traces = [one.trace for one in spans]
    assert [traces.count(one) for one in dict.fromkeys(traces)] == sizes
    assert [one.links for one in spans[1:]] == [
        [collector.child(one, "pass").id] for one in spans[:-1]
    ]


class Zones(rk.BatchReconciler[V1ConfigMap]):
    name = "zones"
    batch_limit = 2
    batch_window = 600

    def batch_key(self, obj):
        return "zone"

    async def reconcile_batch(self, batch, ctx):
        return {rk.Key.of(one): rk.TerminalError("no") for one in batch.due[:1]}


async def test_a_batch_links_to_each_pass_that_woke_it(collector, rk_run, rk_client, namespace):
    async def act(obj, ctx):
        await ctx.client.create(config_map(namespace, obj.metadata.name))

    async with rk_run(manager_of(Noting(act, name="gadgets"), Zones())):
        await rk_client.create(gadget(namespace, "a"))
        await collector.wait_for("reconcile gadgets")
        await rk_client.create(gadget(namespace, "b"))
        [call] = await collector.wait_for("reconcile zones")

    writers = [collector.child(one, "pass") for one in collector.named("reconcile gadgets")]
    assert (call.parent, call.links) == (writers[0].id, [one.id for one in writers])
    assert call.attributes["reconcilekit.batch.objects"] == [f"{namespace}/a", f"{namespace}/b"]
    assert call.attributes["reconcilekit.batch.key"] == "zone"
    assert (call.attributes["reconcilekit.batch.failed"], call["result"]) == (1, "failed")
    assert collector.child(call, "wait").start < writers[1].start


async def test_no_span_holds_a_secret(collector, rk_run, rk_client, namespace, control_plane):
    class Secrets(rk.BatchReconciler[V1Secret]):
        name = "secrets"

        def batch_key(self, obj):
            return base64.b64decode(obj.data["password"]).decode()

        async def reconcile_batch(self, batch, ctx):
            client = ctx.client
            with pytest.raises(rk.Invalid, match=PASSWORD):
                await client.create(config_map(namespace, labels={"a": f"{PASSWORD}!"}))
            for name in ("denied", "raises"):
                with pytest.raises(rk.ApiError):
                    await client.create(config_map(namespace, name, password=PASSWORD))
            await client.list(Gadget, namespace=namespace, selector=f"a={PASSWORD}", live=True)
            async with client.api_client() as api:
                with pytest.raises(Exception, match="404"):
                    await CoreV1Api(api).connect_get_namespaced_pod_proxy_with_path(
                        "none", namespace, PASSWORD, path2=PASSWORD
                    )
                await CoreV1Api(api).read_namespaced_secret("key", namespace)
            raise ValueError(PASSWORD)

    async def validate(obj, request):
        raise (rk.Denied if obj.metadata.name == "denied" else ValueError)(obj.data["password"])

    manager = manager_of(Secrets(), backoff=NO_RETRIES)
    manager.add_webhook(webhook(V1ConfigMap, name="guard", validate=validate))
    async with rk_run(manager):
        secret = V1Secret(metadata=V1ObjectMeta(name="key"), string_data={"password": PASSWORD})
        await rk_client.create(secret)
        await collector.wait_for("reconcile secrets")

    assert [(one.name, one["error.type"]) for one in collector.spans if one.has_failed] == [
        ("create configmaps", "Invalid"),
        ("create configmaps", "Forbidden"),
        ("validate guard", "error"),
        ("create configmaps", "ApiError"),
        ("GET", "404"),
        ("pass", "ValueError"),
        ("reconcile secrets", "ValueError"),
    ]
    assert all(map(collector.named, ("list gadgets", "get secrets")))
    sent = b"".join(collector.bodies)
    for text in (PASSWORD.encode(), control_plane.token.encode()):
        assert text not in sent
        assert base64.b64encode(text) not in sent


async def test_a_review_of_somebody_elses_write_is_a_trace_of_its_own(collector, rk_run, rk_client):
    async with rk_run(kettles.manager):
        metadata, spec = V1ObjectMeta(name="old"), kettles.KettleSpecV1(litres=1)
        await rk_client.create(kettles.KettleV1(metadata=metadata, spec=spec))
        await collector.wait_for("convert", result="converted")
        [review, *_] = await collector.wait_for("mutate kettle", operation="CREATE")
    assert (review.parent, review["name"], review["kind"]) == ("", "old", "Kettle")


async def test_a_pass_in_a_member_that_joins_later_names_its_cluster(
    collector, rk_run, rk_client, namespace, control_plane
):
    async def act(obj, ctx):
        obj.status.note = "done"

    manager = rk.Manager(fleet=rk.Fleet(namespace=namespace))
    manager.add(Noting(act, name="gadgets"), in_fleet=True, selector=f"for={namespace}")
    await rk_client.create(gadget(namespace, labels={"for": namespace}))
    async with rk_run(manager):
        kubeconfig = members.kubeconfig_of(control_plane)
        await rk_client.create(members.member_secret(namespace, "edge", kubeconfig))
        [root] = await collector.wait_for("reconcile gadgets")
    assert root["k8s.cluster.name"] == "edge"
    assert collector.child(collector.child(root, "pass"), "patch gadgets/status")
    assert control_plane.token.encode() not in b"".join(collector.bodies)


async def test_a_cancelled_pass_ends_its_spans(collector, rk_run, rk_client, namespace):
    started = anyio.Event()

    async def act(obj, ctx):
        started.set()
        await anyio.sleep_forever()

    manager = rk.Manager(shutdown_grace=0)
    manager.add(Noting(act, name="gadgets"))
    async with rk_run(manager):
        await rk_client.create(gadget(namespace))
        await started.wait()
    assert [one["result"] for one in collector.named("reconcile gadgets")] == ["cancelled"]


def traceparent(trace_id, span_id):
    return f"00-{trace_id:032x}-{span_id:016x}-01"


@pytest.mark.parametrize(
    ("server", "writer", "parent", "links"),
    [
        (traceparent(1, 2), traceparent(1, 1), 2, []),
        (traceparent(2, 2), traceparent(1, 1), 1, [2]),
        (traceparent(2, 2), "nonsense", 2, []),
        ("nonsense", "", 0, []),
    ],
)
def test_a_review_prefers_the_writers_trace_to_the_servers(server, writer, parent, links):
    headers = {"traceparent": server, "baggage": f"a=b,reconcilekit.traceparent={writer}"}
    context, linked = parent_in(headers)
    assert trace.get_current_span(context).get_span_context().span_id == parent
    assert [one.context.span_id for one in linked] == links
