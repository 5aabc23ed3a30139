"""Charts from Helm repositories and OCI registries."""

import base64
import hashlib
import json

import pytest
import yaml
from aiohttp import web

from examples.app_controller.hosts import Hosts
from tests.app_controller.charts import template
from tests.app_controller.servers import Server, tar
from tests.app_controller.tenants import files

pytestmark = pytest.mark.usefixtures("helm")
LOGIN = f"Basic {base64.b64encode(b'shop:hunter2').decode()}"


def chart_files(name, version, *dependencies):
    head = {"apiVersion": "v2", "name": name, "version": version}
    return {
        "Chart.yaml": yaml.safe_dump(head | {"dependencies": list(dependencies)}),
        "templates/a.yaml": template(name, version=".Chart.Version"),
    }


def packaged(name, version):
    return tar({f"{name}/{path}": text for path, text in chart_files(name, version).items()})


def publish(server, name, *versions, **fields):
    entries = []
    for version in versions:
        archive = packaged(name, version)
        server.serve(f"/charts/{name}-{version}.tgz", archive)
        entry = {"digest": hashlib.sha256(archive).hexdigest(), "version": version}
        entry |= {"urls": [f"{name}-{version}.tgz"], "dependencies": [{"version": "9.9.9"}]}
        entries.append(entry | fields)
    other = [{"version": "7.0.0", "urls": ["other.tgz"]}]
    index = {"apiVersion": "v1", "entries": {"a-first": other, name: entries, "z-last": other}}
    server.serve("/charts/index.yaml", yaml.safe_dump(index).encode())
    return f"{server.url}/charts"


def push(server, name, *versions, realm=None, blobs=None):
    """A registry that lists one tag on each page. With `realm`, it wants a token from there."""
    base, tags = f"/v2/team/{name}", [version.replace("+", "_") for version in versions]

    def serve(path, reply):
        def answer(request):
            if realm and request.headers.get("Authorization") != "Bearer granted":
                challenge = f'Bearer realm="{realm}",service="registry"'
                return web.Response(status=401, headers={"WWW-Authenticate": challenge})
            return reply(request)

        server.serve(base + path, answer)

    def list_tags(request):
        at = int(request.query.get("at", 0))
        more = {"Link": f'<{base}/tags/list?at={at + 1}>; rel="next"'} if tags[at + 1 :] else {}
        return web.json_response({"tags": [tags[at]]}, headers=more)

    serve("/tags/list", list_tags)
    for version, tag in zip(versions, tags, strict=True):
        archive = packaged(name, version)
        layer = {"digest": f"sha256:{hashlib.sha256(archive).hexdigest()}"}
        layer["mediaType"] = "application/vnd.cncf.helm.chart.content.v1.tar+gzip"
        stored = {"Location": (blobs or server).serve(f"/store/{name}/{tag}", archive)}
        serve(f"/manifests/{tag}", lambda _, layer=layer: web.json_response({"layers": [layer]}))
        serve(
            f"/blobs/{layer['digest']}", lambda _, to=stored: web.Response(status=307, headers=to)
        )
    return f"{server.url.replace('http', 'oci')}/team"


def helm_chart(url, name, version="*", **repository):
    return {
        "helmChart": {"name": name, "version": version, "repository": {"url": url, **repository}}
    }


async def test_a_chart_comes_from_a_repository_with_its_credentials(tenant, operate, server):
    await tenant.put_secret("login", username="shop", password="hunter2")
    server.authorization, login = LOGIN, {"secretRef": {"name": "login"}}
    url = publish(server, "shop", "2.0.0", "1.11.0-rc.1", "1.10.0", "1.9.0")
    async with operate():
        app = await tenant.deploy(helm_chart(url, "shop", "1.x", **login))
        assert app.status.deployed.source == "chart shop 1.10.0"
        assert await tenant.data("shop") == {"version": "1.10.0"}

        assert "among 4" in await tenant.refused(
            "FetchFailed", helm_chart(url, "shop", "3.x", **login)
        )
        assert "403" in await tenant.refused("FetchFailed", helm_chart(url, "shop"))
        publish(server, "shop", "2.0.0", digest="0" * 64)
        await tenant.refused("ChecksumMismatch", helm_chart(url, "shop", **login))
        server.serve("/charts/index.yaml", b"a: [")
        assert "index.yaml" in await tenant.refused(
            "FetchFailed", helm_chart(url, "shop", "2", **login)
        )


