"""A relist holds two states of each changed object, and the second takes little room."""

import base64
import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.cache import relist
from reconcilekit.cache.packing import pack, unpack
from reconcilekit.cache.store import parse
from tests.api.helpers import config_map
from tests.cache.test_informer import informed
from tests.cache.test_interleavings import Interleavings
from tests.support.waiting import eventually


def noise(length, seed=0):
    return base64.b64encode(random.Random(seed).randbytes(length)).decode()[:length]


def document(data, name="a", version=1):
    metadata = {"namespace": "space", "name": name, "uid": name, "resourceVersion": str(version)}
    head = {"apiVersion": "example.com/v1", "kind": "Thing", "metadata": metadata}
    return json.dumps({**head, "spec": 0, "data": data}).encode()


def entry(data):
    return parse(document(data), "example.com/v1", "Thing", False)


@given(st.integers(0, 70_000), st.integers(0, 70_000), st.integers(0, 1))
def test_any_state_comes_back_whole(length, base_length, seed):
    one = entry(noise(length, seed))
    assert unpack(pack(one, entry(noise(base_length)))).body == one.body


def test_a_small_edit_of_a_large_object_takes_little_room():
    data = noise(500_000)
    assert len(pack(entry(f"edit{data}"), entry(data)).shell.body) < 25_000


async def test_a_relist_in_which_all_has_changed_does_not_double_the_memory(monkeypatch):
    monkeypatch.setattr(relist, "UNPACKED_BYTES", 0)
    world, heard = Interleavings(), []
    world.start(selector=None)
    informer, relister = world.informer, world.relister
    informer.indexes.clear()
    informer.subscribers = [lambda delta: heard.append(delta.old and delta.old.resource_version)]

    async def list_at(version):
        listing = informer.begin_list(relister)
        listing.resource_version = str(version)
        for number in range(1000):
            informer.add_listed(relister, listing, document(noise(3000), str(number), version))
        await informer.commit_list(relister, listing)

    tracemalloc.start()
    try:
        await list_at(10)
        steady, _ = tracemalloc.get_traced_memory()
        await list_at(11)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert heard[1000:] == ["10"] * 1000
    assert peak < 1.3 * steady


@pytest.mark.parametrize("status", [410, 500])
async def test_a_list_that_fails_halfway_loses_no_change(
    client, proxy, proxied, namespace, monkeypatch, status
):
    monkeypatch.setattr(relist, "UNPACKED_BYTES", 0)
    monkeypatch.setattr("reconcilekit.api.listwatch._MOST_PAGE_BYTES", 100)
    for name in "abc":
        await client.apply(config_map(name, namespace, state="old"))
    async with informed(proxied, namespace) as (informer, _):
        steps = []
        informer.subscribe(lambda one: steps.append((one.old and one.old.data, one.new.data)))
        proxy.hold_watches()
        for name in "abc":
            await client.apply(config_map(name, namespace, state="new"))
        failure = proxy.answer(status, where=lambda one: "continue" in one.query, times=1)
        proxy.expire_watches()
        await eventually(lambda: len(steps) == 6)

    assert failure.hits == 1
    assert steps[3:] == [({"state": "old"}, {"state": "new"})] * 3
