"""`rk_fleet`, used as an operator's tests would use it. They share two member planes."""

import asyncio

import attrs
import pytest
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from examples import config_copy
from examples.config_copy import ConfigCopy, ConfigCopySpec
from reconcilekit.runtime.fleet.kinds import classes_in_member
from reconcilekit.runtime.manager import spec_of
from reconcilekit.testing.harness import Harness
from tests.support.gadgets import Gadget, Noting, config_map, gadget
from tests.support.members import InFleet
from tests.test_docs import ROOT, import_page

PATIENT = rk.Fleet(namespace="fleet", timeout=30)


async def test_outage_credentials_removal_and_return(
    rk_run, rk_client, rk_fleet, rk_namespace, monkeypatch
):
    async def after_setting(value):
        await rk_client.apply(config_map(rk_namespace, "limits", value=value))
        await operator.settle()
        found = [await one.client.get_or_none(V1ConfigMap, "limits") for one in (paris, ohio)]
        status = (await rk_client.get(ConfigCopy, "it")).status
        states = {one.name: one.state for one in status.clusters}
        return [one and one.data["value"] for one in found], states

    monkeypatch.setattr(spec_of(config_copy.manager), "fleet", PATIENT)
    paris, ohio = await asyncio.gather(
        rk_fleet.join("paris", labels={"region": "eu"}), rk_fleet.join("ohio")
    )
    async with rk_run(config_copy.manager) as operator:
        spec = ConfigCopySpec("limits", {"region": "eu"})
        await rk_client.create(ConfigCopy(metadata=rk.ObjectMeta(name="it"), spec=spec))
        assert await after_setting("1") == (["1", None], {"paris": "Copied"})

        assert await rk_fleet.join("ohio", labels={"region": "eu"}) is ohio
        paris.proxy.refuse()
        assert await after_setting("2") == (["1", "2"], {"paris": "Down", "ohio": "Copied"})

        paris.proxy.heal()
        ohio.revoke_credentials()
        assert await after_setting("3") == (["3", "2"], {"paris": "Copied", "ohio": "Down"})

        await ohio.rotate_credentials()
        await paris.leave()
        await paris.rotate_credentials()  # That does not bring it back.
        await operator.settle()
        assert await after_setting("4") == (["3", "4"], {"ohio": "Copied"})

        await rk_fleet.join("paris")
        assert await after_setting("5") == (["5", "5"], {"paris": "Copied", "ohio": "Copied"})

        await rk_fleet.join("ohio", labels={})
        await operator.wait_gone(V1ConfigMap, "limits", cluster="ohio")
        with pytest.raises(AssertionError, match="limits in cluster paris did not go"):
            await operator.wait_gone(V1ConfigMap, "limits", cluster="paris", timeout=0)

    async with rk.Client.connect(kubeconfig=ohio.kubeconfig) as outdated:
        await outdated.list(V1ConfigMap, namespace=rk_namespace)
        await ohio.rotate_credentials()
        with pytest.raises(rk.ApiError) as refusal:
            await outdated.list(V1ConfigMap, namespace=rk_namespace)
        assert refusal.value.status == 401


async def test_members_get_the_crds_whether_they_join_before_or_after(
    rk_run, rk_fleet, rk_namespace
):
    async def note(obj, ctx):
        obj.status.note = ctx.cluster

    manager = rk.Manager(fleet=PATIENT)
    manager.add(reconciler := InFleet(note), in_fleet=True)
    early = await rk_fleet.join("early")
    async with rk_run(manager) as operator:
        late = await rk_fleet.join("late")
        for member in (early, late):
            obj = await member.client.create(gadget(rk_namespace))
            seen = await operator.wait_for(
                obj, cluster=member.name, until=lambda it: it.status.note
            )
            assert seen.status.note == member.name
        with pytest.raises(rk.SetupError, match="No cluster named 'paris' has joined"):
            await operator.wait_for(obj, cluster="paris")
    assert reconciler.clusters() == {"early", "late"}


async def test_a_later_test_has_the_same_plane_and_none_of_the_members(
    request, rk_control_plane, rk_client, rk_fleet, rk_reconcile, rk_namespace
):
    async def note(obj, ctx):
        obj.status.note = " ".join(ctx.clusters())

    harness = Harness(rk_control_plane, rk_control_plane.create_namespace())
    async with harness.fleet(request.getfixturevalue("_rk_pool")) as earlier:
        old = await earlier.join("old")
    assert (await rk_fleet.join("new")).plane is old.plane
    await rk_control_plane.install(Gadget)
    await rk_reconcile(Noting(note), await rk_client.create(gadget(rk_namespace)))
    assert (await rk_client.get(Gadget, "one")).status.note == "new"


async def test_a_provider_of_ones_own_still_names_the_members(
    rk_run, rk_fleet, rk_control_plane, rk_namespace
):
    class Provider:
        async def clusters(self, home):
            yield [rk.ClusterConfig(name="provided", kubeconfig=member.kubeconfig)]

    member = await rk_fleet.join("joined", plane=rk_control_plane)
    manager = rk.Manager(fleet=attrs.evolve(PATIENT, namespace=None, provider=Provider()))
    manager.add(reconciler := InFleet(), in_fleet=True)
    async with rk_run(manager) as operator:
        await member.client.create(gadget(rk_namespace))
        await operator.settle()
    assert (reconciler.clusters(), member.plane) == ({"provided"}, rk_control_plane)


async def test_a_pass_by_hand_that_needs_a_member_says_why_not(
    rk_reconcile, rk_client, rk_fleet, rk_control_plane, rk_namespace
):
    async def reach(obj, ctx):
        await ctx.client_for("paris").list(V1ConfigMap)

    await rk_control_plane.install(Gadget)
    await rk_fleet.join("paris", plane=rk_control_plane)
    obj = await rk_client.create(gadget(rk_namespace))
    in_fleet = rk.Manager(fleet=PATIENT)
    in_fleet.add(InFleet(), in_fleet=True)
    owning = Noting(owns=(rk.Watch(V1ConfigMap, in_fleet=True),), finalizer="example.com/it")
    for operator in (in_fleet, owning, Noting(reach)):
        with pytest.raises(rk.SetupError, match=r"needs a member.*Use rk_run"):
            await rk_reconcile(operator, obj)


@pytest.mark.parametrize(
    ("name", "labels", "words"),
    [
        ("Paris", None, "cannot name a cluster"),
        ("paris", "region=eu", "takes a dict"),
        ("paris", {"size": 3}, "^3, given for 'size', is not a label value"),
    ],
)
async def test_a_bad_name_or_label_is_refused(rk_fleet, name, labels, words):
    with pytest.raises(rk.SetupError, match=words):
        await rk_fleet.join(name, labels=labels)


@pytest.mark.parametrize(("in_fleet", "classes"), [(True, [ConfigCopy]), (None, [])])
def test_a_kind_that_is_only_permitted_in_members_is_installed_there(in_fleet, classes):
    manager = rk.Manager(fleet=PATIENT)
    manager.add(Noting(permissions=(rk.Permission(ConfigCopy, verbs=["get"], in_fleet=in_fleet),)))
    assert classes_in_member(spec_of(manager).declarations) == classes


async def test_the_test_in_the_docs_passes(rk_run, rk_client, rk_fleet):
    page = import_page(ROOT / "docs/fleets.md")
    await page.test_a_banner_reaches_a_member_after_its_outage(rk_run, rk_client, rk_fleet)
