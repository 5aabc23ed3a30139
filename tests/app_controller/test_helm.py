import json

import pytest

from tests.app_controller.servers import tar
from tests.app_controller.tenants import config_map, files

pytestmark = pytest.mark.usefixtures("helm")

CHART = "apiVersion: v2\nname: shop\nversion: 1.0.0\n"
SLOW = "{{ range until 30000 }}{{ range until 30000 }}{{ end }}{{ end }}"


def template(name, *, hook=None, **data):
    lines = ["apiVersion: v1", "kind: ConfigMap", "metadata:", f"  name: {name}"]
    lines += [f"  annotations: {{helm.sh/hook: {hook}}}"] if hook else []
    lines += ["data:", *(f"  {key}: {{{{ {value} | quote }}}}" for key, value in data.items())]
    return "\n".join(lines)


def chart(text, **more):
    return files({"Chart.yaml": CHART, "templates/out.yaml": text, **more})


async def test_a_chart_is_rendered_with_its_values_release_and_hooks(tenant, operate, server):
    out = template(
        "out",
        default=".Values.default",
        given=".Values.given",
        private=".Values.private",
        release='print .Release.Namespace "/" .Release.Name',
        version=".Capabilities.KubeVersion.Minor",
        api='.Capabilities.APIVersions.Has "example.com/v1"',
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
    options["kubernetesAPIs"] = {"groupVersions": ["example.com/v1"]}
    await tenant.put_secret("private", **{"values.yaml": "private: sécret 🔑"})
    async with operate():
        app = await tenant.deploy(
            server.offer(tar({f"shop/{path}": text for path, text in paths.items()})),
            helmTemplate=options,
            values={"given": "a,b=--set"},
            valuesFrom=[{"secretRef": {"name": "private"}}],
        )
    assert {item.name for item in app.status.inventory} == {"out", "install"}
    assert await tenant.data("out") == {
        "default": "chart",
        "given": "a,b=--set",
        "private": "sécret 🔑",
        "release": f"{tenant.name}/app",
        "version": "31",
        "api": "true",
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


async def test_a_chart_reaches_no_host_cluster_or_variable(
    tenant, operate, bystander, control_plane, monkeypatch
):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.kubeconfig))
    monkeypatch.setenv("HELM_KUBEAPISERVER", bystander.url)
    await tenant.put(config_map("private", a="1"))
    probe = template(
        "out",
        found=f'lookup "v1" "ConfigMap" "{tenant.name}" "private" | len',
        address='getHostByName "localhost"',
    )
    schema = {"values.schema.json": json.dumps({"$ref": f"{bystander.url}/schema.json"})}
    needs = f"{CHART}dependencies: [{{name: db, version: 1.0.0, repository: '{bystander.url}'}}]"
    async with operate():
        await tenant.deploy(chart(probe, **schema), helmTemplate={})
        assert await tenant.data("out") == {"found": "0", "address": ""}

        source = chart(probe, **{"Chart.yaml": needs})
        assert "missing in charts/" in await tenant.refused(
            "TemplateFailed", source, helmTemplate={}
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
