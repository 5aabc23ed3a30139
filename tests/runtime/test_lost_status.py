"""A status is stored, or the operator says that it was not, whatever happens to the CRD."""

import json
import secrets

import anyio
import attrs
import pytest

import reconcilekit as rk
from reconcilekit.model.crd import crd_for
from tests.support.gadgets import NO_RETRIES, QUICK_RETRIES, running
from tests.support.looking import Port
from tests.support.waiting import eventually

CRD = rk.Untyped.of("apiextensions.k8s.io/v1", "CustomResourceDefinition")
EVENT = rk.Untyped.of("v1", "Event")
VERSION = "/spec/versions/0"
STATUS = f"{VERSION}/schema/openAPIV3Schema/properties/status/properties"


@attrs.define
class Part:
    name: str
    size: int | None = None


@attrs.define
class Status:
    phase: str = ""
    external_id: str = ""
    enabled: bool = True
    parts: list[Part] = attrs.Factory(list)


class Kind:
    """A CRD that one test may edit."""

    def __init__(self, client, namespace):
        @rk.resource(group=f"g{secrets.token_hex(4)}.example.com", version="v1")
        class Thing(rk.Resource):
            turn: int = 0
            status: Status = attrs.Factory(Status)

        self.cls, self.client, self.namespace = Thing, client, namespace
        self.crd = crd_for(Thing)

    async def create(self, *removed):
        await self.client.create(self.crd)
        await self.edit(*({"op": "remove", "path": path} for path in removed))

        async def created():
            try:
                metadata = rk.ObjectMeta(name="one", namespace=self.namespace)
                return await self.client.create(self.cls(metadata=metadata))
            except rk.KindNotServed:
                return None

        return await eventually(created)

    async def edit(self, *operations):
        await self.client.patch(CRD, self.crd["metadata"]["name"], operations, strategy="json")

    async def set_subresource(self, is_on):
        value = {"status": {}} if is_on else {}
        await self.edit({"op": "add", "path": f"{VERSION}/subresources", "value": value})
        path = f"/apis/{self.crd['spec']['group']}/v1"

        async def is_told():
            return (
                b"things/status" in await self.client._rest.connection.request("GET", path)
            ) == is_on

        await eventually(is_told)

    async def stored(self):
        return await self.client.get(self.cls, "one", namespace=self.namespace)

    def reconciler(self, act):
        class Reconciler(rk.Reconciler[self.cls]):
            async def reconcile(self, obj, ctx):
                return await act(obj, ctx)

        return Reconciler()


@pytest.fixture
def kind(client, namespace):
    return Kind(client, namespace)


async def test_a_pruned_field_is_named_in_the_log_an_event_and_why(kind, new_manager, capsys):
    async def act(obj, ctx):
        obj.status.phase, obj.status.external_id = "Ready", "id-1"

    await kind.create(f"{STATUS}/externalId")
    capsys.readouterr()  # The test's own client was warned too.
    port = Port()
    manager = new_manager(http=port.address)
    manager.add(kind.reconciler(act))
    async with running(manager):
        await manager.wait_settled()
        await kind.client.patch(await kind.stored(), {"turn": 1})
        await manager.wait_settled()
        _, why = await port.get(f"/debug/why?kind=thing&namespace={kind.namespace}&name=one")
        assert not manager.failures()  # A retry would only make the outside thing again.

    assert "status.externalId" in why
    [event] = await kind.client.list(EVENT, namespace=kind.namespace)
    assert (event["type"], event["reason"]) == ("Warning", "StatusPruned")
    assert "status.externalId" in event["message"]
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    warned = [line["warning"] for line in lines if line["event"] == "the API server warns"]
    assert warned.count('unknown field "status.externalId"') == 1
    assert (await kind.stored()).status.phase == "Ready"


@pytest.mark.parametrize(
    ("removed", "status", "lost"),
    [
        ("externalId", Status(external_id="id-1"), ("status.externalId",)),
        ("enabled", Status(enabled=False), ("status.enabled",)),
        ("parts/items/properties/size", Status(parts=[Part("a", 0)]), ("status.parts[0].size",)),
        ("parts/items", Status(parts=[Part("a")]), ("status.parts[0].name",)),
        ("enabled", Status(phase="It reads back as it was meant."), ()),
    ],
)
async def test_save_raises_for_what_would_not_read_back(kind, operate, removed, status, lost):
    found = []

    async def act(obj, ctx):
        obj.status = attrs.evolve(status)
        try:
            await ctx.save(obj)
        except rk.Invalid as error:
            found.extend(error.fields)
        assert obj.status == status

    paths = (
        [f"{removed}/properties/name", f"{removed}/required"] if "name" in str(lost) else [removed]
    )
    await kind.create(*(f"{STATUS}/{path}" for path in paths))
    async with operate(kind.reconciler(act), backoff=NO_RETRIES) as manager:
        await manager.wait_settled()
        assert not manager.failures() or "name" in str(lost)  # Then it cannot be read again.
    assert tuple(found) == lost


@pytest.mark.parametrize("way", ["end", "save", "patch_status"])
@pytest.mark.parametrize("had_subresource", [True, False])
async def test_a_status_follows_the_subresource(kind, operate, had_subresource, way):
    async def act(obj, ctx):
        if way == "patch_status":
            await ctx.client.patch_status(obj, {"phase": f"turn {obj.turn}"})
            return
        obj.status.phase = f"turn {obj.turn}"
        if way == "save":
            await ctx.save(obj)

    await kind.create()
    await kind.set_subresource(had_subresource)
    async with operate(kind.reconciler(act), backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
        await kind.set_subresource(not had_subresource)
        await kind.client.patch(await kind.stored(), {"turn": 1})
        await manager.wait_settled()
        assert not manager.failures()
    assert (await kind.stored()).status.phase == "turn 1"


async def test_a_status_waits_for_a_version_that_is_not_served(kind, operate):
    began, may_end = anyio.Event(), anyio.Event()

    async def act(obj, ctx):
        began.set()
        await may_end.wait()
        obj.status.phase = "Ready"

    async def is_unserved():
        try:
            await kind.stored()
        except rk.KindNotServed:
            return True

    await kind.create()
    async with operate(kind.reconciler(act), backoff=QUICK_RETRIES) as manager:
        await began.wait()
        await kind.edit({"op": "replace", "path": f"{VERSION}/served", "value": False})
        await eventually(is_unserved)
        may_end.set()
        assert "does not serve" in str(await eventually(manager.failures))
        await kind.edit({"op": "replace", "path": f"{VERSION}/served", "value": True})
        await eventually(lambda: not manager.failures())
    assert (await kind.stored()).status.phase == "Ready"


async def test_a_gateways_404_is_not_taken_for_a_deletion(kind, operate, proxy):
    async def act(obj, ctx):
        obj.status.phase = "Ready"

    await kind.create()
    fault = proxy.answer(404, method="PATCH", html=True, times=1)
    async with operate(kind.reconciler(act), through=proxy, backoff=QUICK_RETRIES) as manager:
        await manager.wait_settled()
    assert fault.hits == 1
    assert (await kind.stored()).status.phase == "Ready"


async def test_hundreds_of_warnings_do_not_break_the_reply(kind, capsys):
    obj = await kind.create()
    stored = await kind.client.patch(obj, {"turn": 7} | {f"f{n}": 1 for n in range(300)})
    assert stored.turn == 7
    assert capsys.readouterr().err.count("unknown field") > 128
