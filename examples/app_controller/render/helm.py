"""Renders a chart with `helm template`, which gets no cluster, plugins or repositories."""

import json
import os
import re
from pathlib import Path

import anyio
import attrs

import reconcilekit as rk

from ..fetch.files import Files, clean_path, inside
from ..problems import Problem, over_limit
from ..programs import Ended, run_program, scratch_folder
from ..resources import HelmTemplate
from ..settings import Settings
from .manifests import Manifest, manifests_in
from .values import Values
from .yamltext import YamlReader

_RELEASE = re.compile(r"[a-z0-9][-a-z0-9.]{0,52}")
_API = re.compile(r"[a-z0-9][-A-Za-z0-9./]{0,400}")
_PLACE = re.compile(r"/(templates/[\w./-]+)((?::\d+)?)")
_DEPLOY_HOOKS = re.compile(r"(pre|post)-(install|upgrade)")


@attrs.frozen(kw_only=True)
class Release:
    name: str
    namespace: str
    values: Values = attrs.field(repr=False)
    is_confidential: bool


async def render_chart(
    files: Files, template: HelmTemplate, release: Release, ctx: rk.Context, settings: Settings
) -> list[Manifest]:
    root = clean_path(template.path)
    chart = {name: data for path, data in files.items() if (name := inside(root, path))}
    if "Chart.yaml" not in chart:
        raise Problem(
            "TemplateFailed", f"There is no Chart.yaml in {root or '.'!r}. Check helmTemplate.path."
        )
    arguments = _arguments(template, release)
    async with scratch_folder() as folder:
        await ctx.run_blocking(_write, folder, chart, release.values)
        ended = await _run(arguments, folder, settings)
    if len(ended.output) > settings.yaml_bytes:
        raise over_limit("The size of helm's output in bytes", settings.yaml_bytes)
    if re.search(r"^fatal error: .*memory", ended.errors, re.MULTILINE):
        raise over_limit("The memory of helm in bytes", settings.program_memory_bytes)
    if not ended.succeeded:
        raise Problem("TemplateFailed", _explain(ended.errors, chart, release))
    documents = await ctx.run_blocking(
        YamlReader(settings).documents, ended.output, "helm's output"
    )
    return list(filter(_is_deployed, manifests_in(documents, "helm's output")))


def _arguments(template: HelmTemplate, release: Release) -> list[str]:
    """Each of a tenant's words is checked, and follows an `=` or the `--`."""
    if not _RELEASE.fullmatch(release.name):
        raise Problem(
            "TemplateFailed",
            f"{release.name!r} cannot name a release. Set helmTemplate.name to at most 53 "
            "lower-case letters, digits and dashes.",
        )
    apis = template.kubernetes_apis.group_versions if template.kubernetes_apis else []
    if not all(map(_API.fullmatch, apis)):
        raise Problem("TemplateFailed", "Write each of kubernetesAPIs like example.com/v1.")
    version = template.kubernetes_version
    return [
        "--include-crds",
        # To check values.schema.json, helm would follow its $refs to any URL or file.
        "--skip-schema-validation",
        "--values=values.json",
        f"--namespace={release.namespace}",
        *([f"--kube-version={version.version}"] if version else []),
        *(f"--api-versions={api}" for api in apis),
        *("--", release.name, "./chart"),
    ]


def _write(folder: Path, chart: Files, values: Values) -> None:
    (folder / "values.json").write_text(json.dumps(values, ensure_ascii=False), encoding="utf-8")
    for name, data in chart.items():
        path = folder / "chart" / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            raise Problem("TemplateFailed", f"Cannot write {name!r}: {error.strerror}.") from None


async def _run(arguments: list[str], folder: Path, settings: Settings) -> Ended:
    with anyio.move_on_after(settings.helm_seconds):
        return await run_program(
            "helm",
            "template",
            *arguments,
            folder=folder,
            variables={"KUBECONFIG": os.devnull, "GOMAXPROCS": "1"},
            memory_bytes=settings.program_memory_bytes,
            file_bytes=settings.yaml_bytes,
        )
    raise Problem("TimedOut", f"helm took over {settings.helm_seconds:g} s. Simplify the chart.")


def _explain(errors: str, chart: Files, release: Release) -> str:
    if not release.is_confidential:
        return f"helm failed: {errors.partition('Use --debug')[0].strip()}"
    # A template can encode a secret in any way, so blanking out the known values would not do.
    places = (path + line for path, line in _PLACE.findall(errors) if path in chart)
    return (
        f"helm failed in {next(places, 'the chart')}. Its message is withheld, because this App "
        "reads a Secret. To see it, run `helm template` with the same values."
    )


def _is_deployed(manifest: Manifest) -> bool:
    """Install and upgrade hooks become ordinary objects. A delete or test hook must never run."""
    hook = (manifest["metadata"].get("annotations") or {}).get("helm.sh/hook")
    return not hook or bool(_DEPLOY_HOOKS.search(str(hook)))
