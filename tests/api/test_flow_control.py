"""What a client sends while the server refuses."""

import asyncio
import contextlib
from unittest import mock

import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.api.errors import ApiError, NotFound, Overloaded, Throttled
from reconcilekit.runtime.passes.failures import log_failure
from reconcilekit.scheduling.policy import Lane, current_lane
from tests.api.helpers import config_map
from tests.support.gadgets import QUICK_RETRIES, Gadget, Noting, gadget, running
from tests.support.waiting import eventually

LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"


@pytest.fixture
def connection(proxied):
    return proxied._rest.connection


@contextlib.contextmanager
def in_lane(lane):
    token = current_lane.set(lane)
    yield
    current_lane.reset(token)


async def refusal(request):
    with pytest.raises(ApiError) as raised:
        await request
    return raised.value


async def create_refused(client, namespace, count):
    return [await refusal(client.create(config_map(f"c{n}", namespace))) for n in range(count)]


@pytest.mark.parametrize("status", [429, 503])
async def test_a_long_wait_holds_across_calls_and_fails_them_at_once(
    proxy, proxied, namespace, status
):
    fault = proxy.answer(status, retry_after=86_400, method="POST")
    *_, last = await create_refused(proxied, namespace, 20)
    assert fault.hits == 3
    assert (last.status, 60 < last.retry_after <= 120) == (429, True)

    fault.release()
    assert await proxied.list(rk.Untyped.of("v1", "ConfigMap"), namespace=namespace) is not None
    await proxied.delete(await proxied.create(config_map(f"{namespace}-other", "default")))


async def test_a_refusal_without_a_time_holds_nothing(proxy, proxied, namespace):
    fault = proxy.answer(429, method="POST")
    await create_refused(proxied, namespace, 5)
    assert fault.hits == 5


async def test_overload_holds_the_backlog_but_no_lease_tenant_or_change(
    proxy, proxied, connection, namespace
):
    with in_lane(Lane.BACKGROUND):
        proxy.answer(429, retry_after=60, html=True, times=4)
        await refusal(connection.request("GET", "/api/v1/pods"))
        await create_refused(proxied, namespace, 3)
        assert (await refusal(connection.request("GET", "/version"))).retry_after > 30
        assert len(proxy.requests) == 4
        assert await connection.request("GET", LEASES)
        assert await connection.acting_as("tenant").request("GET", "/version")
    with in_lane(Lane.CHANGE):
        await proxied.create(config_map("c0", namespace))


async def test_an_aggregated_api_with_a_limiter_of_its_own_holds_only_itself(
    proxy, proxied, connection, namespace
):
    fault = proxy.answer(429, retry_after=60, html=True, path="metrics.k8s.io")
    with in_lane(Lane.CHANGE):
        for name in "abcde":
            path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{name}/pods/one"
            await refusal(connection.request("GET", path))
        await proxied.create(config_map("c0", namespace))
    assert fault.hits == 3


async def test_a_client_without_a_timeout_waits_out_a_refusal(proxy, namespace):
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig, timeout=float("inf")) as client:
        fault = proxy.answer(429, retry_after=0, times=1, method="POST")
        await client.create(config_map("c0", namespace))
    assert fault.hits == 1


@pytest.mark.parametrize(
    ("status", "is_stuck", "level"),
    [(429, False, "debug"), (429, True, "error"), (500, False, "error")],
)
def test_only_a_routine_refusal_is_left_to_the_summary(status, is_stuck, level):
    log = mock.Mock()
    log_failure(log, "pass failed", Throttled("wait", status=status), 1.0, is_stuck=is_stuck)
    assert [name for name, *_ in log.mock_calls] == [level]


async def test_a_refused_lease_holds_nothing(proxy, connection):
    proxy.answer(429, retry_after=60, html=True, times=5)
    for _ in range(5):
        await refusal(connection.request("GET", LEASES))
    assert await connection.request("GET", LEASES)
    assert not connection.flow_control.throttle.is_active


async def test_a_refused_eviction_holds_only_itself(proxy, connection):
    def evict(pod):
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        return connection.request("POST", path, body=b'{"metadata": {"name": "%s"}}' % pod.encode())

    fault = proxy.answer(429, retry_after=10)
    for pod in "abcde" * 2:
        assert 0 < (await refusal(evict(pod))).retry_after <= 10
    assert fault.hits == 5
    fault.release()
    assert (await refusal(evict("f"))).status != 429


