"""What a webhook does to writes, as their authors see it."""

import asyncio
import json
import shlex
import sys

import anyio
import attrs
import pytest
from kubernetes_asyncio.client import V1Container, V1EnvVar, V1Namespace, V1Pod, V1Secret
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.testing.control_plane import servers_of
from tests.support.gadgets import config_map
from tests.support.reviews import GROUP, Retention, Vault, allow, manager_with, vault, webhook
from tests.support.waiting import eventually
from tests.test_docs import ROOT, blocks, import_page

ConfigMap = rk.Untyped.of("v1", "ConfigMap")


@pytest.fixture(scope="module", autouse=True)
def _vaults(control_plane):
    anyio.run(control_plane.install, Vault)


@pytest.fixture
def kubectl(control_plane, namespace, tmp_path):
    """Gives the exit code and stderr."""

    async def run(*args, obj=None):
        program = servers_of(control_plane).binaries.kubectl
        where = [f"--kubeconfig={control_plane.kubeconfig}", f"--namespace={namespace}"]
        cache = f"--cache-dir={tmp_path}"
        done = await anyio.run_process(
            [program, *where, cache, *args], input=json.dumps(obj).encode(), check=False
        )
        return done.returncode, done.stderr.decode().strip()

    return run


async def refusal(write):
    with pytest.raises(rk.ApiError) as raised:
        await write
    return raised.value


async def test_a_mutator_sets_changes_and_removes(rk_run, rk_client):
    async def mutate(obj, request):
        obj.spec.region = None if obj.spec.region == "none" else obj.spec.region or "eu"
        obj.spec.retention = obj.spec.retention or Retention(tier="cold")
        obj.metadata.labels["example.com/a-b"] = "set"
        obj.metadata.labels.pop("drop", None)

    async with rk_run(manager_with(webhook(mutate=mutate))):
        made = await rk_client.create(vault())
        assert made["spec"] == {"size": 1, "region": "eu", "retention": {"days": 7, "tier": "cold"}}
        change = {"spec": {"region": "none"}, "metadata": {"labels": {"drop": "1", "keep": "1"}}}
        changed = await rk_client.patch(made, change)
        assert "region" not in changed["spec"]
        assert changed["metadata"]["labels"] == {"example.com/a-b": "set", "keep": "1"}


@attrs.define
class PartOfRetention:
    days: int = 0


@attrs.define
class PartOfSpec:
    retention: PartOfRetention = attrs.Factory(PartOfRetention)
    region: str = "a default of the class alone"


@rk.resource(group=GROUP, version="v1", kind="Vault", external=True)
class PartOfVault(rk.Resource):
    spec: PartOfSpec


async def test_undeclared_fields_survive_and_the_classes_defaults_stay_out(rk_run, rk_client):
    async def mutate(obj, request):
        obj.spec.retention.days = 30

    async with rk_run(manager_with(webhook(PartOfVault, mutate=mutate))):
        whole = await rk_client.create(vault(size=5, retention={"tier": "hot"}))
        assert whole["spec"] == {"size": 5, "retention": {"days": 30, "tier": "hot"}}
        no_parent = await rk_client.create(vault("two"))
        assert no_parent["spec"] == {"size": 1, "retention": {"days": 30}}


async def test_a_pod_gets_a_sidecar_and_another_mutator_sees_it(rk_run, rk_client):
    async def add_variable(pod, request):
        for container in pod.spec.containers:
            container.env = container.env or [V1EnvVar(name="REGION", value="eu")]

    async def add_sidecar(pod, request):
        if pod.spec.containers[0].name != "proxy":
            pod.spec.containers.insert(0, V1Container(name="proxy", image="proxy"))

    app = {"name": "app", "image": "app", "resources": {"limits": {"cpu": "500m"}}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "app-"}}
    first = webhook(V1Pod, name="first", mutate=add_variable)
    async with rk_run(manager_with(first, webhook(V1Pod, name="second", mutate=add_sidecar))):
        made = await rk_client.create(pod | {"spec": {"containers": [app]}})
    proxy, app = made["spec"]["containers"]
    assert (proxy["name"], app["resources"]["limits"]) == ("proxy", {"cpu": "500m"})
    assert proxy["env"] == app["env"] == [{"name": "REGION", "value": "eu"}]


async def test_kubectl_shows_denials_with_their_fields_and_warnings(rk_run, rk_client, kubectl):
    async def validate(obj, request):
        if obj.spec.region == "old":
            request.warn("old is closing,\nso move\x1b[31m")
        if obj.spec.region == "mars":
            request.deny("is too far", field="spec.region")
        if obj.spec.region == "closed":
            raise rk.Denied("not today")
        if request.old and obj.spec.size < request.old.spec.size:
            raise rk.Denied("cannot shrink", field="spec.size")

    async def apply(**spec):
        return await kubectl("apply", "-f-", obj=vault(**spec))

    async with rk_run(manager_with(webhook(validate=validate))):
        assert await apply(size=5, region="old") == (0, r"Warning: old is closing, so move\x1b[31m")
        assert await apply(size=4) == (1, 'The Vault "one" is invalid: spec.size: cannot shrink')
        assert await apply(size=4, region="mars") == (
            1,
            'The Vault "one" is invalid: \n* spec.region: is too far\n* spec.size: cannot shrink',
        )
        code, text = await apply(size=5, region="closed")
        assert code == 1
        assert text.startswith("Error from server (Forbidden)")
        assert text.endswith("denied the request: not today")

        error = await refusal(rk_client.patch(Vault, "one", {"spec": {"size": 4}}))
        assert (type(error), error.fields) == (rk.Invalid, ("spec.size",))
        assert "spec.size: cannot shrink" in str(error)
    assert (await rk_client.get(Vault, "one")).spec.size == 5


