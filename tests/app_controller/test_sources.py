import base64
import random
import tarfile

import pytest

import reconcilekit as rk
from examples.app_controller.hosts import Hosts
from tests.app_controller.servers import Server, tar, zipped
from tests.app_controller.tenants import config_map, files, inline, text_of
from tests.support.waiting import eventually

PAGE = text_of(config_map("page", a="1"))
LOGIN = f"Basic {base64.b64encode(b'shop:hunter2').decode()}"


async def test_config_maps_and_secrets_are_sources_and_their_changes_are_followed(tenant, operate):
    await tenant.put(config_map("public", **{"a.yaml": text_of(config_map("a", v="1"))}))
    entries = [{"configMapRef": {"name": "public"}}, {"secretRef": {"name": "private"}}]
    async with operate():
        message = await tenant.refused("SourceMissing", {"inline": {"pathsFrom": entries}})
        assert message == "There is no Secret private. Create it."

        for version in "12":
            await tenant.put_secret("private", **{"b.yaml": text_of(config_map("b", v=version))})
            await tenant.sees("b", v=version)
        assert await tenant.data("a") == {"v": "1"}
        await tenant.put(config_map("public", **{"a.yaml": text_of(config_map("a", v="2"))}))
        await tenant.sees("a", v="2")


async def test_values_are_layered_and_a_change_to_one_is_a_change_to_the_app(tenant, operate):
    await tenant.put(config_map("base", **{"values.yaml": "db: {a: map, b: map, c: map}"}))
    await tenant.put_secret("private", chosen="db: {b: secret, c: secret}", other="not: [yaml")
    values_from = [
        {"configMapRef": {"name": "base"}},
        {"secretRef": {"name": "private", "key": "chosen"}},
    ]
    source = inline(config_map("out", **{key: f"$(values.db.{key})" for key in "abc"}))
    async with operate():
        await tenant.deploy(source, valuesFrom=values_from, values={"db": {"c": "spec"}})
        assert await tenant.data("out") == {"a": "map", "b": "secret", "c": "spec"}

        await tenant.put_secret("private", chosen="db: {b: rotated}")
        await tenant.sees("out", a="map", b="rotated", c="spec")
        await tenant.put(config_map("base", **{"values.yaml": "db: {a: edited}"}))
        await tenant.sees("out", a="edited", b="rotated", c="spec")


@pytest.mark.parametrize("pack", [tar, zipped, lambda paths: tar(paths, mode="w")])
async def test_an_archive_is_a_source(tenant, operate, server, pack):
    archive = pack({"./v1/deploy/page.yaml": PAGE, "v1/other.yaml": "not: [yaml"})
    async with operate():
        await tenant.deploy(server.offer(archive, subPath="v1/deploy/"))
    assert await tenant.data("page") == {"a": "1"}


async def test_a_download_that_is_wrong_or_missing_or_too_large_is_refused(tenant, operate, server):
    source = server.offer(tar({"page.yaml": PAGE}))["http"]
    async with operate(download_bytes=10_000):
        message = await tenant.refused("ChecksumMismatch", {"http": source | {"sha256": "0" * 64}})
        assert source["sha256"] in message
        missing = source | {"url": f"{server.url}/absent"}
        assert "answered 404" in await tenant.refused("FetchFailed", {"http": missing})
        assert "10,000" in await tenant.refused("LimitExceeded", server.offer(b"x" * 10_001))
        await tenant.refused("UnsafePath", server.offer(tar({"../page.yaml": PAGE})))
    assert await tenant.data("page") is None


async def test_no_host_is_allowed_by_default(tenant, operate, bystander):
    async with operate(source_hosts=Hosts()):
        for source in (bystander.offer(b""), bystander.commit({"page.yaml": PAGE})):
            assert bystander.url in await tenant.refused("HostNotAllowed", source)


