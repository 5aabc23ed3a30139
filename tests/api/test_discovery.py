import asyncio

import pytest

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import KindNotServed
from reconcilekit.model.errors import SetupError
from tests.api.helpers import install_crd

JOBS = ApiResource("batch/v1", "Job", "jobs", namespaced=True, has_status=True)


async def test_many_callers_share_one_fetch(proxy, proxied):
    found = await asyncio.gather(
        *(proxied._rest.discovery.resolve("batch/v1", "Job") for _ in range(9))
    )
    await proxied._rest.discovery.resolve("batch/v1", "CronJob")
    assert set(found) == {JOBS}
    assert len(proxy.requests) == 1


async def test_a_crd_that_is_installed_later_is_found(client, namespace):
    group = f"{namespace}.example.com"
    with pytest.raises(KindNotServed, match=r"does not serve Late.*Install the CRD"):
        await client._rest.discovery.resolve(f"{group}/v1", "Late")

    await install_crd(client, group, "Late", status=False)

    resource = await client._rest.discovery.resolve(f"{group}/v1", "Late")
    assert (resource.group, resource.plural, resource.has_status) == (group, "lates", False)


async def test_a_mistyped_kind_is_shown_the_served_ones(client):
    with pytest.raises(KindNotServed, match="it serves CronJob, Job"):
        await client._rest.discovery.resolve("batch/v1", "job")


def test_a_name_cannot_add_to_the_url():
    assert JOBS.path("a", "b?watch=1#", "status") == (
        "/apis/batch/v1/namespaces/a/jobs/b%3Fwatch%3D1%23/status"
    )


@pytest.mark.parametrize("text", [".", "..", "a/status", "%2e%2e"])
def test_text_that_would_name_another_path_is_refused(text):
    for parts in ((text,), ("a", text), ("a", "b", text)):
        with pytest.raises(SetupError, match="is not a possible"):
            JOBS.path(*parts)
