"""A release's operators work on today's library, under the CRDs and RBAC that it printed."""

import contextlib

import pytest
import yaml

import reconcilekit as rk
from tests.release.releases import Release, complaints_in
from tests.support import pods
from tests.support.waiting import eventually

ConfigMap = rk.Untyped.of("v1", "ConfigMap")
Service = rk.Untyped.of("v1", "Service")
Deployment = rk.Untyped.of("apps/v1", "Deployment")
Lease = rk.Untyped.of("coordination.k8s.io/v1", "Lease")
Event = rk.Untyped.of("events.k8s.io/v1", "Event")


@pytest.fixture
def deploy(release, control_plane, client, namespace, tmp_path):
    """Installs an operator's old manifests, and returns a block in which it runs."""
    kubeconfig, log = tmp_path / "kubeconfig", tmp_path / "log"

    @contextlib.asynccontextmanager
    async def running(target, container):
        async with pods.running(target, container, kubeconfig, log, cwd=release.folder):
            yield
        assert not complaints_in(log)

    async def deploy(target, *flags):
        manifests = release.manifests(target, f"--name={namespace}", *flags)
        return running(target, await pods.install(control_plane, client, manifests, kubeconfig))

    return deploy


@pytest.fixture
def kubectl(control_plane, namespace):
    return lambda *args: control_plane.kubectl(f"--namespace={namespace}", *args)


@pytest.fixture
def wait_for(client, namespace):
    async def wait_for(kind, name, until=bool, *, namespace=namespace):
        """Returns the object. While there is none, `until` is given {}."""

        async def look():
            found = await client.get_or_none(kind, name, namespace=namespace) or {}
            return until(found) and [found]

        return (await eventually(look, every=0.05))[0]

    return wait_for


@pytest.fixture
def wait_for_event(client, namespace):
    async def has_event(reason):
        return reason in [one["reason"] for one in await client.list(Event, namespace=namespace)]

    return lambda reason: eventually(lambda: has_event(reason), every=0.05)


def is_gone(obj):
    return not obj


def has_observed(generation):
    return lambda obj: obj.get("status", {}).get("observedGeneration") == generation


async def test_the_website_operator_with_an_election(
    deploy, kubectl, client, namespace, release, wait_for, wait_for_event
):
    website = rk.Untyped.of("example.com/v1", "Website")
    flags = f"--namespace={namespace}", "--leader-election=lead", "--lease-duration=3"
    async with await deploy("examples/website.py", *flags):
        kubectl("apply", "-f", release.folder / "examples/website.yaml")
        site = await wait_for(website, "hello", has_observed(1))
        assert site["status"]["url"] == f"http://hello.{namespace}.svc"
        assert site["metadata"]["finalizers"] == ["example.com/unlist"]
        for kind in (ConfigMap, Service, Deployment):
            [owner] = (await wait_for(kind, "hello"))["metadata"]["ownerReferences"]
            assert owner["uid"] == site["metadata"]["uid"]
        await wait_for_event("Applied")

        await client.patch(site, {"spec": {"html": "edited"}})
        await wait_for(ConfigMap, "hello", lambda one: one["data"] == {"index.html": "edited"})
        await wait_for(website, "hello", has_observed(2))
        kubectl("delete", "service", "hello")
        await wait_for(Service, "hello")

        home = f"{namespace}-system"
        held = (await wait_for(Lease, "lead", namespace=home))["spec"]
        renewed = await wait_for(Lease, "lead", lambda one: one["spec"] != held, namespace=home)
        assert renewed["spec"]["holderIdentity"] == held["holderIdentity"]

        directory = await client.get(ConfigMap, "website-directory", namespace="default")
        assert directory["data"] == {f"{namespace}.hello": site["status"]["url"]}
        await client.delete(site)
        await wait_for(website, "hello", is_gone)
        directory = await client.get(ConfigMap, "website-directory", namespace="default")
        assert not directory.get("data")


async def test_the_load_balancer(deploy, kubectl, release, namespace, wait_for):
    async with await deploy("examples/load_balancer.py"):
        kubectl("apply", "-f", release.folder / "examples/load_balancer.yaml")
        for name in ("shop", "blog", "mail"):
            service = await wait_for(Service, name, lambda one: one["status"]["loadBalancer"])
            [ingress] = service["status"]["loadBalancer"]["ingress"]
            assert ingress["hostname"] == f"{name}.{namespace}.lb.example.com"
            assert service["metadata"]["finalizers"] == ["example.com/load-balancer"]
        kubectl("delete", "services", "--all", "--timeout=30s")


async def test_the_app_controller(deploy, control_plane, client, release):
    kubectl = control_plane.kubectl
    everything = ("apps,packagerepositories", "--all", "--all-namespaces", "--timeout=30s")
    running = await deploy("examples.app_controller.main")
    samples = release.folder / "examples/app_controller/samples"
    repository, packaged = yaml.safe_load_all((samples / "packages.yaml").read_text())
    # In order, because an App rightly logs an error while it lacks its account or its Package.
    kubectl("create", "namespace", "shop")
    kubectl("apply", "-f", samples / "tenant.yaml")
    await client.create(repository)
    async with running:
        kubectl("wait", "packagerepositories", "--all", "--for=condition=Ready")
        kubectl("apply", "-f", samples / "app.yaml")
        await client.create(packaged)
        kubectl("wait", *everything, "--for=condition=Ready")
        page = await client.get(ConfigMap, "hello", namespace="shop")
        assert page["data"] == {"index.html": "<h1>Hello, shop</h1>"}
        assert (await client.get(ConfigMap, "banner", namespace="shop"))["data"]["text"]

        kubectl("delete", "apps", "--all", "--namespace=shop", "--timeout=30s")
        kubectl("delete", *everything)
        assert await client.list(ConfigMap, namespace="shop") == []
        assert kubectl("get", "packages", "--output=name") == ""


async def test_a_project_that_new_made(deploy, kubectl, release, wait_for):
    release.python("-m", "reconcilekit", "new", "memo", f"--library={release.folder}")
    async with await deploy("memo/memo_operator.py"):
        kubectl("apply", "-f", release.folder / "memo/sample.yaml")
        await wait_for(rk.Untyped.of("example.com/v1", "Memo"), "sample", has_observed(1))
        assert (await wait_for(ConfigMap, "sample"))["data"] == {"message": "Hello"}


def test_a_commit_that_the_history_lacks_fails_with_the_way_out(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="git fetch --unshallow"):
        Release.export("0" * 40, tmp_path)