async def test_a_redirect_cannot_lead_to_another_host(tenant, operate, server, bystander):
    source = bystander.offer(tar({"page.yaml": PAGE}))["http"]
    repository = bystander.commit({"page.yaml": PAGE})["git"]["url"]
    server.redirect("/moved/info/refs", f"{repository}/info/refs?service=git-upload-pack")
    async with operate():
        moved = source | {"url": server.redirect("/away", source["url"])}
        await tenant.refused("HostNotAllowed", {"http": moved})
        circle = source | {"url": server.redirect("/circle", "/circle")}
        assert "more than 5" in await tenant.refused("FetchFailed", {"http": circle})
        moved = {"url": f"{server.url}/moved"}
        assert "redirects" in await tenant.refused("FetchFailed", {"git": moved})


async def test_credentials_do_not_follow_a_redirect_to_another_allowed_host(
    tenant, operate, server, tmp_path
):
    await tenant.put_secret("login", username="shop", password="hunter2\n")
    server.authorization = LOGIN
    async with Server(tmp_path / "mirror") as mirror:
        source = mirror.offer(tar({"page.yaml": PAGE}), secretRef={"name": "login"})["http"]
        source["url"] = server.redirect("/release", source["url"])
        async with operate(source_hosts=Hosts(f"{server.url},{mirror.url}")):
            await tenant.deploy({"http": source})
    assert [request.headers.get("Authorization") for request in mirror.requests] == [None]


async def test_git_gives_a_branch_tag_or_commit_and_a_branch_is_followed(tenant, operate, server):
    def commit(version):
        paths = {"deploy/page.yaml": text_of(config_map("page", v=version)), "x.yaml": "not: [yaml"}
        paths[".gitattributes"] = "*.yaml export-ignore"
        return server.commit(paths, subPath="deploy", secretRef={"name": "login"})["git"]

    await tenant.put_secret("login", username="shop", password="hunter2")
    server.authorization = LOGIN
    source = commit("1")
    first = server.git("rev-parse", "HEAD")
    commit("2")
    server.git("tag", "--message=Release", "v2")
    commit("3")
    async with operate():
        for ref, version in ((first, "1"), ("v2", "2"), ("origin/main", "3")):
            await tenant.deploy({"git": source | {"ref": ref}})
            assert await tenant.data("page") == {"v": version}
        message = await tenant.refused("FetchFailed", {"git": source | {"ref": "absent"}})
        assert "no such ref" in message

        await tenant.deploy({"git": source}, syncPeriod="0s")
        commit("4")
        await tenant.sees("page", v="4")


async def test_a_tenants_text_never_becomes_an_option_or_transport_of_git(
    tenant, operate, server, tmp_path
):
    source, marker = server.commit({"page.yaml": PAGE})["git"], tmp_path / "marker"
    urls = [f"--upload-pack=touch {marker}", f"ext::touch {marker}", f"file://{server.folder}/repo"]
    async with operate():
        for url in [*urls, str(server.folder / "repo")]:
            await tenant.refused("InvalidURL", {"git": {"url": url}})
        for ref in (f"--upload-pack=touch {marker}", "+main:main", "refs/*"):
            await tenant.refused("InvalidRef", {"git": source | {"ref": ref}})
        assert not server.requests
        for path in (f"--output={marker}", ":(glob)*"):
            await tenant.refused("FetchFailed", {"git": source | {"subPath": path}})
        await tenant.refused("UnsafePath", {"git": source | {"subPath": "../"}})
    assert not marker.exists()


async def test_git_ignores_the_controllers_own_configuration(
    tenant, operate, server, bystander, tmp_path, monkeypatch
):
    source = server.commit({"page.yaml": PAGE})
    (tmp_path / ".gitconfig").write_text(f'[url "{bystander.url}"]\ninsteadOf = {server.url}\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))
    async with operate():
        await tenant.deploy(source)


async def test_links_and_submodules_in_git_are_refused_by_name(
    tenant, operate, server, bystander, tmp_path
):
    (tmp_path / "outside.yaml").write_text(PAGE)
    modules = f'[submodule "m"]\npath = nested/module\nurl = {bystander.url}/repo/.git\n'
    source = server.commit({".gitmodules": modules, "linked/a.txt": "", "ok/page.yaml": PAGE})[
        "git"
    ]
    (server.folder / "repo/linked/page.yaml").symlink_to(tmp_path / "outside.yaml")
    server.git("add", "linked")
    server.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},nested/module")
    server.commit({})
    async with operate():
        message = await tenant.refused("UnsafePath", {"git": source | {"subPath": "linked"}})
        assert "'linked/page.yaml' is a link" in message
        assert "'nested/module' is a submodule" in await tenant.refused(
            "FetchFailed", {"git": source}
        )
        assert await tenant.data("page") is None
        await tenant.deploy({"git": source | {"subPath": "ok"}})


