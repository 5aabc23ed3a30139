"""The dashboard and the alert rules in a real Prometheus, and the page that lists the metrics."""

import contextlib
import itertools
import json
import math
import re
import time
from pathlib import Path

import aiohttp
import anyio
import pytest
import yaml
from aiohttp import test_utils, web

import reconcilekit as rk
from reconcilekit.cli.monitoring import MonitoringManifests
from reconcilekit.cli.workload import Installation
from reconcilekit.concurrency import background_tasks
from reconcilekit.runtime.webhooks.metrics import WebhookMetrics
from reconcilekit.testing.binaries import fetch_packages
from reconcilekit.testing.certificates import Authority
from reconcilekit.testing.sandbox import Sandbox
from reconcilekit.testing.servers import free_port
from tests.support.gadgets import QUICK_RETRIES, Gadget, Noting, gadget, running
from tests.support.looking import Port
from tests.support.members import argo_cd_secret, member_secret
from tests.support.reviews import allow, webhook
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[1]
MONITORING = ROOT / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
CASES = yaml.safe_load((MONITORING / "alerts_test.yaml").read_text())["tests"]
PAGE = (ROOT / "docs/metrics.md").read_text(encoding="utf-8")
METRICS = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|", PAGE, re.MULTILINE)

# As a dashboard made for a Go operator asks them.
CONTROLLER_RUNTIME_QUERIES = [
    "histogram_quantile(0.9, sum by (le, controller)"
    " (rate(controller_runtime_reconcile_time_seconds_bucket[1m]))) > 0",
    'sum by (controller) (rate(controller_runtime_reconcile_total{result="success"}[1m])) > 0',
    "sum by (controller) (rate(controller_runtime_reconcile_errors_total[1m])) > 0",
    "controller_runtime_active_workers / controller_runtime_max_concurrent_reconciles > 0",
    'sum by (name) (workqueue_depth{name="gadget"}) > 0',
    'sum by (name) (rate(workqueue_adds_total{name="gadget"}[1m])) > 0',
    "histogram_quantile(0.9, sum by (le, name)"
    ' (rate(workqueue_queue_duration_seconds_bucket{name="gadget"}[1m]))) > 0',
    'workqueue_queue_duration_seconds_bucket{le="9.999999999999999e-05"}',
]


class Prometheus:
    def __init__(self, program, address):
        self._program = program
        self._address = address

    async def ask(self, path, **params):
        url = f"http://{self._address}/api/v1/{path}"
        async with aiohttp.request("GET", url, params=params) as reply:
            assert reply.status == 200, (params, await reply.text())
            return (await reply.json())["data"]

    async def is_ready(self):
        assert self._program.process.poll() is None, self._program.log_tail()
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"http://{self._address}/-/ready") as reply:
                return reply.status == 200

    async def has_data(self, query):
        found = (await self.ask("query", query=query))["result"]
        return any(math.isfinite(float(one["value"][1])) for one in found)

    async def wait_for_data(self, queries):
        missing = set(queries)

        async def is_complete():
            missing.difference_update([one for one in missing if await self.has_data(one)])
            await anyio.sleep(0.1)
            return not missing

        try:
            await eventually(is_complete)
        except AssertionError as error:
            error.add_note("\n".join(["No data for:", *sorted(missing)]))
            raise


@pytest.fixture(scope="module")
def binary():
    return fetch_packages("prometheus 2.34.*") / "prometheus"