async def test_a_chart_comes_from_a_registry_and_its_token_stays_there(
    tenant, operate, server, tmp_path
):
    def grant(request):
        assert dict(request.query) == {"service": "registry", "scope": "repository:team/shop:pull"}
        is_known = request.headers.get("Authorization") == LOGIN
        return web.json_response({"token": "granted"}, status=200 if is_known else 401)

    await tenant.put_secret("login", username="shop", password="hunter2")
    async with Server(tmp_path / "blobs") as blobs:
        realm = server.serve("/token", grant)
        url = push(server, "shop", "1.0.0+9", "1.0.0+10", "2.0.0", realm=realm, blobs=blobs)
        async with operate(source_hosts=Hosts(f"{server.url},{blobs.url}")):
            await tenant.deploy(helm_chart(url, "shop", "^1", secretRef={"name": "login"}))
            assert "401" in await tenant.refused("FetchFailed", helm_chart(url, "shop", "2.0.0"))
    assert await tenant.data("shop") == {"version": "1.0.0+10"}
    assert [request.headers.get("Authorization") for request in blobs.requests] == [None]


async def test_no_index_or_registry_can_lead_to_another_host(tenant, operate, server, bystander):
    sources = [
        helm_chart(publish(server, "a", "1.0.0", urls=[f"{bystander.url}/a.tgz"]), "a"),
        helm_chart(push(server, "b", "1.0.0", realm=f"{bystander.url}/token"), "b"),
        helm_chart(push(server, "c", "1.0.0", blobs=bystander), "c"),
        helm_chart(push(bystander, "d", "1.0.0"), "d"),
    ]
    async with operate():
        for source in sources:
            await tenant.refused("HostNotAllowed", source)


async def test_missing_dependencies_are_fetched_as_the_lock_file_says(
    tenant, operate, server, tmp_path
):
    await tenant.put_secret("login", username="shop", password="hunter2")
    async with Server(tmp_path / "private") as private:
        private.authorization = LOGIN
        db = {
            "name": "db",
            "version": "1.x",
            "repository": publish(private, "db", "1.2.0", "1.1.0"),
        }
        queue = {"name": "queue", "version": "~3.1", "repository": push(server, "queue", "3.1.4")}
        near = {"name": "near", "version": "0.1.0", "repository": "file://../near"}
        paths = {f"shop/{p}": text for p, text in chart_files("shop", "1.0.0", db, near).items()}
        paths |= {f"near/{p}": text for p, text in chart_files("near", "0.1.0", queue).items()}
        paths["shop/Chart.lock"] = json.dumps({"dependencies": [db | {"version": "1.1.0"}]})
        logins = [{"url": db["repository"], "secretRef": {"name": "login"}}]
        async with operate(source_hosts=Hosts(f"{server.url},{private.url}")):
            await tenant.deploy(files(paths), helmTemplate={"path": "shop", "repositories": logins})
            outside = chart_files("shop", "1.0.0", near)
            await tenant.refused("UnsafePath", files(outside), helmTemplate={}, name="outside")
    versions = [(await tenant.data(name))["version"] for name in ("db", "queue", "near")]
    assert versions == ["1.1.0", "3.1.4", "0.1.0"]
    assert not any("Authorization" in request.headers for request in server.requests)


async def test_a_packaged_subchart_is_held_to_the_limits(tenant, operate, server):
    large = tar({"db/Chart.yaml": "name: db", "db/zeros": bytes(200_000)})
    source = server.offer(tar(chart_files("shop", "1.0.0") | {"charts/db-1.0.0.tgz": large}))
    async with operate(unpacked_bytes=100_000):
        assert "unpacked size" in await tenant.refused("LimitExceeded", source, helmTemplate={})


async def test_a_list_of_dependencies_cannot_stall_the_controller(tenant, operate):
    db = {"name": "db", "version": "1.0.0"}
    cases = {"256 characters": [db | {"version": "1" * 257}], "200 entries": [db] * 201}
    async with operate():
        for limit, dependencies in cases.items():
            source = files(chart_files("shop", "1.0.0", *dependencies))
            assert limit in await tenant.refused("FetchFailed", source, helmTemplate={})
