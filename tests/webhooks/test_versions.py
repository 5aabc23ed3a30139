"""Several versions of a kind, on the real API server."""

import json
import types

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.cli.manifests import crds_of
from reconcilekit.model.versions import versions_by_kind
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.webhooks import converting
from tests.support.versions import (
    GROUP,
    STASH,
    V1,
    V2,
    V3,
    SpecV1,
    Volume,
    VolumeV1,
    VolumeV3,
    down,
    kinds,
    new_manager,
    picky_down,
    unchanged,
    up,
    volume,
)
from tests.test_docs import ROOT, import_page


def untyped(api_version):
    return rk.Untyped.of(api_version, "Volume")


async def test_old_and_new_clients_share_an_object_and_lose_nothing(
    rk_run, rk_client, control_plane, namespace
):
    def apply(manager, wire):
        flags = "--server-side", f"--field-manager={manager}", f"--namespace={namespace}"
        return anyio.to_thread.run_sync(
            lambda: control_plane.kubectl("apply", *flags, "-f-", input=json.dumps(wire))
        )

    async def stored():
        return await rk_client.get(untyped(V2), "data")

    async with rk_run(new_manager()):
        mounts = [{"name": "a", "readOnly": True}]
        await rk_client.create(volume(V2, capacity=1, zones=["a", "b"], replicas=3, mounts=mounts))
        wanted = (await stored())["spec"]

        old = await rk_client.get(VolumeV1, "data")
        assert (old.spec.size, old.spec.zone) == (1, "a")
        old.spec.size = wanted["capacity"] = 2
        await rk_client.replace(old)
        assert (await stored())["spec"] == wanted
        assert "annotations" not in (await stored())["metadata"]

        await rk_client.patch(VolumeV1, "data", {"spec": {"zone": "c"}})
        await rk_client.patch(VolumeV1, "data", {"status": {"seen": "1"}}, subresource="status")
        wanted["zones"] = ["c"]
        assert (await stored())["spec"] == wanted

        await apply("old", volume(V1, legacy="kept", mounts=[{"name": "b"}]))
        await apply("newest", volume(V3, tier="gold"))
        await apply("new", volume(V2, notes="hello", mounts=[{"name": "c", "readOnly": True}]))
        await apply("new", volume(V2, notes="hello", mounts=[{"name": "c"}]))
        assert {"name": "c"} in (await stored())["spec"]["mounts"]
        await apply("new", volume(V2, notes="hello"))
        settled = await stored()
        assert settled["spec"] == wanted | {"notes": "hello", "mounts": [*mounts, {"name": "b"}]}
        assert (await rk_client.get(VolumeV1, "data")).spec.legacy == "kept"
        assert (await rk_client.get(VolumeV3, "data")).spec.tier == "gold"

        await rk_client.replace(await rk_client.get(VolumeV1, "data"))
        assert await stored() == settled

        await apply("old", volume(V1))
        assert (await stored())["spec"] == wanted | {"notes": "hello"}
        assert (await rk_client.get(VolumeV1, "data")).spec.legacy is None
        assert (await rk_client.get(VolumeV3, "data")).spec.tier == "gold"

        await apply("new", volume(V2))
        assert (await stored())["spec"] == wanted

        await rk_client.patch(Volume, "data", {"metadata": {"annotations": {STASH: "{"}}})
        assert (await rk_client.get(VolumeV3, "data")).spec.tier is None


class Marks(rk.Reconciler[VolumeV1]):
    async def reconcile(self, obj, ctx):
        obj.status.seen = f"{obj.spec.size} in {obj.spec.zone}"


