"""Renders a chart with a dry run of helm, which gets no credentials, plugins or repositories.

`helm template` knows neither the cluster's APIs nor the revision. With its storage in memory,
`helm upgrade` does, and it still leaves checking and applying the objects to us.
"""

import json
import re
from typing import Any, NamedTuple

import attrs

import reconcilekit as rk

from ..deploy.target import Target
from ..fetch.dependencies import with_subcharts_unpacked
from ..fetch.files import Files
from ..problems import Problem
from ..programs import scratch_folder
from ..resources import HelmTemplate
from ..settings import Settings
from .gateway import Gateway, open_gateway
from .manifests import Hook, Manifest, manifests_in
from .tools import cause_in, run_tool, write_files
from .unsupported import refuse_sops, refuse_sops_text
from .values import Values
from .yamltext import YamlReader

_RELEASE = re.compile(r"[a-z0-9][-a-z0-9.]{0,52}")
_API = re.compile(r"[a-z0-9][-A-Za-z0-9./]{0,400}")
_PLACE = re.compile(r"/((?:charts/[\w.-]+/)*templates/[\w./-]+)((?::\d+)?)")
_CRD_FILE = re.compile(r"(charts/[^/]+/)*crds/.*")
_TEMPLATE_FILE = re.compile(r"(charts/[^/]+/)*templates/.*")
_VARIABLES = {
    "KUBECONFIG": "kubeconfig",
    "HELM_DRIVER": "memory",
    "HELM_MEMORY_DRIVER_DATA": "history.json",
    "HELM_BURST_LIMIT": "1000",  # Discovery takes a request for each API.
}


class Output(NamedTuple):
    manifests: list[Manifest]
    hooks: list[Hook]
    has_read_secrets: bool


@attrs.frozen(kw_only=True)
class Release:
    name: str
    number: int
    chart: Files = attrs.field(repr=False)
    values: Values = attrs.field(repr=False)
    template: HelmTemplate
    target: Target
    ctx: rk.Context
    settings: Settings

    def __attrs_post_init__(self) -> None:
        if not _RELEASE.fullmatch(self.name):
            raise Problem(
                "TemplateFailed",
                f"{self.name!r} cannot name a release. Set helmTemplate.name to at most 53 "
                "lower-case letters, digits and dashes.",
            )
        apis = self.template.kubernetes_apis
        if apis and not all(map(_API.fullmatch, apis.group_versions)):
            raise Problem("TemplateFailed", "Write each of kubernetesAPIs like example.com/v1.")
        refuse_sops_text(self.chart.get("values.yaml", b""), "The chart's values.yaml")

    async def crds(self) -> list[Manifest]:
        """What is in crds/, also of the subcharts that the values turn on."""
        files = await self.ctx.run_blocking(with_subcharts_unpacked, self.chart, self.settings)
        if not any(map(_CRD_FILE.fullmatch, files)):
            return []
        # Without the templates, which may insist on these very CRDs.
        files = {path: data for path, data in files.items() if not _TEMPLATE_FILE.fullmatch(path)}
        command = "template", "--validate", "--include-crds", "--is-upgrade"
        output, _ = await self._helm(*command, chart=files, limit=self.settings.yaml_bytes)
        return await self.ctx.run_blocking(_parse, output, YamlReader(self.settings))

    async def render(self) -> Output:
        command = "upgrade", "--install", "--dry-run=server", "--output=json"
        # The output repeats the chart, in base64, and the values.
        limit = 2 * (sum(map(len, self.chart.values())) + self.settings.yaml_bytes)
        output, gateway = await self._helm(*command, chart=self.chart, limit=limit)
        manifests, hooks = await self.ctx.run_blocking(_parse_release, output, self.settings)
        return Output(manifests, hooks, gateway.has_read_secrets)

    async def _helm(self, *command: str, chart: Files, limit: int) -> tuple[bytes, Gateway]:
        async with (
            scratch_folder() as folder,
            open_gateway(self.target, self.template, self.settings) as gateway,
        ):
            await self.ctx.run_blocking(write_files, folder / "chart", chart)
            await self.ctx.run_blocking(write_files, folder, self._inputs(gateway))
            # Each of a tenant's words has been checked, and follows an `=` or the `--`.
            ended = await run_tool(
                *("helm", *command, "--values=values.json", f"--namespace={self.target.namespace}"),
                # To check values.schema.json, helm would follow its $refs to any URL or file.
                *("--skip-schema-validation", "--", self.name, "./chart"),
                folder=folder,
                variables=_VARIABLES,
                output_bytes=limit,
                settings=self.settings,
            )
        if gateway.problem:  # helm would go on without the APIs that it could not discover.
            raise gateway.problem
        if not ended.succeeded:
            raise Problem("TemplateFailed", self._explain(ended.errors, gateway))
        return ended.output, gateway

    def _inputs(self, gateway: Gateway) -> Files:
        last = {
            "name": self.name,
            "namespace": self.target.namespace,
            "version": self.number - 1,
            "info": {"status": "deployed"},
            "chart": {"metadata": {}},
        }
        kubeconfig = {
            "current-context": "target",
            "contexts": [{"name": "target", "context": {"cluster": "target"}}],
            "clusters": [{"name": "target", "cluster": {"server": gateway.url}}],
        }
        inputs = {
            "values.json": self.values,
            "history.json": [last] if self.number > 1 else [],
            "kubeconfig": kubeconfig,
        }
        return {
            name: json.dumps(data, ensure_ascii=False).encode() for name, data in inputs.items()
        }

    def _explain(self, errors: str, gateway: Gateway) -> str:
        if not (self.target.is_confidential or gateway.has_read_secrets):
            return f"helm failed: {cause_in(errors).replace(gateway.url, '')}"
        # A template can encode a secret in any way, so blanking out the known values would not do.
        places = (path + line for path, line in _PLACE.findall(errors) if path in self.chart)
        refusal = (
            f" A lookup was refused: the account {gateway.refusal}." if gateway.refusal else ""
        )
        return (
            f"helm failed in {next(places, 'the chart')}.{refusal} Its message is withheld, "
            "because this App reads a Secret. To see it, run `helm template --dry-run=server` "
            "with the same values."
        )


def _parse_release(output: bytes, settings: Settings) -> tuple[list[Manifest], list[Hook]]:
    release: dict[str, Any] = json.loads(output)
    reader = YamlReader(settings)
    hooks = [
        Hook(manifest, hook["events"], hook.get("weight", 0), hook.get("delete_policies", []))
        for hook in release.get("hooks") or ()
        if any(event.endswith(("-install", "-upgrade", "-delete")) for event in hook["events"])
        for manifest in _parse(hook["manifest"].encode(), reader)
    ]
    return _parse(release.get("manifest", "").encode(), reader), hooks


def _parse(text: bytes, reader: YamlReader) -> list[Manifest]:
    documents = reader.documents(text, "helm's output")
    refuse_sops(documents, "helm's output")
    return list(manifests_in(documents, "helm's output"))
