"""The files of a chart. Its templates are the plain manifests, with values let in."""

import copy
import importlib.resources
import json
import string
from collections.abc import Iterator
from typing import Any

from reconcilekit.cli.chart.template import Block, Inline, More, quoted, template_of
from reconcilekit.cli.manifests import Parts
from reconcilekit.cli.workload import Manifest
from reconcilekit.model.yamltext import dump_documents

# Stand for what only Helm knows, while the manifests are made.
RELEASE_NAMESPACE = "reconcilekit-release-namespace"
_ACCOUNT = "reconcilekit-release-account"
_WORDS = {
    RELEASE_NAMESPACE: "{{ .Release.Namespace }}",
    _ACCOUNT: "{{ .Values.serviceAccount.name }}",
}
_IMAGE = (
    '"{{ .Values.image.repository }}{{ with .Values.image.tag }}:{{ . }}{{ end }}'
    '{{ with .Values.image.digest }}@{{ . }}{{ end }}"'
)
_CONDITIONS = {
    "crds": ".Values.crds.enabled",
    "service-account": ".Values.serviceAccount.create",
    "rbac": ".Values.rbac.create",
    "service-monitor": ".Values.serviceMonitor.enabled",
    "alerts": ".Values.alerts.enabled",
    "disruption-budget": ".Values.podDisruptionBudget.enabled",
}
_MORE_LABELS = {
    "ServiceMonitor": ".Values.serviceMonitor.labels",
    "PrometheusRule": ".Values.alerts.labels",
}
_KEEP = '(ternary (dict "helm.sh/resource-policy" "keep") (dict) .Values.crds.keep)'
_ONE_REPLICA = (
    "{{- if gt (int .Values.replicaCount) 1 }}\n"
    '{{- fail "The replicas would all work on the same objects. Set replicaCount to 1, or write '
    'the chart again with --leader-election NAME or --shard-group NAME." }}\n'
    "{{- end }}\n"
)


def chart_files(parts: Parts) -> dict[str, str]:
    """By path. `parts` must be for the namespace `RELEASE_NAMESPACE`."""
    files = {"Chart.yaml": _chart(parts), "values.yaml": _values(parts)}
    for part, manifests in parts.manifests.items():
        documents = (_with_values(copy.deepcopy(one), part, parts) for one in manifests)
        if not (text := "".join(f"---\n{template_of(one, _WORDS)}" for one in documents)):
            continue
        if condition := _CONDITIONS.get(part):
            text = f"{{{{- if {condition} }}}}\n{text}{{{{- end }}}}\n"
        if part == "workload" and not parts.is_coordinated:
            text = _ONE_REPLICA + text
        files[f"templates/{part}.yaml"] = text
    return files


def _image_of(parts: Parts) -> tuple[str, str, str]:
    """Its repository, tag and digest. A colon before a slash is a registry's port."""
    named, _, digest = parts.installation.image.partition("@")
    repository, colon, tag = named.rpartition(":")
    return (repository, tag, digest) if colon and "/" not in tag else (named, "", digest)


def _chart(parts: Parts) -> str:
    name = parts.installation.name
    chart = {"apiVersion": "v2", "name": name, "description": f"The {name} operator"}
    return _yaml(
        **chart, type="application", version="0.1.0", appVersion=_image_of(parts)[1] or "latest"
    )


def _values(parts: Parts) -> str:
    (workload,) = parts.manifests["workload"]
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    scalars: dict[str, object] = {
        **dict(zip(("repository", "tag", "digest"), _image_of(parts), strict=True)),
        "name": parts.installation.name,
        "replicas": workload["spec"]["replicas"],
        "labels": parts.monitoring_labels,
    }
    for part in ("crds", "service-monitor", "alerts", "disruption-budget"):
        scalars[part.replace("-", "_")] = part not in parts.left_out
    text = (importlib.resources.files(__package__) / "values.yaml.txt").read_text("utf-8")
    return string.Template(text).substitute(
        {name: json.dumps(value) for name, value in scalars.items()},
        resources=_yaml(resources=container["resources"]),
        spread=_yaml(topologySpreadConstraints=pod.get("topologySpreadConstraints", [])),
        pod_security=_yaml(podSecurityContext=pod["securityContext"]),
        security=_yaml(securityContext=container["securityContext"]),
    )


def _yaml(**fields: object) -> str:
    return dump_documents([fields]).decode()


