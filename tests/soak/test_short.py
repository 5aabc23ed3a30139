"""The soak in small. Its members are on the control plane that the other tests share."""

import functools
import random

import pytest

from tests.soak.soak import home_plane, soaking
from tests.support.waiting import eventually

# On a crowded machine, each start of the API server can take a minute.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def plane():
    with home_plane() as plane:
        yield plane


@pytest.fixture
def short_soak(plane, control_plane, tmp_path):
    return functools.partial(
        soaking, plane, control_plane, tmp_path, seed=1, objects=60, lease_duration=5
    )


async def test_replicas_come_through_faults_and_still_listen(short_soak):
    rng = random.Random(1)
    async with short_soak() as soak:
        assert await soak.settle() == []
        at_home = ["rotate_token", "compact", "sigkill", "lose_replies"]
        await soak.disturb([*at_home, "member_stalls", "member_leaves"], rng)
        assert await soak.settle() == []
        in_members = ["member_refuses", "rotate_member_token", "break_member_secret"]
        await soak.disturb(["restart_both", "sigterm", *in_members], rng)
        assert await soak.settle() == []
        assert await soak.probe() == []
        assert await soak.finish() == []
        assert soak.struck.keys() >= {"rotate_token", "sigkill", "restart_both", "sigterm"}
        assert soak.struck.keys() >= {"member_leaves", *in_members}


async def test_a_dropped_delete_event_and_an_unpruned_copy_are_found(short_soak):
    def kinds(found):
        return {line.partition(":")[0] for line in found}

    async def finds_just_that():
        found = kinds(await soak.settle(patience=2))
        # It is planted again if need be: on a busy machine, a lost Lease can heal it.
        if found <= {"stray copy"}:
            found = kinds(await soak.probe(patience=2))
        return found == {"missing child", "stale cache", "stray copy"}

    async with short_soak(by="object", plants=["dropped-delete", "unpruned-copy"]) as soak:
        assert await soak.settle() == []
        await eventually(finds_just_that, timeout=120)
