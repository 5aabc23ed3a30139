import pytest

from examples.app_controller.resources import Package, PackageRepository
from tests.app_controller.tenants import (
    API_VERSION,
    config_map,
    inline,
    manifest,
    reaches,
    text_of,
    vanishes,
)


def package(name, version, **spec):
    source = inline(config_map("installed", version=version, colour="$(values.colour)"))
    defaults = {"refName": name, "version": version, "fetch": [source], "values": {"colour": "red"}}
    return manifest(API_VERSION, "Package", f"{name}.{version}", spec=defaults | spec)


def following(name, constraints, **selection):
    return {"refName": name, "versionSelection": {"constraints": constraints, **selection}}


@pytest.fixture
async def publish(client, tenant):
    """Creates or replaces a repository that the test removes again."""
    names = set()

    async def publish(source, *, reason="ReconcileSucceeded", name=tenant.name, **spec):
        names.add(name)
        spec["fetch"] = [source]
        await client.apply(manifest(API_VERSION, "PackageRepository", name, spec=spec))
        return await reaches(client, await client.get(PackageRepository, name), reason)

    yield publish
    for name in names:
        if found := await client.get_or_none(PackageRepository, name):
            await client.delete(await client.patch(found, {"metadata": {"finalizers": None}}))


async def versions(client, name):
    return [one.spec.version for one in await client.list(Package) if one.spec.ref_name == name]


async def test_a_new_matching_version_in_a_repository_upgrades_the_apps_that_follow_it(
    client, tenant, operate, server, publish
):
    name = tenant.name

    def release(*numbers):
        return server.commit({"packages.yaml": text_of(*(package(name, n) for n in numbers))})

    async with operate(mode="normal"):
        message = await tenant.refused("NoMatchingPackage", packageRef=following(name, "^1.0"))
        assert "On offer: none" in message
        repository = await publish(release("1.2.0", "1.9.0"), syncPeriod="0s")
        await tenant.sees("installed", version="1.9.0", colour="red")

        app = await tenant.deploy(packageRef=following(name, "^1.0"), values={"colour": "blue"})
        release("1.9.0", "1.10.0", "1.11.0-rc.1", "2.0.0")
        await tenant.sees("installed", version="1.10.0", colour="blue")
        await vanishes(client, Package, f"{name}.1.2.0")
        app = await tenant.deploy(packageRef=following(name, "^1.0", prereleases={}))
        assert app.status.version == "1.11.0-rc.1"

        await client.delete(repository)
        await vanishes(client, PackageRepository, name)
        assert await versions(client, name) == []
        await tenant.reaches("NoMatchingPackage", app)
    assert await tenant.data("installed") == {"version": "1.11.0-rc.1", "colour": "red"}


async def test_a_withdrawn_version_downgrades_nobody_unasked(client, tenant, operate):
    name, other = tenant.name, f"{tenant.name}-other"
    for one in (package(name, "1.0.0"), package(name, "1.1.0"), package(other, "0.1.0")):
        await client.apply(one)
    async with operate():
        app = await tenant.deploy(packageRef={"refName": name})
        await client.delete(Package, f"{name}.1.1.0")
        app = await tenant.reaches("NoMatchingPackage", app)
        assert "1.1.0 is deployed, but no longer on offer" in app.status.useful_error_message

        assert (await tenant.deploy(packageRef=following(name, "1.0.0"))).status.version == "1.0.0"
        assert (await tenant.deploy(packageRef={"refName": other})).status.version == "0.1.0"


async def test_a_package_cannot_send_a_tenants_secret_to_its_host(client, tenant, operate, server):
    await tenant.put_secret("login", username="shop", password="hunter2")
    source = server.offer(b"", secretRef={"name": "login"})
    await client.apply(package(tenant.name, "1.0.0", fetch=[source]))
    async with operate():
        await tenant.refused("InvalidPackage", packageRef={"refName": tenant.name})
    assert not server.requests


async def test_a_bad_bundle_prunes_nothing_and_may_hold_only_packages_of_its_own(
    client, tenant, operate, publish
):
    name = tenant.name
    async with operate(mode="normal"):
        await publish(inline(package(name, "1.0.0")))
        await publish(inline(package(name, "1.0.0")), name=f"{name}-rival", reason="NotOwned")
        await publish(inline(config_map("smuggled", namespace=name)), reason="InvalidManifest")
        await publish(inline(), reason="EmptyRender")
        await publish(inline(package(name, "2.0")), reason="DeployFailed")
        await publish(inline(package(name, "2.0.0")), paused=True, reason="Paused")
    assert await versions(client, name) == ["1.0.0"]
    assert await tenant.data("smuggled") is None


async def test_versions_that_differ_only_in_build_metadata_are_told_apart(client, tenant, operate):
    name = tenant.name
    for build in ("9", "10", "2"):
        await client.apply(
            package(name, f"1.0.0+a.{build}") | {"metadata": {"name": f"{name}.{build}"}}
        )
    async with operate():
        for constraints, version in (("1.0.0", "1.0.0+a.10"), ("1.0.0+a.2", "1.0.0+a.2")):
            await tenant.deploy(packageRef=following(name, constraints))
            await tenant.sees("installed", version=version, colour="red")
