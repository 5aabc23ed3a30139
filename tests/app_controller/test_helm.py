import json

import aiohttp
import pytest
import structlog.testing

import reconcilekit as rk
from examples.app_controller.deploy.target import Target
from examples.app_controller.render.gateway import open_gateway
from examples.app_controller.resources import HelmTemplate
from examples.app_controller.settings import Settings
from tests.app_controller.charts import CHART, chart, template
from tests.app_controller.servers import tar
from tests.app_controller.tenants import (
    ConfigMap,
    Secret,
    config_map,
    manifest,
    text_of,
    things_crd,
)

pytestmark = pytest.mark.usefixtures("helm")

SLOW = "{{ range until 30000 }}{{ range until 30000 }}{{ end }}{{ end }}"


async def test_a_chart_is_rendered_with_its_values_release_and_hooks(tenant, operate, server):
    out = template(
        "out",
        default=".Values.default",
        given=".Values.given",
        private=".Values.private",
        release='print .Release.Namespace "/" .Release.Name',
        version=".Capabilities.KubeVersion.Minor",
        api='.Capabilities.APIVersions.Has "example.com/v1"',
        kind='.Capabilities.APIVersions.Has "apps/v1/Extra"',
        real='.Capabilities.APIVersions.Has "apps/v1/Deployment"',
    )
    paths = {
        "Chart.yaml": CHART,
        "values.yaml": "default: chart\ngiven: chart",
        "templates/out.yaml": "\ufeff" + out.replace("\n", "\r\n"),
        "templates/empty.yaml": "{{ if false }}{{ end }}",
        "templates/install.yaml": template("install", hook="pre-install"),
        "templates/delete.yaml": template("delete", hook="pre-delete"),
        "templates/test.yaml": template("test", hook="test"),
    }
    options = {"path": "shop", "kubernetesVersion": {"version": "1.31.0"}}
    options["kubernetesAPIs"] = {"groupVersions": ["example.com/v1", "apps/v1/Extra"]}
    await tenant.put_secret("private", **{"values.yaml": "private: sécret 🔑"})
    async with operate():
        app = await tenant.deploy(
            server.offer(tar({f"shop/{path}": text for path, text in paths.items()})),
            helmTemplate=options,
            values={"given": "a,b=--set"},
            valuesFrom=[{"secretRef": {"name": "private"}}],
        )
    assert {item.name for item in app.status.inventory} == {"out"}
    assert [await tenant.data(name) for name in ("install", "delete", "test")] == [{}, None, None]
    assert await tenant.data("out") == {
        "default": "chart",
        "given": "a,b=--set",
        "private": "sécret 🔑",
        "release": f"{tenant.name}/app",
        "version": "31",
        "api": "true",
        "kind": "true",
        "real": "true",
    }


async def test_a_broken_chart_says_what_is_wrong(tenant, operate):
    async def refused(reason, source, **options):
        return await tenant.refused(reason, source, helmTemplate=options)

    async with operate():
        message = await refused("TemplateFailed", chart('{{ required "Set a colour" .Values.c }}'))
        assert "templates/out.yaml:1" in message
        assert "Set a colour" in message
        assert "no Chart.yaml in 'sub'" in await refused("TemplateFailed", chart(""), path="sub")
        await refused("EmptyRender", chart(""), path=".")


async def test_a_tenants_text_never_becomes_an_option_of_helm(tenant, operate, tmp_path):
    option = f"--output-dir={tmp_path}/out"
    async with operate():
        for reason, advice, options in (
            ("TemplateFailed", "cannot name a release", {"name": option}),
            ("TemplateFailed", "kubernetesAPIs", {"kubernetesAPIs": {"groupVersions": [option]}}),
            ("TemplateFailed", "no Chart.yaml", {"path": option}),
            ("UnsafePath", "could leave", {"path": str(tmp_path)}),
        ):
            source = chart(template("out"))
            assert advice in await tenant.refused(reason, source, helmTemplate=options)
    assert not (tmp_path / "out").exists()


