"""Replicas of a release and of today's library share one shard group, under the old RBAC."""

import pytest

from tests.release.releases import ROOT, complaints_in
from tests.support import pods
from tests.support.processes import OPERATOR, SHARDED, Fleet


@pytest.fixture
async def fleet(release, control_plane, client, namespace, tmp_path):
    flags = f"--namespace={namespace}", f"--install-namespace={namespace}", *SHARDED
    kubeconfig = tmp_path / "kubeconfig"
    manifests = release.manifests(OPERATOR, *flags, cwd=ROOT)
    await pods.install(control_plane, client, manifests, kubeconfig)
    fleet = Fleet(client, namespace, kubeconfig, tmp_path)
    await fleet.create_objects()
    yield fleet
    fleet.close()


async def test_a_shard_group_rolls_forward_and_back(fleet, release):
    def prepare(name, **options):
        return [fleet.prepare(f"{name}-{number}", **options) for number in range(2)]

    live = prepare("old", library=release.library)
    for process in live:
        process.order("start")
    async with fleet.steady_edits():
        await fleet.wait_shared(*live)
        for name, library in [("new", None), ("back", release.library)]:
            # Each library plans once for a group that has members of both.
            for replacement in prepare(name, library=library):
                replacement.order("start")
                await fleet.wait_shared(*live, replacement)
                await live.pop(0).stop()
                live.append(replacement)
            await fleet.wait_shared(*live)
    await fleet.check()

    for process in fleet.processes:
        assert process.has_logged(str(release.library)) != process.identity.startswith("new")
        assert not complaints_in(process.log)
        assert not process.has_logged("lost the Lease")
