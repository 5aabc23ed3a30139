import json

import pytest
import yaml

from tests.app_controller.tenants import config_map, files, text_of

pytestmark = pytest.mark.usefixtures("kustomize")


def folder(kustomization, **more):
    page = text_of(config_map("page", a="1"))
    return files({"kustomization.yaml": yaml.safe_dump(kustomization), "page.yaml": page, **more})


def builtin(kind, **fields):
    return text_of({"apiVersion": "builtin", "kind": kind, "metadata": {"name": "a"}, **fields})


async def test_an_overlay_is_built_on_its_base(tenant, operate):
    overlay = {"resources": ["../base"], "namePrefix": "prod-", "transformers": ["suffix.yaml"]}
    overlay["configMapGenerator"] = [
        {
            "name": "made",
            "literals": ["a=é🔑", "url=https://example.com"],
            "options": {"disableNameSuffixHash": True},
        }
    ]
    paths = {
        "base/kustomization.yaml": "\ufeffresources:\r\n- page.yaml\r\n",
        "base/page.yaml": text_of(config_map("page", a="$(values.a)")),
        "prod/kustomization.yaml": yaml.safe_dump(overlay),
        "prod/suffix.yaml": builtin(
            "SuffixTransformer", suffix="-1", fieldSpecs=[{"path": "metadata/name"}]
        ),
    }
    async with operate():
        await tenant.deploy(files(paths), kustomize={"path": "prod"}, values={"a": "given"})
        assert await tenant.data("prod-page-1") == {"a": "given"}
        assert await tenant.data("prod-made-1") == {"a": "é🔑", "url": "https://example.com"}

        assert "kustomize: {path: base}" in await tenant.refused("InvalidManifest", files(paths))
        await tenant.deploy(folder({"resources": ["page.yaml"]}))
        assert await tenant.data("page") == {"a": "1"}
        message = await tenant.refused("TemplateFailed", folder({"resources": ["page.yaml"] * 2}))
        assert "already registered" in message
        assert "app-controller-" not in message


async def test_a_kustomization_reaches_no_host_plugin_or_other_folder(
    tenant, operate, bystander, tmp_path
):
    url = f"{bystander.url}/a.yaml"
    (tmp_path / "kustomization.yaml").write_text("configMapGenerator: [{name: a, literals: [a=b]}]")
    patcher = builtin("PatchTransformer", path=url)
    function = text_of({"apiVersion": "example.com/v1", "kind": "Run", "metadata": {"name": "a"}})
    # kustomize reads an entry as YAML first, and as a path if that fails.
    one_line = json.dumps(yaml.safe_load(patcher)) + " #/../../../t.yaml"
    nameless = "apiVersion: builtin\nkind: PatchTransformer\n#/../t.yaml"
    harmless = builtin("SuffixTransformer", suffix="-1", fieldSpecs=[{"path": "metadata/name"}])
    cases = [
        ("remote base", folder({"resources": [url]})),
        ("remote base", folder({"Components": [url]})),
        ("remote base", folder({"bases": ["sub"]}, **{"sub/Kustomization": f"resources: [{url}]"})),
        ("remote file", folder({"patches": [{"PATH": url}]})),
        ("remote file", folder({"crds": [url]})),
        ("remote file", folder({"configMapGenerator": [{"name": "a", "files": [f"a={url}"]}]})),
        ("remote file", folder({"transformers": ["t.yaml"]}, **{"t.yaml": patcher})),
        ("plugin", folder({"transformers": [patcher]})),
        ("plugin", folder({"transformers": [one_line]}, **{"t.yaml": harmless})),
        ("plugin", folder({"transformers": [nameless]}, **{"t.yaml": patcher})),
        ("plugin", folder({"transformers": ["."]})),
        ("plugin", folder({"generators": ["g.yaml"]}, **{"g.yaml": function})),
        ("helmCharts", folder({"helmCharts": [{"name": "a"}]})),
    ]
    async with operate():
        for advice, source in cases:
            assert advice in await tenant.refused("TemplateFailed", source)
        await tenant.refused("UnsafePath", folder({"resources": [f"{'../' * 9}{tmp_path}"]}))


async def test_what_needs_ytt_or_sops_is_refused_in_a_kustomization_too(tenant, operate):
    generator = {"secretGenerator": [{"name": "a", "envs": ["a.env"]}]}
    encrypted = "a=ENC[AES256_GCM,data:eA==]\nsops_mac=ENC[AES256_GCM,data:eA==]\n"
    async with operate():
        source = folder(generator, **{"a.env": encrypted})
        assert "a.env needs sops" in await tenant.refused("UnsupportedTemplate", source)
        source = folder({"resources": ["a.yaml"]}, **{"a.yaml": "kind: #@ name"})
        assert "a.yaml needs ytt" in await tenant.refused("UnsupportedTemplate", source)