async def test_a_delete_is_validated_on_the_stored_object_and_never_mutated(rk_run, rk_client):
    seen = []

    async def mutate(obj, request):
        seen.append(request.operation)

    async def validate(obj, request):
        if request.operation == "DELETE" and obj.spec.region == request.old.spec.region == "kept":
            raise rk.Denied("is kept")

    made = webhook(mutate=mutate, validate=validate, operations=("CREATE", "DELETE"))
    async with rk_run(manager_with(made)):
        await rk_client.create(vault(region="kept"))
        assert "is kept" in str(await refusal(rk_client.delete(Vault, "one")))
        assert "is kept" in str(await refusal(rk_client.delete_collection(Vault, everything=True)))
        await rk_client.patch(Vault, "one", {"spec": {"region": "eu"}})
        await rk_client.delete(Vault, "one")
    assert seen == ["CREATE"]


async def test_selectors_limit_what_is_reviewed(rk_run, rk_client, namespace):
    async def deny(obj, request):
        raise rk.Denied("reviewed")

    await rk_client.create(vault("leaving", labels={"tier": "gold"}))
    made = webhook(validate=deny, selector="tier in (gold)", namespace_selector="!exempt")
    async with rk_run(manager_with(made)):
        await rk_client.create(vault("plain"))
        assert "reviewed" in str(await refusal(rk_client.create(vault(labels={"tier": "gold"}))))
        unlabel = {"metadata": {"labels": {"tier": None}}}
        assert "reviewed" in str(await refusal(rk_client.patch(Vault, "leaving", unlabel)))

        async def is_let_through():
            try:
                return await rk_client.patch(Vault, "leaving", unlabel)
            except rk.Forbidden:
                return False

        await rk_client.patch(V1Namespace, namespace, {"metadata": {"labels": {"exempt": "1"}}})
        await eventually(is_let_through)


async def test_the_user_is_known_and_a_dry_run_has_no_effects(
    rk_run, rk_client, namespace, kubectl
):
    seen = []

    async def validate(obj, request):
        seen.append((request.user, "system:masters" in request.groups, request.dry_run))
        await request.client.create(config_map(None, obj.metadata.name))

    user = ("--as=builder", "--as-group=system:masters")
    async with rk_run(manager_with(webhook(validate=validate, side_effects=True))):
        assert await kubectl("create", "-f-", "--dry-run=server", *user, obj=vault()) == (0, "")
        assert await rk_client.get_or_none(ConfigMap, "one") is None
        assert await kubectl("create", "-f-", *user, obj=vault()) == (0, "")
        assert await rk_client.get_or_none(ConfigMap, "one")
    assert seen == [("builder", True, True), ("builder", True, False)]


async def test_reads_use_the_cache_and_go_live_for_other_types(rk_run, rk_client, namespace, proxy):
    async def validate(obj, request):
        limit = int((await request.client.get(ConfigMap, "limits"))["data"]["size"])
        assert await request.client.get_or_none(V1Secret, "absent") is None
        if obj.spec.size > limit:
            raise rk.Denied(f"is over {limit}", field="spec.size")

    await rk_client.create(config_map(namespace, "limits", size="3"))
    manager = manager_with(webhook(validate=validate, caches=(ConfigMap,)))
    async with rk_run(manager, kubeconfig=proxy.kubeconfig):
        assert "is over 3" in str(await refusal(rk_client.create(vault(size=4))))
    assert not proxy.seen(path="/configmaps/limits")
    assert len(proxy.seen(path="/secrets/absent")) == 1


@attrs.define
class StrictSpec:
    size: int = attrs.field(validator=attrs.validators.lt(10))
    region: str | None = None


@rk.resource(group=GROUP, version="v1", kind="Vault", external=True)
class StrictVault(rk.Resource):
    spec: StrictSpec