async def test_git_is_held_to_the_limits(tenant, operate, server):
    async with operate(download_bytes=50_000, unpacked_bytes=100_000, entries=20):
        for paths, what in (
            ({"zeros": bytes(200_000)}, "unpacked size"),
            ({f"many/{number}": "" for number in range(21)}, "number of files"),
            ({"noise": random.Random(0).randbytes(80_000)}, "download's size"),
        ):
            source = server.commit(paths)
            assert what in await tenant.refused("LimitExceeded", source, name=next(iter(paths))[:4])


@pytest.mark.parametrize("kind", ["git", "http"])
async def test_a_source_that_hangs_is_given_up_and_leaves_nothing_behind(
    tenant, operate, server, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = {"url": f"{server.url}/hang"} | ({"sha256": "0" * 64} if kind == "http" else {})
    async with operate(fetch_seconds=0.5):
        await tenant.submit({kind: source})
        await eventually(lambda: server.hanging)
        assert "0.5 s" in await tenant.refused("TimedOut", {kind: source})
    await eventually(lambda: not server.hanging)
    assert not list(tmp_path.glob("app-controller-*"))


async def test_a_whole_pass_has_a_time_limit(tenant, operate, server):
    async with operate(run_seconds=0.2):
        source = {"url": f"{server.url}/hang", "sha256": "0" * 64}
        assert "work took over 0.2 s" in await tenant.refused("TimedOut", {"http": source})


async def test_several_sources_add_up_but_cannot_overwrite_each_other(tenant, operate, server):
    archive, other = server.offer(tar({"all.yaml": PAGE})), inline(config_map("other"))
    async with operate(objects=2):
        assert "'all.yaml'" in await tenant.refused("FetchFailed", archive, other)
        await tenant.refused("UnsafePath", archive, other | {"path": "../up"})
        await tenant.refused("UnsafePath", files({"/etc/page.yaml": PAGE}))
        await tenant.refused("LimitExceeded", inline(*map(config_map, "abc")))
        app = await tenant.deploy(archive, other | {"path": "extra"})
    assert {item.name for item in app.status.inventory} == {"page", "other"}


async def test_a_url_may_be_one_file_and_a_signed_one_keeps_its_bytes(tenant, operate, server):
    signed = "?sig=a%2Fb%7E%3d+c%2B&scope=a/b:c&empty="
    server.serve("/a~b/latest", PAGE.encode())
    url = server.redirect("/go/now", f"{server.url}/a%7Eb/latest{signed}").replace(
        "go/now", "go%2Fnow"
    )
    async with operate():
        app = await tenant.deploy({"http": {"url": url + signed}})
    assert await tenant.data("page") == {"a": "1"}
    assert [one.raw_path for one in server.requests] == [
        f"/go%2Fnow{signed}",
        f"/a%7Eb/latest{signed}",
    ]
    assert "sig" not in app.status.deployed.source


async def test_files_can_be_left_out(tenant, operate, server):
    broken = dict.fromkeys(["k8s/docs/a.yaml", "k8s/a/values.json", "ci.yaml"], "not: [yaml")
    link = {"k8s/link.yaml": {"type": tarfile.SYMTYPE, "linkname": "page.yaml"}}
    source = server.offer(tar({"k8s/page.yaml": PAGE, **broken, **link}))
    source |= {"includePaths": ["k8s"], "excludePaths": ["k8s/docs/", "*.json", "**/k8s/link.yaml"]}
    async with operate():
        await tenant.deploy(source)
    assert await tenant.data("page") == {"a": "1"}


async def test_kapp_controllers_template_field_is_refused_and_not_dropped(tenant):
    with pytest.raises(rk.Invalid, match="ytt, sops and cue are not supported"):
        await tenant.submit(inline(config_map("page")), template=[{"ytt": {}}])
