"""An operator with webhooks, run from its generated manifests and under their RBAC."""

import base64
import contextlib
import itertools
import ssl

import anyio
import pytest
from kubernetes_asyncio.client import V1ObjectMeta

import reconcilekit as rk
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.crd import crd_for
from reconcilekit.runtime.webhooks.secret_format import KEY, decode_state
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.control_plane import servers_of
from tests.support import pods
from tests.support.kettles import GROUP, Kettle, KettleSpec, KettleSpecV1, KettleV1
from tests.support.service import loopback_service, manifests, over_loopback
from tests.support.waiting import eventually

OPERATOR = "tests.support.kettles"
CRD = f"kettles.{GROUP}"
SHARDED = ("--shard-group=kettles", "--lease-duration=3")
NO_CONVERSION = '{"spec": {"conversion": null}}'
VALIDATOR_ALONE = """
import reconcilekit as rk
from tests.support.kettles import Kettle

class Validator(rk.Webhook[Kettle]):
    async def validate(self, kettle, request): ...

manager = rk.Manager()
manager.add_webhook(Validator())
"""
CLIENT_SIDE = "--server-side=false"
DAY = 86_400
Crd = rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")
Secret = rk.Untyped.of("v1", "Secret")


@pytest.fixture(scope="module")
def rk_control_plane():
    """Not the shared one: these webhooks hold in all namespaces."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def installed(rk_control_plane, rk_client, tmp_path):
    """Gives the Service, with pods that have just been started. It ends with `kubectl delete`."""
    kubectl, home = rk_control_plane.kubectl, rk_control_plane.create_namespace()
    kubeconfig = tmp_path / "kubeconfig"

    @contextlib.asynccontextmanager
    async def install(*flags, replicas, way=CLIENT_SIDE, **env):
        async with loopback_service(tmp_path) as service:
            service.home = home
            text = over_loopback(
                manifests(OPERATOR, "--name=kettles", f"--install-namespace={home}", *flags),
                service.port,
            )
            container = await pods.install(rk_control_plane, rk_client, text, kubeconfig, way)
            service.text = text
            for _ in range(replicas):
                service.start_pod(OPERATOR, container, KUBECONFIG=str(kubeconfig), **env)
            try:
                yield service
                logs = "".join(pod.log.read_text() for pod in service.pods)
                assert "forbidden" not in logs.lower()
                assert "PRIVATE KEY" not in logs
            finally:
                await in_thread(
                    kubectl, "delete", "-f-", "--ignore-not-found", "--timeout=60s", input=text
                )
        kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,crd,secrets,services"
        assert kubectl("get", kinds, "--namespace", home, "--output=name") == ""

    return install


async def in_thread(function, *args, **options):
    """The loop must go on forwarding reviews."""
    return await anyio.to_thread.run_sync(lambda: function(*args, **options))


def kettle(name, volume):
    return Kettle(metadata=V1ObjectMeta(name=name), spec=KettleSpec(volume=volume))


@pytest.mark.parametrize(("flags", "replicas"), [((), 1), (SHARDED, 3)], ids=["alone", "shards"])
async def test_an_operator_whose_cache_needs_its_own_conversion_becomes_ready(
    flags, replicas, installed, rk_control_plane, rk_client, rk_namespace
):
    servers_of(rk_control_plane).crds.install_manifests([crd_for(KettleV1)])
    for litres in range(1, 13):
        metadata = V1ObjectMeta(name=f"old-{litres}")
        await rk_client.create(KettleV1(metadata=metadata, spec=KettleSpecV1(litres=litres)))

    async def are_reconciled():
        found = await rk_client.list(Kettle, namespace=rk_namespace)
        return sorted(one.status.seen or 0 for one in found) == list(range(1, 13))

    async with installed(*flags, replicas=replicas) as service:
        for pod in service.pods:
            await pod.wait_running()
        await eventually(are_reconciled, every=0.1)
        assert (await rk_client.create(kettle("new", 20))).spec.colour == "steel"
        assert (await rk_client.get(KettleV1, "new")).spec.litres == 20
        with pytest.raises(rk.ApiError, match="cannot be negative"):
            await rk_client.create(kettle("bad", -1))


async def test_three_replicas_rotate_leaf_and_authority_and_no_write_fails(
    installed, rk_control_plane, rk_client, tmp_path
):
    clock, writes, failures = tmp_path / "clock", [], []
    clock.write_text("0")

    async def write(volume):
        try:
            assert (await rk_client.apply(kettle("steady", volume))).spec.colour == "steel"
        except rk.ApiError as error:
            return error
        return None

    async def write_steadily():
        for volume in itertools.count(1):
            writes.append(volume)
            if error := await write(volume):
                failures.append(error)
            await anyio.sleep(0.02)

    async def stored():
        secret = await rk_client.get(Secret, "kettles-webhook-certificates", namespace=service.home)
        return decode_state(base64.b64decode(secret["data"][KEY]), "")

    async def after(days, has_happened):
        """Moves the clock, and waits until every replica has had a review since the step."""
        clock.with_suffix(".new").write_text(str(days * DAY))
        clock.with_suffix(".new").replace(clock)

        async def is_served():
            state = await stored()
            leaves = {await in_thread(served_by, pod) for pod in service.pods}
            return has_happened(state) and leaves == {state.leaf.certificate} and state

        state = await eventually(is_served, every=0.1)
        before = {pod: pod.connections for pod in service.pods}
        await eventually(lambda: all(pod.connections > before[pod] + 3 for pod in before))
        return state

    def served_by(pod):
        return ssl.get_server_certificate(("127.0.0.1", pod.port("webhooks")))

    async def has_written():
        return await write(0) is None

    async with installed(*SHARDED, replicas=3, KETTLES_CLOCK=str(clock)) as service:
        await eventually(has_written, timeout=120, every=0.1)  # With the first pod that is ready.
        async with background_tasks() as tasks:
            tasks.start_soon(write_steadily)
            await eventually(lambda: all(pod.is_ready for pod in service.pods), timeout=120)
            first = await after(0, bool)
            logs = "".join(pod.log.read_text() for pod in service.pods)
            assert logs.count("stored the webhooks' certificates") == 1

            renewed = await after(250, lambda state: state.leaf != first.leaf)
            assert renewed.authority == first.authority
            staged = await after(2500, lambda state: state.trusted_since)
            await after(2501, lambda state: state.authority == staged.successor)
            await after(2502, lambda state: state.bundle == staged.successor.certificate)
            # An upgrade applies the manifests again, which must not clear what was injected.
            await in_thread(rk_control_plane.kubectl, "apply", "-f-", input=service.text)
            last = await after(2502, lambda state: state.authority == staged.successor)

        assert failures == []
        assert sum(pod.connections for pod in service.pods) >= len(writes) > 10
        kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,crd"
        bundles = rk_control_plane.kubectl("get", kinds, "--output=jsonpath={..caBundle}").split()
        assert [base64.b64decode(one).decode() for one in bundles] == [last.bundle] * 4
        assert first.authority.certificate not in last.bundle


async def test_uninstalling_an_operator_that_is_down_leaves_nothing(
    installed, rk_control_plane, rk_client
):
    servers_of(rk_control_plane).crds.install_manifests([crd_for(Kettle)])
    await rk_client.create(kettle("left", 1))
    async with installed(replicas=0):
        pass


async def test_a_crd_that_waits_for_a_dead_conversion_is_freed_as_the_docs_say(
    installed, rk_control_plane, rk_client
):
    async def is_stuck():
        terminating = rk.find_condition(await rk_client.get(Crd, CRD), "Terminating")
        return terminating and terminating["reason"] == "InstanceDeletionFailed"

    servers_of(rk_control_plane).crds.install_manifests([crd_for(KettleV1)])
    await rk_client.create(KettleV1(metadata=V1ObjectMeta(name="old"), spec=KettleSpecV1()))
    async with installed(replicas=0):
        rk_control_plane.kubectl("delete", "crd", CRD, "--wait=false")
        await eventually(is_stuck, every=0.1)
        rk_control_plane.kubectl("patch", "crd", CRD, "--type=merge", "-p", NO_CONVERSION)


@pytest.mark.parametrize("way", [CLIENT_SIDE, "--server-side"])
async def test_an_upgrade_clears_the_webhooks_that_it_drops(
    way, installed, rk_control_plane, tmp_path
):
    kubectl = rk_control_plane.kubectl
    (tmp_path / "next.py").write_text(VALIDATOR_ALONE)
    async with installed(replicas=1, way=way) as service:
        await service.pods[0].wait_running()
        service.pods[0].kill()
        flags = "--name=kettles", f"--install-namespace={service.home}"
        upgrade = over_loopback(manifests(str(tmp_path / "next.py"), *flags), service.port)
        kubectl("apply", way, "-f-", input=upgrade)
        left = kubectl("get", "-f-", "--output=jsonpath={..service.path}", input=upgrade)
        assert left == "/validate-kettle"
