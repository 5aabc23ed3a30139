"""The test kit installs and mends the CRDs of an operator's classes, and leaves all others."""

import json

import attrs
import pytest

import reconcilekit as rk
from reconcilekit.testing.control_plane import servers_of
from tests.support.foreign import foreign_crd
from tests.support.gadgets import Gadget, Noting

Crd = rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")


@attrs.define
class Spec:
    secret_name: str = ""


@attrs.define
class Status:
    note: str = ""


def view_of(group, **options):
    @rk.resource(group=group, version="v1", **options)
    class Certificate(rk.Resource):
        spec: Spec
        status: Status = attrs.Factory(Status)

    return Certificate


def reconciler_of(cls):
    class Noter(rk.Reconciler[cls]):
        async def reconcile(self, obj, ctx):
            obj.status.note = "seen"

    return Noter()


@pytest.fixture
def group(namespace):
    return f"{namespace}.example.com"


async def spec_fields(client, group):
    [version] = (await client.get(Crd, f"certificates.{group}"))["spec"]["versions"]
    return set(version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"])


@pytest.mark.parametrize(
    ("domain", "options"),
    [("example.com", {}), ("example.com", {"external": True}), ("k8s.io", {})],
)
async def test_objects_of_another_projects_kind_keep_their_fields(
    control_plane, rk_client, rk_run, rk_reconcile, namespace, domain, options
):
    group = f"{namespace}.{domain}"
    view, whole = view_of(group, **options), rk.Untyped.of(f"{group}/v1", "Certificate")
    await rk_client.create(foreign_crd(group))
    await control_plane.install(view)
    spec = {"secretName": "tls", "issuer": "acme"}
    stored = await rk_client.create(whole(metadata={"name": "a"}, spec=spec))
    await rk_reconcile(reconciler_of(view), stored)
    async with rk_run(reconciler_of(view)) as operator:
        await operator.settle()
    stored = await rk_client.get(whole, "a")
    assert (stored["spec"], stored["status"]) == (spec, {"note": "seen"})


@pytest.mark.parametrize(
    "command",
    [
        "apply",
        "apply --server-side",
        "apply --server-side --force-conflicts --field-manager=helm",
        "replace",
    ],
)
async def test_a_crd_that_is_installed_over_a_generated_one_stays(
    control_plane, client, group, command
):
    await control_plane.install(view := view_of(group))
    control_plane.kubectl(*command.split(), "-f-", input=json.dumps(foreign_crd(group)))
    await control_plane.install(view)
    assert await spec_fields(client, group) == {"secretName", "issuer"}


async def test_a_generated_crd_is_mended_and_updated(control_plane, client, group):
    await control_plane.install(view := view_of(group))
    edit = {"spec": {"versions": foreign_crd(group)["spec"]["versions"]}}
    await client.patch(await client.get(Crd, f"certificates.{group}"), edit)
    await control_plane.install(view)
    assert await spec_fields(client, group) == {"secretName"}

    await control_plane.install(view_of(group, short_names=["crt"]))
    assert (await client.get(Crd, f"certificates.{group}"))["spec"]["names"]["shortNames"]


async def test_a_kind_that_is_served_under_another_plural_gets_no_crd(control_plane, client, group):
    servers_of(control_plane).crds.install_manifests([foreign_crd(group, plural="certs")])
    await control_plane.install(view_of(group))
    assert await client.get_or_none(Crd, f"certificates.{group}") is None


async def test_a_missing_kind_of_a_protected_group_gets_a_stand_in(rk_client, rk_run, namespace):
    view = view_of(f"{namespace}.networking.k8s.io")
    async with rk_run(reconciler_of(view)) as operator:
        made = await rk_client.create(view(metadata=rk.ObjectMeta(name="a"), spec=Spec()))
        await operator.wait_for(made, until=lambda one: one.status.note == "seen")


async def test_a_class_may_view_a_built_in_kind(rk_client, rk_run):
    @rk.resource(group="networking.k8s.io", version="v1")
    class NetworkPolicy(rk.Resource):
        spec: dict[str, object]

    async with rk_run(Noting(owns=(NetworkPolicy,))) as operator:
        await operator.settle()
    assert await rk_client.get_or_none(Crd, "networkpolicies.networking.k8s.io") is None


async def test_an_external_class_is_never_installed(control_plane, client, rk_run, group):
    view = view_of(group, external=True)
    with pytest.raises(rk.SetupError, match=r"Certificate .* is external.*crds="):
        await control_plane.install(view)
    optional = rk.Watch(view, to=lambda obj, cache: [], optional=True)
    async with rk_run(Noting(watches=(optional,))) as operator:
        await operator.settle()
    assert await client.get_or_none(Crd, f"certificates.{group}") is None


@pytest.mark.parametrize(
    ("domain", "options", "is_reconciled", "is_offered"),
    [
        ("example.com", {}, True, True),
        ("example.com", {"external": False}, False, True),
        ("example.com", {}, False, False),
        ("example.com", {"external": True}, True, False),
        ("k8s.io", {}, True, False),
    ],
)
async def test_only_a_missing_kind_of_our_own_is_offered_the_generated_crd(
    control_plane, domain, options, is_reconciled, is_offered
):
    await control_plane.install(Gadget)
    view = view_of(f"absent.{domain}", **options)
    manager = rk.Manager(kubeconfig=control_plane.kubeconfig)
    manager.add(reconciler_of(view) if is_reconciled else Noting(owns=(view,)))
    with pytest.raises(rk.KindNotServed, match="Certificate") as raised:
        await manager.serve()
    assert ("reconcilekit crds" in str(raised.value)) == is_offered
    assert ("the project that defines it" in str(raised.value)) != is_offered
