"""Applies the examples' manifests, and runs each as its pod would be: same account, same env."""

import contextlib
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import reconcilekit as rk
from reconcilekit.cli import main
from reconcilekit.cli.dev import apply_samples
from reconcilekit.cli.samples import read_samples
from reconcilekit.testing import ControlPlane
from tests.support import pods
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
WAYS = {
    "plain": "",
    "elected-in-a-namespace": "--mode=namespace -n {tenant} --leader-election=a --lease-duration=3",
    "sharded-by-selector": "--shard-group=a --lease-duration=3 "
    "--namespace-selector=kubernetes.io/metadata.name={tenant}",
}
Event = rk.Untyped.of("events.k8s.io/v1", "Event")


@pytest.fixture(scope="module")
def rk_control_plane():
    """Not the shared one: these watch all namespaces. It checks owner references strictly."""
    flag = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"
    with ControlPlane(api_server_flags=[flag]) as plane:
        yield plane


@pytest.fixture(params=WAYS)
def installed(request, rk_control_plane, rk_client, rk_namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(ROOT)
    kubeconfig, log = tmp_path / "kubeconfig", tmp_path / "log"

    @contextlib.asynccontextmanager
    async def install(example):
        flags = WAYS[request.param].format(tenant=rk_namespace).split()
        flags += ["--image=example.com/operator:1", f"--name={rk_namespace}"]
        text = CliRunner().invoke(main, ["manifests", example, *flags]).stdout
        container = await pods.install(rk_control_plane, rk_client, text, kubeconfig)
        async with pods.running(example, container, kubeconfig, log):
            yield
        refusals = [line for line in log.read_text().splitlines() if "forbidden" in line.lower()]
        # An App acts as its tenant's account, which the samples bind only a moment later.
        assert not [line for line in refusals if "serviceaccount:shop:deployer" not in line]

    return install


async def test_the_website_operator_runs_under_its_manifests(installed, rk_client, rk_namespace):
    website = rk.Untyped.of("example.com/v1", "Website")

    async def has_url():
        return (await rk_client.get(website, "shop")).get("status", {}).get("url")

    async def is_gone():
        return not await rk_client.get_or_none(website, "shop")

    async with installed("examples/website.py"):
        await rk_client.create(website(metadata={"name": "shop"}, spec={"html": "hi"}))
        await eventually(has_url)
        await eventually(lambda: rk_client.list(Event, namespace=rk_namespace))
        await rk_client.delete(website, "shop")
        await eventually(is_gone)


async def test_the_load_balancer_runs_under_its_manifests(installed, rk_client, rk_namespace):
    service = rk.Untyped.of("v1", "Service")

    async def has_address():
        return (await rk_client.get(service, "tcp"))["status"]["loadBalancer"]

    async def are_gone():
        return not await rk_client.list(service, namespace=rk_namespace)

    async with installed("examples/load_balancer.py"):
        for name in ("tcp", "udp"):
            spec = {"type": "LoadBalancer", "ports": [{"port": 80, "protocol": name.upper()}]}
            await rk_client.create(service(metadata={"name": name}, spec=spec))
        await eventually(has_address)
        await eventually(lambda: rk_client.list(Event, namespace=rk_namespace))
        for name in ("tcp", "udp"):
            await rk_client.delete(service, name)
        await eventually(are_gone)


@pytest.mark.parametrize("installed", ["plain"], indirect=True)
async def test_the_app_controller_runs_under_its_manifests(installed, rk_control_plane):
    samples = read_samples([ROOT / "examples/app_controller/samples"])
    everything = ("apps,packagerepositories", "--all", "--all-namespaces", "--timeout=30s")
    async with installed("examples.app_controller.main"):
        apply_samples(rk_control_plane, samples, namespaces=[])
        rk_control_plane.kubectl("wait", *everything, "--for=condition=Ready")
        rk_control_plane.kubectl("delete", *everything)