async def test_what_cannot_be_converted_is_refused_and_an_older_such_object_fails_alone(
    rk_run, rk_client, control_plane, namespace
):
    await control_plane.install(VolumeV1, Volume, VolumeV3)
    await rk_client.create(volume(V2, "bad", capacity=13))
    await rk_client.create(volume(V2, "good", capacity=1, zones=["a", "b"], replicas=2))
    manager = new_manager(down=picky_down)
    manager.add(Marks())
    problem = f"Volume {namespace}/%s cannot be converted from v2 to v1: picky_down raised"

    async with rk_run(manager) as operator:
        await operator.settle(allow_failures=True)
        (((_, key), error),) = manager.failures().items()
        assert key.name == "bad"
        assert problem % "bad" in error
        good = await rk_client.get(Volume, "good")
        assert (good.status.seen, good.spec.zones, good.spec.replicas) == ("1 in a", ["a", "b"], 2)
        with pytest.raises(rk.ApiError, match=problem % "bad"):
            await rk_client.get(VolumeV1, "bad")

        for api_version in (V2, V3):
            with pytest.raises(rk.ApiError, match=problem % "new"):
                await rk_client.create(volume(api_version, "new", capacity=13))
        with pytest.raises(rk.ApiError, match=problem % "good"):
            await rk_client.patch(Volume, "good", {"spec": {"capacity": 13}})
        with pytest.raises(rk.ApiError, match="annotations would take"):
            await rk_client.create(volume(V2, "new", capacity=1, notes="x" * 300_000))
        assert await rk_client.get_or_none(Volume, "new") is None

        await rk_client.patch(Volume, "bad", {"spec": {"zones": ["z"]}})
        await rk_client.patch(Volume, "bad", {"spec": {"capacity": 14}})
        await operator.wait_for(Volume, "bad", until=lambda one: one.status.seen == "14 in z")
        await operator.settle()

        await rk_client.delete(Volume, "good")
        await operator.settle()
        assert [
            one.spec.size for one in await manager.client.list(VolumeV1, namespace=namespace)
        ] == [14]


async def test_a_new_version_can_be_reconciled_while_the_old_one_is_stored(rk_run, rk_client):
    classes = first, hub, _ = kinds(group := f"early.{GROUP}", storage="v1")

    class Counts(rk.Reconciler[hub]):
        async def reconcile(self, obj, ctx):
            passes.append(obj.spec.replicas)
            obj.status.seen = str(obj.spec.replicas)

    passes, manager = [], new_manager(classes)
    manager.add(Counts())
    async with rk_run(manager) as operator:
        await rk_client.create(volume(f"{group}/v2", capacity=1, replicas=2))
        await operator.settle()
        await rk_client.patch(hub, "data", {"spec": {"replicas": 3}})
        await operator.settle()
        assert passes == [2, 3]
        assert (await rk_client.get(first, "data")).status.seen == "3"


async def test_a_converter_is_not_given_the_null_of_an_object_that_apply_has_emptied(
    rk_run, rk_client
):
    async with rk_run(new_manager()):
        await rk_client.apply(volume(V2, capacity=1))
        await rk_client.patch(VolumeV1, "data", {"status": {"seen": "1"}}, subresource="status")
        with pytest.raises(rk.Invalid, match=r"spec(\.capacity)?: Required value"):
            await rk_client.apply(volume(V2))


class Older(rk.Webhook[VolumeV1]):
    operations = ("CREATE", "UPDATE", "DELETE")

    async def mutate(self, obj, request):
        obj.spec.zone, obj.spec.legacy = obj.spec.zone or "a", "set"

    async def validate(self, obj, request):
        if request.operation != "DELETE" and obj.spec.size > 99:
            raise rk.Denied("is too large", field="spec.size")


async def test_a_mutator_of_another_version_hides_no_invalid_value(rk_run, rk_client):
    manager = new_manager()
    manager.add_webhook(Older())
    async with rk_run(manager):
        for name, value in [("replicas", 9), ("replicas", "x"), ("zones", ["a", 5]), ("zones", 3)]:
            with pytest.raises(rk.Invalid, match=f"spec.{name}"):
                await rk_client.create(volume(V2, capacity=1, **{name: value}))
        with pytest.raises(rk.Invalid, match="is too large"):
            await rk_client.create(volume(V3, capacity=100))

        made = await rk_client.create(volume(V2, capacity=1, replicas=2))
        assert made["spec"] == {"capacity": 1, "replicas": 2, "zones": ["a"]}
        await rk_client.create(volume(V3, "newest", capacity=1, tier="gold"))
        for name in ("data", "newest"):
            spec = (await rk_client.get(VolumeV1, name)).spec
            assert (spec.zone, spec.legacy) == ("a", "set")
        assert (await rk_client.get(VolumeV3, "newest")).spec.tier == "gold"