async def test_what_does_not_fit_the_class_is_never_admitted_unmutated(rk_run, rk_client):
    async def set_region(obj, request):
        obj.spec.region = "eu"

    async def repair(obj, request):
        obj["spec"]["size"] = 1

    await rk_client.create(vault("stored", size=50))
    strict = webhook(StrictVault, mutate=set_region)
    later = webhook(rk.Untyped.of(f"{GROUP}/v1", "Vault"), name="z", mutate=repair, selector="fix")
    deletes = webhook(StrictVault, name="deletes", validate=allow, operations=("DELETE",))
    async with rk_run(manager_with(strict, later, deletes)):
        by_server = await refusal(rk_client.create(vault(size="large")))
        assert by_server.fields == ("spec.size",)
        assert "webhook" not in str(by_server)

        by_us = await refusal(rk_client.create(vault(size=4321)))
        assert "denied the request: spec " in str(by_us)
        assert "4321" not in str(by_us).partition("denied")[2]

        repaired = await rk_client.create(vault(size=50, labels={"fix": "1"}))
        assert repaired["spec"] == {"size": 1, "region": "eu"}
        assert not repaired["metadata"].get("annotations")

        await rk_client.delete(Vault, "stored", dry_run=True)
        mended = await rk_client.patch(Vault, "stored", {"spec": {"size": 2}})
        assert (mended.spec.size, mended.spec.region) == (2, "eu")


async def raises(secret):
    raise KeyError(secret.data["password"])


async def exits(secret):
    sys.exit(secret.data["password"])


async def is_cancelled(secret):
    raise asyncio.CancelledError(secret.data["password"])


async def returns(secret):
    return False


async def spoils(secret):
    secret.data["password"] += "\ud800"


async def hangs(secret):
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


def secret(name):
    data = {"password": "aHVudGVyMg=="}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


async def test_a_handler_that_fails_costs_one_review_and_leaks_nothing(rk_run, rk_client):
    faults = {
        raises: "raised KeyError",
        exits: "raised SystemExit",
        is_cancelled: "raised CancelledError",
        returns: "raised DecodeError",
        spoils: "raised UnicodeEncodeError",
        hangs: "took more than 1.5 s",
    }
    by_name = {one.__name__.replace("_", "-"): one for one in faults}

    async def mutate(obj, request):
        return await by_name[obj.metadata.name](obj) if obj.metadata.name in by_name else None

    async with rk_run(manager_with(webhook(V1Secret, mutate=mutate, timeout=2))):
        with capture_logs() as logs:
            errors = [await refusal(rk_client.create(secret(name))) for name in by_name]
        await rk_client.create(secret("fine"))
    for error, problem in zip(errors, faults.values(), strict=True):
        assert f"Its `mutate` {problem}. See the operator's log" in str(error)
    lines = {one["key"].rpartition("/")[2]: one for one in logs if one.get("webhook") == "secret"}
    assert list(lines) == list(by_name)
    assert lines["raises"]["at"][-1].endswith("in raises")
    assert any(place.endswith("in hangs") for place in lines["hangs"]["at"])
    assert lines["raises"]["error"].startswith("KeyError. Its text is left out")
    assert "must return None" in lines["returns"]["error"]
    assert not any(text in f"{logs} {errors}" for text in ("aHVudGVyMg", "hunter2"))


async def test_ignore_lets_a_failure_through_with_a_warning_but_never_a_denial(
    rk_run, rk_client, kubectl
):
    async def deny():
        raise rk.Denied("from a task")

    async def mutate(obj, request):
        obj.spec.region = "half done"
        if obj.metadata.name == "denied":
            request.deny("came first")
        if obj.metadata.name == "group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(deny())
                tasks.create_task(deny())
        raise OSError

    async with rk_run(manager_with(webhook(mutate=mutate, failure_policy="Ignore"))):
        code, text = await kubectl("create", "-f-", obj=vault())
        assert code == 0
        assert text.startswith("Warning: The webhook vault was skipped. Its `mutate` raised OSE")
        assert (await rk_client.get(Vault, "one")).spec.region is None
        assert "came first" in str(await refusal(rk_client.create(vault("denied"))))
        assert "from a task" in str(await refusal(rk_client.create(vault("group"))))


async def test_an_update_of_the_largest_object_is_reviewed(rk_run, rk_client, namespace):
    async def mutate(obj, request):
        obj["data"]["was"] = str(len(request.old["data"]["text"]) if request.old else 0)

    async with rk_run(manager_with(webhook(ConfigMap, mutate=mutate))):
        made = await rk_client.create(config_map(namespace, text="x" * 1_000_000))
        changed = await rk_client.patch(made, {"data": {"text": "y" * 1_000_000}})
    assert changed["data"]["was"] == "1000000"


async def test_the_manuals_webhooks_do_what_it_shows(rk_run, rk_client, namespace, kubectl):
    path = ROOT / "docs/webhooks.md"
    page = import_page(path)
    await rk_client.patch(V1Namespace, namespace, {"metadata": {"labels": {"images": "checked"}}})
    await rk_client.create(config_map(namespace, "allowed-images", app="good"))
    await page.test_a_backup_cannot_shrink(rk_run, rk_client)

    command, output = next(blocks(path, "console")).strip().splitlines()
    containers = [{"name": image, "image": image} for image in ("good", "bad")]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "one"}}
    async with rk_run(page.manager):
        assert await kubectl(*shlex.split(command)[2:]) == (1, output)
        error = await refusal(rk_client.create(pod | {"spec": {"containers": containers}}))
    assert error.fields == ("spec.containers[1].image",)
