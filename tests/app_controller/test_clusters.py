"""Deploys through a tenant's kubeconfig."""

import base64
import contextlib
import copy

import pytest
import yaml

import reconcilekit as rk
from examples.app_controller.deploy.remotes import Remotes
from examples.app_controller.deploy.target import UNREACHABLE
from examples.app_controller.hosts import Hosts
from examples.app_controller.problems import Problem
from examples.app_controller.resources import App
from examples.app_controller.settings import Settings
from reconcilekit.testing import ControlPlane
from tests.app_controller.tenants import ConfigMap, Secret, config_map, inline, manifest, vanishes
from tests.support.proxy import SpyProxy
from tests.support.waiting import eventually

CLUSTER = {"kubeconfigSecretRef": {"name": "remote"}}


@pytest.fixture(scope="module")
def second_plane():
    with ControlPlane() as plane:
        yield plane


async def test_an_app_is_deployed_pruned_and_deleted_on_a_second_cluster(
    tenant, operate, second_plane
):
    await tenant.put_secret(
        "remote", value=second_plane.kubeconfig_for("ops", groups=["system:masters"]).read_text()
    )
    cluster = CLUSTER | {"namespace": tenant.name}
    async with (
        rk.Client.connect(kubeconfig=second_plane.kubeconfig) as remote,
        operate(cluster_hosts=Hosts(second_plane.url)),
    ):

        async def names():
            found = await remote.list(ConfigMap, namespace=tenant.name)
            return {one["metadata"]["name"] for one in found} - {"kube-root-ca.crt"}

        await remote.create(manifest("v1", "Namespace", tenant.name))
        await tenant.deploy(inline(config_map("one"), config_map("two")), cluster=cluster)
        assert await names() == {"one", "two"}
        assert await tenant.data("one") is None

        await tenant.deploy(inline(config_map("one")), cluster=cluster)
        assert await names() == {"one"}
        with pytest.raises(rk.Invalid, match="cannot move to another cluster"):
            await tenant.submit(inline(config_map("one")))

        await tenant.remove()
        assert await names() == set()


async def test_an_app_removes_its_objects_even_if_its_kubeconfig_goes_first(
    client, tenant, neighbour, operate, proxy
):
    await tenant.put_secret("remote", value=yaml.safe_dump(proxy.config()))
    cluster = CLUSTER | {"namespace": neighbour.name}
    async with operate(cluster_hosts=Hosts(proxy.url)):
        app = await tenant.deploy(inline(config_map("one")), cluster=cluster)
        late = await tenant.deploy(inline(config_map("two")), cluster=cluster, name="late")
        await client.delete(Secret, "remote", namespace=tenant.name)
        await tenant.reaches("SourceMissing", app)
        await tenant.remove()
    assert await neighbour.data("one") is None

    await client.delete(late)
    async with operate(cluster_hosts=Hosts(proxy.url)):
        late = await tenant.reaches("SourceMissing", late)
        await tenant.submit(
            inline(config_map("two")), cluster=cluster, name="late", noopDelete=True
        )
        await vanishes(client, App, "late", tenant.name)
    assert await neighbour.data("two") == {}


async def test_only_one_pass_at_a_time_tries_a_cluster_that_was_down(proxy):
    remotes = Remotes(Settings(cluster_hosts=Hosts(proxy.url), cluster_seconds=1e-9))
    kubeconfig = yaml.safe_dump(proxy.config()).encode()

    async def use(problem=None):
        async with remotes.borrow("tenant", kubeconfig):
            if problem:
                raise problem

    async with contextlib.aclosing(remotes):
        with pytest.raises(Problem):
            await use(Problem(UNREACHABLE, "It is down."))
        async with remotes.borrow("tenant", kubeconfig):
            with pytest.raises(Problem, match="It is down"):
                await use()
        async with remotes.borrow("tenant", kubeconfig):
            await use()


async def test_a_cluster_that_hangs_delays_no_other_tenant(
    client, tenant, neighbour, operate, second_plane
):
    async with SpyProxy(second_plane) as gateway:
        await tenant.put_secret("remote", value=yaml.safe_dump(gateway.config()))
        outage = gateway.stall()
        hosts = Hosts(gateway.url)
        async with operate(neighbour, cluster_hosts=hosts, workers=8, cluster_seconds=60):
            for number in range(12):
                source = inline(config_map(f"{tenant.name}-{number}"))
                await tenant.submit(source, name=f"app{number}", cluster=CLUSTER)
            await eventually(lambda: outage.hits)

            for number in range(5):
                await neighbour.deploy(inline(config_map(f"map{number}")), name=f"app{number}")
            # The neighbour waited for none of these passes to end.
            stuck = await client.list(App, namespace=tenant.name)
            assert not any(app.status.conditions for app in stuck)

            gateway.heal()
            for app in stuck:
                await tenant.reaches("ReconcileSucceeded", app)