async def test_a_webhook_of_another_version_lets_an_unconvertible_object_be_mended_or_deleted(
    rk_run, rk_client, control_plane
):
    await control_plane.install(VolumeV1, Volume, VolumeV3)
    for name in ("mended", "deleted"):
        await rk_client.create(volume(V2, name, capacity=13))
    manager = rk.Manager()
    manager.add_webhook(Older())
    manager.add_conversion(VolumeV1, Volume, up=up, down=picky_down)
    manager.add_conversion(VolumeV3, Volume, up=unchanged, down=unchanged)
    async with rk_run(manager):
        with pytest.raises(rk.ApiError, match="picky_down raised"):
            await rk_client.create(volume(V2, "new", capacity=13))
        mended = await rk_client.patch(Volume, "mended", {"spec": {"capacity": 14}})
        assert mended.spec.zones == ["a"]
        await rk_client.delete(Volume, "deleted")
        assert await rk_client.get_or_none(Volume, "deleted") is None


async def test_one_pass_can_be_run_in_a_version_that_is_not_stored(
    rk_reconcile, rk_client, control_plane, namespace
):
    await control_plane.install(VolumeV1, Volume, VolumeV3)
    await rk_client.create(volume(V2, capacity=1, zones=["a", "b"]))
    manager = new_manager()
    manager.add(Marks())
    metadata = rk.ObjectMeta(name="data", namespace=namespace)
    await rk_reconcile(manager, VolumeV1(metadata=metadata, spec=SpecV1(size=1)))
    assert (await rk_client.get(Volume, "data")).status.seen == "1 in a"


def test_each_converted_kind_gets_one_check_with_a_name_of_its_own():
    manager, (first, hub, _) = new_manager(), kinds(f"other.{GROUP}")
    manager.add_conversion(first, hub, up=up, down=down)
    names = [one.name for one in spec_of(manager).webhooks]
    assert names == ["volume-versions", "volume-versions-2"]


def test_printing_a_crd_warns_of_a_version_that_nothing_converts(capsys):
    def warnings(**names):
        crds_of(types.SimpleNamespace(**names))
        return capsys.readouterr().err

    @rk.resource(group=GROUP, version="v4", kind="Volume")
    class Same(Volume): ...

    assert warnings(manager=new_manager()) == warnings(a=Volume, b=Same) == ""
    assert "VolumeV1, so the API server will lose spec.size" in warnings(a=VolumeV1, b=Volume)
    assert "Same, so requests that involve it will fail" in warnings(manager=new_manager(), a=Same)


async def review(*objects, desired=V1):
    request = {"uid": "1", "desiredAPIVersion": desired, "objects": objects}
    body = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request}
    kinds = versions_by_kind(spec_of(new_manager()).conversions)
    _, reply = await converting.review(kinds, json.dumps(body).encode())
    return json.loads(reply)["response"]


async def test_a_review_of_many_objects_keeps_their_order():
    response = await review(*(volume(V2, capacity=size) for size in range(40)))
    assert response["convertedObjects"] == [volume(V1, size=size) for size in range(40)]


async def test_a_kind_or_version_that_has_no_converter_fails_with_the_way_out():
    for response in (await review(volume("other/v2")), await review(volume(V2), desired="x/v9")):
        assert response["result"]["status"] == "Failure"
        assert "Call manager.add_conversion" in response["result"]["message"]


@pytest.mark.parametrize(
    "obj", [None, {}, volume(2), volume(V2) | {"metadata": {"annotations": ["a"]}}]
)
async def test_a_malformed_review_is_refused(obj):
    with pytest.raises(ValueError, match="no ConversionReview"):
        await review(obj)


def test_the_manuals_versions_pass_its_own_test():
    import_page(ROOT / "docs/versions.md").test_vaults_convert_without_loss()