@pytest.mark.parametrize("user", ["", "tenant"])
async def test_a_pass_does_not_wait_long_for_what_spares_others(proxy, proxied, namespace, user):
    fault = proxy.answer(429, retry_after=10, html=bool(user))
    with in_lane(Lane.CHANGE):
        client = proxied.impersonate(user=user) if user else proxied
        errors = await create_refused(client, namespace, 5)
    assert fault.hits == 3
    assert all(0 < error.retry_after <= 10 for error in errors)


async def test_under_a_limit_a_change_goes_first_and_a_cancelled_wait_leaves_no_trace(
    proxy, connection, monkeypatch
):
    monkeypatch.setattr("reconcilekit.api.throttle.PATIENCE", 3600)
    monkeypatch.setattr("reconcilekit.api.throttle.CHANGE_PATIENCE", 3600)
    monkeypatch.setattr("reconcilekit.api.flow_control._HEAD_START_SECONDS", 3600)

    async def get(name, lane):
        with in_lane(lane), contextlib.suppress(NotFound):
            await connection.request("GET", f"/api/v1/namespaces/{name}")

    proxy.answer(429, retry_after=60, html=True, times=1)
    await refusal(get("refused", Lane.BACKGROUND))
    stall, lines = proxy.stall(times=1), connection.flow_control._lines
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(get("slow", Lane.BACKGROUND))
        await eventually(lambda: stall.hits)
        for lane in reversed(Lane):
            tasks.create_task(get(lane.name, lane))
        cancelled = tasks.create_task(get("cancelled", Lane.CHANGE))
        await eventually(lambda: len(lines.get("", ())) == 4)
        cancelled.cancel()
        stall.release()
    order = [request.path.rpartition("/")[2] for request in proxy.requests[2:]]
    assert order == ["CHANGE", "CATCH_UP", "BACKGROUND"]
    assert lines == connection.flow_control.throttle.in_flight == {}


async def test_real_priority_and_fairness_is_known_for_overload(control_plane, client, namespace):
    group, meta = "flowcontrol.apiserver.k8s.io/v1", {"name": namespace}
    limited = {"nominalConcurrencyShares": 1, "limitResponse": {"type": "Reject"}}
    level = {"type": "Limited", "limited": limited | {"borrowingLimitPercent": 0}}
    rule = {
        "subjects": [{"kind": "User", "user": meta}],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    }
    schema = {"priorityLevelConfiguration": meta, "rules": [rule]}
    made = [
        await client.create({"apiVersion": group, "kind": kind, "metadata": meta, "spec": spec})
        for kind, spec in [("PriorityLevelConfiguration", level), ("FlowSchema", schema)]
    ]
    confined = client._rest.connection.acting_as(namespace)

    async def is_refused():
        burst = [confined.request("GET", "/openapi/v2", retry=False) for _ in range(12)]
        replies = await asyncio.gather(*burst, return_exceptions=True)
        return any(isinstance(one, Overloaded) and one.retry_after for one in replies)

    try:
        await eventually(is_refused)
    finally:
        for each in made:
            await client.delete(each)
    assert confined.flow_control.throttle.seats(namespace) < float("inf")


async def test_many_refused_passes_make_one_warning_a_summary_and_metrics(
    control_plane, client, proxy, namespace
):
    await control_plane.install(Gadget)
    for number in range(30):
        await client.create(gadget(namespace, f"g{number}"))

    async def act(obj, ctx):
        await ctx.client.create(config_map(obj.metadata.name, namespace))

    fault = proxy.answer(429, retry_after=100, html=True, method="POST", path="configmaps")
    with capture_logs() as logs:
        manager = rk.Manager(kubeconfig=proxy.kubeconfig, namespaces=[namespace])
        manager.add(Noting(act), workers=1, backoff=QUICK_RETRIES)

        def sample(name, **labels):
            return manager.registry.get_sample_value(f"reconcilekit_{name}", labels)

        async with running(manager):
            await eventually(lambda: sample("failing_objects", controller="gadget") == 30)
            host = proxy.url.removeprefix("https://")
            assert sample("client_concurrency_limit", host=host) == 1
            assert sample("client_delay_seconds_total", host=host, lane="catch_up") > 0

    assert fault.hits <= 6
    loud = [line for line in logs if line["log_level"] in ("warning", "error")]
    first, summary = [line for line in loud if "event loop" not in line["event"]]
    assert first["event"] == summary["event"] == "the API server refuses requests; sending less"
    assert summary["repeats"] >= 29