@contextlib.asynccontextmanager
async def scraping(binary, targets, *, honor_labels=False):
    """It does not start if a rule's query or text is malformed."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [
            {"job_name": job, "honor_labels": honor_labels, "static_configs": [{"targets": [at]}]}
            for job, at in targets.items()
        ],
    }
    address = f"127.0.0.1:{free_port()}"
    with contextlib.closing(Sandbox()) as sandbox:
        sandbox.write("prometheus.yml", json.dumps(config))
        prometheus = Prometheus(sandbox.start(binary, f"--web.listen-address={address}"), address)
        await eventually(prometheus.is_ready)
        yield prometheus


class Bundles(rk.BatchReconciler[Gadget]):
    name = "bundles"

    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx):
        return None


async def work(obj, ctx):
    await anyio.sleep(0.2)
    if obj.metadata.name == "broken":
        raise rk.TransientError("The cloud is away.")


async def keep_changing(client, namespace):
    tenants = {"fine": "gold", "broken": "gold", "first": "trial", "second": "trial"}
    for size in itertools.count():
        for name, tenant in tenants.items():
            await client.apply(gadget(namespace, name, labels={"tenant": tenant}, size=size))
        await anyio.sleep(0.3)


def dashboard_queries():
    """With the variables filled in as Grafana does for "All"."""
    queries = [one["expr"] for panel in DASHBOARD["panels"] for one in panel.get("targets", ())]
    return [
        query.replace("$job", "(sharded|elected)")
        .replace("$controller", "(gadget|bundles)")
        .replace("$__rate_interval", "1m")
        for query in queries
    ]


async def choices_of(prometheus, variable):
    [query] = [one["query"] for one in DASHBOARD["templating"]["list"] if one["name"] == variable]
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    found = await prometheus.ask("series", **{"match[]": series.replace("$job", ".+")})
    return {one[label] for one in found}


async def test_a_busy_operator_gives_data_to_every_query(
    binary, control_plane, client, namespace, proxy, tmp_path
):
    await control_plane.install(Gadget)
    targets = {"sharded": Port().address, "elected": Port().address}
    common = {
        "kubeconfig": control_plane.kubeconfig,
        "namespaces": [namespace],
        "lease_namespace": namespace,
        "lease_duration": 3,
    }
    proxy.refuse()
    await client.create(argo_cd_secret(namespace, "near", control_plane))
    await client.create(argo_cd_secret(namespace, "far", control_plane, server=proxy.url))
    await client.create(member_secret(namespace, "broken", "no kubeconfig"))
    sharding, fleet = rk.Sharding(group="shards"), rk.Fleet(namespace=namespace)
    sharded = rk.Manager(http=targets["sharded"], sharding=sharding, fleet=fleet, **common)
    sharded.add(Bundles(), in_fleet=True)
    fairness = rk.Fairness(by=rk.by_label("tenant"), quotas={"trial": rk.Quota(rate=0.5)})
    sharded.add(Noting(work), fairness=fairness, backoff=QUICK_RETRIES)
    certificate, key = Authority().issue_server()
    (tmp_path / "tls.crt").write_text(certificate)
    (tmp_path / "tls.key").write_text(key)
    serving = {"webhook_address": "127.0.0.1:0", "webhook_cert_dir": tmp_path}
    elected = rk.Manager(http=targets["elected"], leader_election="election", **common, **serving)
    elected.add_webhook(webhook(Gadget, validate=allow))
    elected.add(Bundles())
    elected.add_task(lambda client: anyio.sleep_forever(), name="idle")

    async with (
        scraping(binary, targets) as prometheus,
        running(sharded),
        running(elected),
        background_tasks() as tasks,
    ):
        tasks.start_soon(keep_changing, client, namespace)
        await prometheus.wait_for_data(dashboard_queries() + CONTROLLER_RUNTIME_QUERIES)
        assert await choices_of(prometheus, "job") == {"sharded", "elected"}
        assert await choices_of(prometheus, "controller") == {"gadget", "bundles"}

        # The rules' own cases are made up, so this ties the series that they name to real ones.
        named = r"(?:reconcilekit|workqueue|leader_election)_\w+(?:\{.*?\})?"
        await prometheus.wait_for_data(re.findall(named, " ".join(one["expr"] for one in RULES)))
        # As `manifests --alerts` prints them.
        installation = Installation(name="shop", namespace="shop-system", image="shop")
        (printed,) = MonitoringManifests(installation, False, {}).alerts()
        for rule in printed["spec"]["groups"][0]["rules"]:
            assert not await prometheus.has_data(rule["expr"])

        for name, kind, labels in METRICS:
            series = f"{name}_count" if kind == "histogram" else name
            found = await prometheus.ask("labels", **{"match[]": series})
            documented = re.findall(r"\w+", labels)
            assert set(found) == {"__name__", "job", "instance", *documented}, name


def exposition_of(cases, start):
    """A case's `a+bxn` is n + 1 samples, a minute apart, that begin at a and grow by b."""
    for series in (one for case in cases for one in case["input_series"]):
        runs = re.findall(r"(\d+)(?:\+(\d+)x(\d+))?", series["values"])
        values = [
            int(a) + int(b or 0) * n for a, b, count in runs for n in range(int(count or 0) + 1)
        ]
        for minute, value in enumerate(values):
            yield f"{series['series']} {value} {(start + 60 * minute) * 1000}\n"


def seconds(minutes):
    return 60 * int(minutes.removesuffix("m"))


async def firing(prometheus, job, at):
    """The alerts whose query has held for the whole of their `for`."""
    names = []
    for rule in RULES:
        held = seconds(rule["for"])
        found = await prometheus.ask(
            "query_range", query=rule["expr"], start=at - held, end=at, step=60
        )
        for one in found["result"]:
            if one["metric"]["job"] == job and len(one["values"]) > held / 60:
                quoted = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
                assert set(quoted) <= one["metric"].keys(), rule["alert"]
                names.append(rule["alert"])
    return sorted(names)


async def test_each_alert_fires_in_its_cases_and_in_no_other(binary):
    """conda-forge's package has no promtool, so its cases are scraped as the recent past."""
    start = int(time.time()) - 45 * 60

    async def metrics(request):
        return web.Response(text="".join(exposition_of(CASES, start)))

    (application := web.Application()).router.add_get("/metrics", metrics)
    fired = set()
    async with (
        test_utils.TestServer(application) as server,
        scraping(binary, {"cases": f"127.0.0.1:{server.port}"}, honor_labels=True) as prometheus,
    ):
        await prometheus.wait_for_data(['up{job="cases"} == 1'])
        for case in CASES:
            job = re.search(r'job="(.+?)"', case["input_series"][0]["series"])[1]
            for check in case["promql_expr_test"]:
                expected = sorted(one["labels"].split('"')[1] for one in check["exp_samples"])
                at = start + seconds(check["eval_time"])
                assert await firing(prometheus, job, at) == expected, (case["name"], check)
                fired.update(expected)
    assert fired == {rule["alert"] for rule in RULES}


def test_each_alert_names_a_command_and_is_in_the_docs():
    for rule in RULES:
        assert re.search(r"[Rr]un `(reconcilekit|kubectl) ", rule["annotations"]["description"])
    documented = re.findall(r"^\| `(Reconcilekit\w+)` \|.* (\d+) minutes? \|$", PAGE, re.MULTILINE)
    assert documented == [(rule["alert"], rule["for"].removesuffix("m")) for rule in RULES]


def test_the_docs_list_every_metric_with_its_type():
    registry = rk.Manager(fleet=rk.Fleet(namespace="fleet")).registry
    registry.register(WebhookMetrics())
    served = {
        family.name + ("_total" if family.type == "counter" else ""): family.type
        for family in registry.collect()
        if not family.name.startswith(("process_", "python_"))
    }
    assert {name: kind for name, kind, _ in METRICS} == served
