"""What the generated configurations let through while the operator is down, and what not."""

import socket

import pytest
import yaml

import reconcilekit as rk
from reconcilekit.testing import ControlPlane, KubectlError
from tests.support.kettles import GROUP, Kettle, KettleSpec, KettleV1
from tests.support.service import manifests, over_loopback
from tests.support.waiting import eventually

OPERATOR = """
import reconcilekit as rk

manager = rk.Manager()
for api_version, kinds in {
    "v1": "Pod ConfigMap Secret Service ServiceAccount Namespace",
    "apps/v1": "Deployment ReplicaSet",
    "rbac.authorization.k8s.io/v1": "Role RoleBinding ClusterRole ClusterRoleBinding",
    "coordination.k8s.io/v1": "Lease",
}.items():
    for kind in kinds.split():
        class Guard(rk.Webhook[rk.Untyped.of(api_version, kind)]):
            operations = ("CREATE", "UPDATE", "DELETE")
            async def mutate(self, obj, request): ...
            async def validate(self, obj, request): ...
        manager.add_webhook(Guard())
"""
CONVERTING = """
import reconcilekit as rk
from tests.support.kettles import Kettle, KettleV1, down, up

class Older(rk.Webhook[KettleV1]):
    async def mutate(self, obj, request): ...
    async def validate(self, obj, request): ...

manager = rk.Manager()
manager.add_conversion(KettleV1, Kettle, up=up, down=down)
manager.add_webhook(Older())
"""
HOME = "guard-system"
DOWN = "failed calling webhook"
ConfigMap, Pod = rk.Untyped.of("v1", "ConfigMap"), rk.Untyped.of("v1", "Pod")
Lease = rk.Untyped.of("coordination.k8s.io/v1", "Lease")
ReplicaSet = rk.Untyped.of("apps/v1", "ReplicaSet")


@pytest.fixture(scope="module")
def control_plane():
    """Not the shared one, which these webhooks would block."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """With a Service that leads to a port of ours where nothing listens."""
    file = tmp_path_factory.mktemp("operator") / "guard.py"
    file.write_text(OPERATOR)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield over_loopback(manifests(str(file)), closed.getsockname()[1])


async def is_blocked(write):
    try:
        await write
    except rk.ApiError as error:
        if DOWN not in str(error):
            raise
        return True
    return False


@pytest.fixture
async def down(control_plane, client, printed):
    """Gives a ConfigMap with finalizers, made before the webhooks were."""
    metadata = {"generateName": "held-", "namespace": "default", "labels": {"a": "1"}}
    metadata["finalizers"] = ["example.com/a", "example.com/b"]
    held = await client.create(ConfigMap(metadata=metadata, data={"a": "1"}))

    def blocks():
        return is_blocked(client.patch(held, {"data": {"a": "2"}}, dry_run=True))

    control_plane.kubectl("apply", "-f-", input=printed)
    await eventually(blocks)
    yield held
    control_plane.kubectl("delete", "-f-", "--wait=false", input=without_namespace(printed))
    await eventually(lambda: is_open_for_new(client))


async def is_open_for_new(client):
    new = ConfigMap(metadata={"name": "new", "namespace": "default"})
    return not await is_blocked(client.create(new, dry_run=True))


def without_namespace(printed):
    """No controller here would finish deleting it."""
    return yaml.safe_dump_all(
        one for one in yaml.safe_load_all(printed) if one["kind"] != "Namespace"
    )


async def test_only_an_update_that_just_removes_finalizers_goes_through(down, client):
    fewer = {"finalizers": ["example.com/a"]}
    for patch in (
        {"metadata": {"labels": {"a": "2"}}},
        {"metadata": {"finalizers": ["example.com/a", "example.com/b", "example.com/c"]}},
        {"metadata": {"finalizers": ["example.com/c"]}},
        {"metadata": fewer | {"labels": {"a": "2"}}},
        {"metadata": fewer | {"labels": None}},
        {"metadata": fewer | {"annotations": {"a": "1"}}},
        {"metadata": fewer, "data": {"a": "2"}},
        {"metadata": fewer, "data": None},
        {"metadata": fewer, "immutable": True},
    ):
        assert await is_blocked(client.patch(down, patch)), patch

    last = await client.patch(down, {"metadata": fewer})
    del last["metadata"]["finalizers"]
    assert "finalizers" not in (await client.replace(last))["metadata"]


async def test_the_operator_can_be_started_and_upgraded_but_its_label_opens_nothing_else(
    down, client, control_plane, printed
):
    documents = list(yaml.safe_load_all(printed))
    (workload,) = (one["spec"] for one in documents if one["kind"] == "Deployment")
    labels, spec = workload["template"]["metadata"]["labels"], workload["template"]["spec"]

    def pod(namespace, labels):
        metadata = {"generateName": "pod-", "namespace": namespace, "labels": labels}
        return Pod(metadata=metadata, spec=spec)

    del workload["strategy"]
    metadata = {"name": "guard-1", "namespace": HOME, "labels": labels}
    await client.create(ReplicaSet(metadata=metadata, spec=workload))
    await client.create(ConfigMap(metadata={"name": "kube-root-ca.crt", "namespace": HOME}))
    await client.create(Lease(metadata={"name": "kube-scheduler", "namespace": "kube-system"}))
    await client.create(pod(HOME, labels))
    control_plane.kubectl("annotate", "-f-", "release=2", input=printed)

    spec = spec | {"serviceAccountName": "default"}
    assert await is_blocked(client.create(pod("default", labels)))
    assert await is_blocked(client.create(pod(HOME, {})))
    with pytest.raises(KubectlError, match=DOWN):
        control_plane.kubectl("create", "namespace", "other")


async def test_a_converted_kinds_finalizers_can_be_removed_whichever_version_is_reviewed(
    control_plane, client, tmp_path
):
    await control_plane.install(KettleV1, Kettle)
    metadata = rk.ObjectMeta(name="held", namespace="default", finalizers=[f"{GROUP}/a"])
    held = await client.create(Kettle(metadata=metadata, spec=KettleSpec(volume=1)))
    await client.delete(held)
    (tmp_path / "older.py").write_text(CONVERTING)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        text = over_loopback(manifests(str(tmp_path / "older.py")), closed.getsockname()[1])
        control_plane.kubectl("apply", "-f-", input=text)
        try:
            edit = {"spec": {"volume": 2}}
            await eventually(lambda: is_blocked(client.patch(held, edit, dry_run=True)))
            await client.patch(held, {"metadata": {"finalizers": None}})
            assert await client.get_or_none(Kettle, "held", namespace="default") is None
        finally:
            control_plane.kubectl("delete", "-f-", "--wait=false", input=without_namespace(text))