async def test_a_chart_reaches_no_host_or_variable(
    tenant, operate, bystander, control_plane, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.kubeconfig))
    monkeypatch.setenv("HELM_KUBEAPISERVER", bystander.url)
    probe = template(
        "out",
        address='getHostByName "localhost"',
    )
    schema = {"values.schema.json": json.dumps({"$ref": f"{bystander.url}/schema.json"})}
    needs = f"{CHART}dependencies: [{{name: db, version: 1.0.0, repository: '{bystander.url}'}}]"
    async with operate():
        await tenant.deploy(chart(probe, **schema), helmTemplate={})
        assert await tenant.data("out") == {"address": ""}

        source = chart(probe, **{"Chart.yaml": needs})
        assert "The dependency db" in await tenant.refused(
            "HostNotAllowed", source, helmTemplate={}
        )
        source = chart(template("out", home='env "HOME"'))
        assert '"env" not defined' in await tenant.refused(
            "TemplateFailed", source, helmTemplate={}
        )


@pytest.mark.parametrize(
    ("settings", "text", "reason", "advice"),
    [
        (
            {"helm_seconds": 0.3},
            SLOW,
            "TimedOut",
            "0.3 s",
        ),
        ({"yaml_bytes": 10_000}, 'a: {{ repeat 20000 "x" }}', "LimitExceeded", "helm's output"),
        (
            {"program_memory_bytes": 256 * 2**20},
            '{{ $large := repeat 300000000 "x" }}' + SLOW,
            "LimitExceeded",
            "memory of helm",
        ),
    ],
)
async def test_helm_is_held_to_the_limits(tenant, operate, settings, text, reason, advice):
    async with operate(**settings):
        assert advice in await tenant.refused(reason, chart(text), helmTemplate={})


PASSWORD = """
{{- $stored := lookup "v1" "Secret" .Release.Namespace "login" }}
apiVersion: v1
kind: Secret
metadata: {name: login}
data:
  password: {{ dig "data" "password" (randAlpha 12 | b64enc) $stored }}
"""


async def test_a_chart_sees_its_cluster_and_revision_and_what_it_generated_stays(
    client, control_plane, tenant, operate, proxy
):
    async def password():
        return (await client.get(Secret, "login", namespace=tenant.name))["data"]["password"]

    seen = template(
        "seen",
        version=".Capabilities.KubeVersion.Version",
        apis='print (.Capabilities.APIVersions.Has "policy/v1/PodDisruptionBudget") '
        '(.Capabilities.APIVersions.Has "apps.reconcilekit.example.com/v1") '
        '(.Capabilities.APIVersions.Has "policy/v1beta1")',
        unknown='lookup "v1" "Unknown" .Release.Namespace "a" | len',
        release="print .Release.IsInstall .Release.IsUpgrade .Release.Revision",
    )
    paths = {"templates/seen.yaml": seen, "templates/dice.yaml": template("dice", a="randAlpha 9")}
    paths["templates/named.yaml"] = template("n{{ randNumeric 9 }}")
    source = chart(PASSWORD, **paths)
    async with operate():
        await tenant.deploy(source, helmTemplate={})
        first, dice = await password(), await tenant.data("dice")
        assert await tenant.data("seen") == {
            "version": json.loads(control_plane.kubectl("get", "--raw=/version"))["gitVersion"],
            "apis": "true true false",
            "release": "true false 1",
            "unknown": "0",
        }
        await client.delete(Secret, "login", namespace=tenant.name)
        await tenant.sync()
        assert await password() == first

    async with operate(through=proxy):
        await tenant.sync()
        assert [r for r in proxy.requests if r.method != "GET" and "/api/v1" in r.path] == []

        await client.delete(ConfigMap, "seen", namespace=tenant.name)
        await tenant.sync()
        assert (await tenant.data("seen"))["release"] == "true false 1"

        app = await tenant.deploy(source, helmTemplate={}, values={"a": 1})
    assert (await tenant.data("seen"))["release"] == "false true 2"
    assert app.status.deployed.number == 2
    assert await password() == first
    assert await tenant.data("dice") != dice