async def test_a_cluster_that_is_down_is_reported_not_asked_by_every_app_and_tried_again(
    tenant, operate, second_plane
):
    async with SpyProxy(second_plane) as gateway:
        await tenant.put_secret("remote", value=yaml.safe_dump(gateway.config()))
        outage = gateway.stall()
        names = [f"{tenant.name}-{number}" for number in range(6)]
        apps = [await tenant.submit(inline(config_map(n)), name=n, cluster=CLUSTER) for n in names]
        async with operate(cluster_hosts=Hosts(gateway.url), cluster_seconds=0.5, tenant_workers=1):
            for app in apps:
                app = await tenant.reaches("ClusterUnreachable", app)
                assert "no answer within 0.5 s" in app.status.useful_error_message
            assert outage.hits < len(apps)

            gateway.heal()
            await tenant.reaches("ReconcileSucceeded", apps[0])


async def test_a_kubeconfig_that_could_do_harm_is_refused_by_name(
    tenant, operate, proxy, bystander, control_plane, tmp_path
):
    marker, path = tmp_path / "marker", str(control_plane.ca_file)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch"}
    cases = {
        "user": {
            "exec": plugin | {"args": [str(marker)]},
            "auth-provider": {"name": "oidc"},
            "tokenFile": path,
            "client-certificate": path,
            "client-key": path,
            "as": "admin",
        },
        "cluster": {
            "certificate-authority": path,
            "proxy-url": bystander.url,
            "insecure-skip-tls-verify": True,
        },
    }

    async def refused(reason, name, section, **fields):
        config = copy.deepcopy(proxy.config())
        config[f"{section}s"][0][section] |= fields
        await tenant.put_secret(name, value=yaml.safe_dump(config))
        cluster = {"kubeconfigSecretRef": {"name": name}}
        return await tenant.refused(reason, inline(config_map("one")), name=name, cluster=cluster)

    async with operate(cluster_hosts=Hosts(proxy.url)):
        for section, fields in cases.items():
            for field, value in fields.items():
                message = await refused(
                    "KubeconfigRefused", field.lower(), section, **{field: value}
                )
                assert f"sets {field}, which is not allowed" in message

        elsewhere = bystander.url.replace("http:", "https:")
        assert elsewhere in await refused("HostNotAllowed", "host", "cluster", server=elsewhere)
        assert "unknown field" in await refused("KubeconfigRefused", "odd", "user", hunter2="x")
        odd_name = {"tls-server-name": "a..b"}
        assert "not a host name" in await refused("KubeconfigRefused", "tls", "cluster", **odd_name)
        damaged = {"certificate-authority-data": base64.b64encode(b"hunter2").decode()}
        assert "not a PEM" in await refused("KubeconfigRefused", "pem", "cluster", **damaged)
        told = await tenant.all_that_it_is_told()

    assert "hunter2" not in told
    assert control_plane.token not in told
    assert not marker.exists()
    assert not proxy.requests


async def test_a_source_host_is_not_thereby_a_cluster_host(tenant, operate, proxy):
    await tenant.put_secret("remote", value=yaml.safe_dump(proxy.config()))
    async with operate(source_hosts=Hosts(proxy.url)):
        await tenant.refused("HostNotAllowed", inline(config_map("one")), cluster=CLUSTER)
    assert not proxy.requests


@pytest.mark.parametrize(
    "text", ["", "aGVsbG8=", "a: b", "contexts: 3", "contexts: [{context: 1}]"]
)
async def test_what_is_no_kubeconfig_is_refused(text):
    with pytest.raises(Problem, match="The kubeconfig"):
        async with Remotes(Settings()).borrow("tenant", text.encode()):
            pass


async def test_clients_are_reused_and_the_least_recent_idle_one_is_closed(proxy):
    remotes = Remotes(Settings(cluster_hosts=Hosts(proxy.url), remote_clients=2))
    kubeconfig = yaml.safe_dump(proxy.config()).encode()

    async def client_of(tenant):
        async with remotes.borrow(tenant, kubeconfig) as remote:
            return remote.client

    async def is_open(client):
        try:
            return bool(await client.list(rk.Untyped.of("v1", "Namespace")))
        except RuntimeError:
            return False

    async with remotes.borrow("busy", kubeconfig) as busy:
        first = await client_of("first")
        assert await client_of("first") is first
        second = await client_of("second")
        assert [await is_open(one) for one in (busy.client, first, second)] == [True, False, True]
    await remotes.aclose()
    assert not await is_open(busy.client)
    assert not await is_open(second)
