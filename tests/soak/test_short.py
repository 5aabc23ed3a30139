"""The soak in small, on one control plane."""

import functools
import random

import pytest

from tests.soak.soak import control_plane, soaking
from tests.support.waiting import eventually

# On a crowded machine, each start of the API server can take a minute.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def plane():
    with control_plane() as plane:
        yield plane


@pytest.fixture
def short_soak(plane, tmp_path):
    return functools.partial(soaking, plane, tmp_path, seed=1, objects=60, lease_duration=5)


async def test_replicas_come_through_faults_and_still_listen(short_soak):
    rng = random.Random(1)
    async with short_soak() as soak:
        assert await soak.settle() == []
        await soak.disturb(["rotate_token", "compact", "sigkill", "lose_replies"], rng)
        assert await soak.settle() == []
        await soak.disturb(["restart_both", "sigterm"], rng)
        assert await soak.settle() == []
        assert await soak.probe() == []
        assert await soak.finish() == []
        assert soak.struck.keys() >= {"rotate_token", "sigkill", "restart_both", "sigterm"}


async def test_a_dropped_delete_event_is_found(short_soak):
    async def finds_just_that():
        # It is planted again if all is well: on a busy machine, a lost Lease can heal it.
        found = await soak.settle(patience=2) or await soak.probe(patience=2)
        return {line.partition(":")[0] for line in found} == {"missing child", "stale cache"}

    async with short_soak(plant="dropped-delete") as soak:
        assert await soak.settle() == []
        await eventually(finds_just_that, timeout=120)