def _with_values(manifest: Manifest, part: str, parts: Parts) -> Manifest:
    kind, spec = manifest["kind"], manifest.get("spec", {})
    annotations = {"crds": [_KEEP], "service-account": [".Values.serviceAccount.annotations"]}
    labels = [_MORE_LABELS[kind]] if kind in _MORE_LABELS else []
    if labels:  # Those from flags are defaults in the values.
        manifest["metadata"]["labels"] = parts.installation.labels
    _extend_metadata(manifest["metadata"], labels, annotations.get(part, []))
    if part == "workload":
        spec["replicas"] = Inline("{{ int .Values.replicaCount }}")
        pods = spec["template"]
        _extend_metadata(pods["metadata"], [".Values.podLabels"], [".Values.podAnnotations"])
        _extend_pod(pods["spec"])
    elif part == "service-account":
        manifest["metadata"]["name"] = _ACCOUNT
    elif part == "rbac":
        _adapt_rbac(manifest)
    elif kind == "PodDisruptionBudget":
        spec["maxUnavailable"] = Inline("{{ .Values.podDisruptionBudget.maxUnavailable }}")
    elif kind == "ServiceMonitor":
        names = "interval", "relabelings", "metricRelabelings"
        spec["endpoints"][0] |= {name: Block(f".Values.serviceMonitor.{name}") for name in names}
    own = f"system:serviceaccount:{RELEASE_NAMESPACE}:"
    for condition in _match_conditions(manifest):
        condition["expression"] = condition["expression"].replace(
            f"'{own}{parts.installation.name}'", f"'{own}{_ACCOUNT}'"
        )
    return manifest


def _match_conditions(manifest: Manifest) -> Iterator[dict[str, str]]:
    for webhook in manifest.get("webhooks", ()):
        yield from webhook.get("matchConditions", ())


def _extend_metadata(metadata: Manifest, labels: list[str], annotations: list[str]) -> None:
    metadata["labels"] = metadata.get("labels", {}) | {
        "app.kubernetes.io/instance": Inline("{{ quote .Release.Name }}"),
        "app.kubernetes.io/managed-by": Inline("{{ quote .Release.Service }}"),
    }
    for field, sources in {
        "labels": [*labels, ".Values.commonLabels"],
        "annotations": [*annotations, ".Values.commonAnnotations"],
    }.items():
        # A value that was set to null is missing, which `merge` would refuse.
        safe = [one if one is _KEEP else f"({one} | default dict)" for one in sources]
        pipeline = f"merge (dict) {' '.join(safe)}"
        if own := metadata.get(field):  # Selectors go by these, so no value may replace them.
            own[More(f"omit ({pipeline}) {' '.join(map(json.dumps, own))}")] = None
        else:
            metadata[field] = Block(pipeline)


def _extend_pod(pod: dict[str, Any]) -> None:
    for name in (
        *("imagePullSecrets", "nodeSelector", "tolerations", "affinity"),
        *("priorityClassName", "topologySpreadConstraints"),
    ):
        pod[name] = Block(f".Values.{name}")
    pod["serviceAccountName"] = _ACCOUNT
    pod["securityContext"] = Block(".Values.podSecurityContext")
    pod["volumes"].append(More(".Values.extraVolumes"))
    (container,) = pod["containers"]
    container["image"] = Inline(_IMAGE)
    container["imagePullPolicy"] = Block(".Values.image.pullPolicy")
    container["args"] = Block(".Values.extraArgs")
    container["env"].append(More(".Values.env"))
    container["volumeMounts"].append(More(".Values.extraVolumeMounts"))
    for name in ("envFrom", "resources", "securityContext"):
        container[name] = Block(f".Values.{name}")


def _adapt_rbac(manifest: Manifest) -> None:
    for subject in manifest.get("subjects", ()):
        subject["name"] = _ACCOUNT
    metadata = manifest["metadata"]
    if (namespace := metadata.get("namespace", RELEASE_NAMESPACE)) == RELEASE_NAMESPACE:
        return
    # The release may be installed there, and its own Role has the same name.
    suffix = f'{{{{ if eq .Release.Namespace "{namespace}" }}}}:named{{{{ end }}}}'
    name = Inline(f'{quoted(metadata["name"], _WORDS)[:-1]}{suffix}"')
    for holder in (metadata, manifest.get("roleRef", {})):
        holder["name"] = name