async def test_lookup_has_only_the_tenants_rights_and_what_it_read_stays_out_of_errors(
    tenant, neighbour, operate
):
    def password_in(namespace):
        return f'(lookup "v1" "Secret" "{namespace}" "login").data.password'

    for one in (tenant, neighbour):
        await one.put_secret("login", password="hunter2")
    label = f"  labels: {{a: '{{{{ {password_in(tenant.name)} }}}}'}}"
    cases = [
        (
            "TemplateFailed",
            'cannot get resource "secrets"',
            template("a", a=password_in(neighbour.name)),
        ),
        ("TemplateFailed", "out.yaml:1. Its message", f"{{{{ fail {password_in(tenant.name)} }}}}"),
        ("DeployFailed", "(metadata.labels)", template("a").removesuffix("data:") + label),
    ]
    with structlog.testing.capture_logs() as logs:
        async with operate():
            for number, (reason, advice, text) in enumerate(cases):
                spec = {"name": f"app{number}", "helmTemplate": {}}
                assert advice in await tenant.refused(reason, chart(text), **spec)
            told = await tenant.all_that_it_is_told()
    for trace in ("hunter2", "aHVudGVyMg"):
        assert trace not in told + repr(logs)


async def test_the_gateway_passes_on_only_plain_reads_of_whoever_knows_its_path(client, tenant):
    await tenant.put(config_map("one"))
    path = f"/api/v1/namespaces/{tenant.name}/configmaps/one"
    async with (
        open_gateway(Target(client=client, owner=""), HelmTemplate(), Settings()) as gateway,
        aiohttp.ClientSession() as session,
    ):

        async def status(url, method="GET"):
            async with session.request(method, url) as response:
                return response.status

        assert await status(gateway.url + path) == 200
        assert await status(gateway.url + path, "DELETE") == 403
        assert await status(f"{gateway.url}{path}/status") == 404
        assert await status(f"{gateway.url}/metrics") == 404
        assert await status(gateway.url.removesuffix(gateway.prefix) + path) == 403


async def test_the_crds_folder_is_installed_first_and_never_changed_or_deleted(
    client, tenant, neighbour, operate
):
    group = f"{tenant.name}.example.com"
    crd, unused = await things_crd(tenant, group), await things_crd(neighbour, f"off.{group}")
    has_it = f'.Capabilities.APIVersions.Has "{group}/v1"'

    def source(crd):
        paths = {"crds/a.yaml": text_of(crd), "charts/off/crds/a.yaml": text_of(unused)}
        paths["charts/off/Chart.yaml"] = CHART.replace("shop", "off-chart")
        paths["Chart.yaml"] = (
            f"{CHART}dependencies: [{{name: off-chart, version: 1.0.0, condition: more}}]"
        )
        return chart(template("out", has=has_it), **paths)

    spec = {"helmTemplate": {}, "values": {"more": False}}
    async with operate(neighbour):
        await tenant.deploy(source(crd), **spec)
        assert await tenant.data("out") == {"has": "true"}
        await neighbour.put(manifest(f"{group}/v1", "Thing", "theirs"))
        crd["spec"]["names"]["shortNames"] = ["other"]
        await neighbour.deploy(source(crd), **spec)
        await tenant.remove()
        await neighbour.remove()
    assert await client.get(
        rk.Untyped.of(f"{group}/v1", "Thing"), "theirs", namespace=neighbour.name
    )
    definitions = rk.Untyped.of(crd["apiVersion"], crd["kind"])
    stored = await client.get(definitions, f"things.{group}")
    assert "deletionTimestamp" not in stored["metadata"]
    assert "shortNames" not in stored["spec"]["names"]
    assert not await client.get_or_none(definitions, f"things.off.{group}")
