import json
import sys
from typing import Any

import attrs
import pytest

import reconcilekit as rk
from reconcilekit.model.nesting import CUT_MARK, within_depth


@attrs.define
class NestSpec:
    values: Any = None


@rk.resource(group="deep.example.com", version="v1")
class Nest(rk.Resource):
    spec: NestSpec


def nested(depth):
    return '{"a":' * depth + '"]}\\"["' + "}" * depth


async def test_an_object_that_is_too_deep_for_python_fails_alone(
    client, control_plane, namespace, operate
):
    seen = set()

    class Nests(rk.Reconciler[Nest]):
        async def reconcile(self, obj, ctx):
            seen.add(obj.metadata.name)

    async def create(name, depth):
        head = {"apiVersion": "deep.example.com/v1", "kind": "Nest", "metadata": {"name": name}}
        body = json.dumps(head)[:-1] + f', "spec": {{"values": {nested(depth)}}}}}'
        path = f"/apis/deep.example.com/v1/namespaces/{namespace}/nests"
        await client._rest.connection.request("POST", path, body=body.encode())

    await control_plane.install(Nest)
    await create("listed", 2000)
    await create("old", 100)
    async with operate(Nests()) as manager:
        # Also around Python's own limit, where what can be parsed depends on the stack.
        for depth in (940, 965, 980, 2000):
            await create(f"watched-{depth}", depth)
        await create("new", 100)
        await manager.wait_settled()
        errors = {key.name: error for (_, key), error in manager.failures().items()}
    assert {"old", "new"} <= seen
    assert len(seen | errors.keys()) == 7
    # From 3.12, the parser has a limit of its own, and may well read it.
    assert "listed" in errors or sys.version_info >= (3, 12)


@pytest.mark.parametrize("depth", [1, 399, 200_000])
def test_only_what_is_too_deep_is_cut(depth):
    wide = json.dumps([{}] * 1000)
    text = f'{{"x": {nested(depth)}, "y": {wide}}}'.encode()
    kept = within_depth(text)
    assert (kept is text, CUT_MARK in kept) == (depth < 400, depth > 400)
    assert json.loads(kept)["y"] == [{}] * 1000
