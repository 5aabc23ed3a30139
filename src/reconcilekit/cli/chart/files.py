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
_HELMS_LABELS = {
    "app.kubernetes.io/instance": ".Release.Name",
    "app.kubernetes.io/managed-by": ".Release.Service",
}
_TAG_IS_TEXT = (
    '{{- if kindIs "float64" .Values.image.tag }}\n'
    '{{- fail "Put image.tag in quotes, or Helm reads it as a number and rewrites it." }}\n'
    "{{- end }}\n"
)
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
        if not (text := "".join(_document(one, part, parts) for one in manifests)):
            continue
        if condition := _CONDITIONS.get(part):
            text = _only_if(condition, text)
        if part == "workload":
            text = _TAG_IS_TEXT + ("" if parts.is_coordinated else _ONE_REPLICA) + text
        files[f"templates/{part}.yaml"] = text
    return files


def _document(manifest: Manifest, part: str, parts: Parts) -> str:
    template = template_of(_with_values(copy.deepcopy(manifest), part, parts), _words(parts))
    is_scrapers_binding = "roleRef" in manifest and part != "rbac"
    text = f"---\n{template}"
    return _only_if(_CONDITIONS["rbac"], text) if is_scrapers_binding else text


def _only_if(condition: str, text: str) -> str:
    return f"{{{{- if {condition} }}}}\n{text}{{{{- end }}}}\n"


def _words(parts: Parts) -> dict[str, str]:
    # By Helm's custom, an empty name asks for the chart's own.
    account = f'{{{{ .Values.serviceAccount.name | default "{parts.installation.name}" }}}}'
    return {RELEASE_NAMESPACE: "{{ .Release.Namespace }}", _ACCOUNT: account}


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
    _extend_metadata(manifest["metadata"], [], annotations.get(part, []))
    if chosen := _MORE_LABELS.get(kind):
        # A Prometheus may select by any label, so these replace ours. The flags' are defaults.
        own = {key: json.dumps(value) for key, value in parts.installation.labels.items()}
        pairs = " ".join(f'"{key}" {value}' for key, value in (own | _HELMS_LABELS).items())
        manifest["metadata"]["labels"] = Block(
            _merged([chosen, f"dict {pairs}", ".Values.commonLabels"])
        )
    if part == "workload":
        spec["replicas"] = Inline("{{ int .Values.replicaCount }}")
        pods = spec["template"]
        _extend_metadata(pods["metadata"], [".Values.podLabels"], [".Values.podAnnotations"])
        _extend_pod(pods["spec"])
    elif part == "service-account":
        manifest["metadata"]["name"] = _ACCOUNT
    elif part == "rbac":
        _adapt_rbac(manifest, _words(parts))
    elif kind == "PodDisruptionBudget":
        spec["maxUnavailable"] = Inline("{{ .Values.podDisruptionBudget.maxUnavailable }}")
    elif kind == "ServiceMonitor":
        names = "interval", "relabelings", "metricRelabelings"
        spec["endpoints"][0] |= {name: Block(f".Values.serviceMonitor.{name}") for name in names}
    prefix = f"system:serviceaccount:{RELEASE_NAMESPACE}:"
    for condition in _match_conditions(manifest):
        condition["expression"] = condition["expression"].replace(
            f"'{prefix}{parts.installation.name}'", f"'{prefix}{_ACCOUNT}'"
        )
    return manifest


def _match_conditions(manifest: Manifest) -> Iterator[dict[str, str]]:
    for webhook in manifest.get("webhooks", ()):
        yield from webhook.get("matchConditions", ())


def _extend_metadata(metadata: Manifest, labels: list[str], annotations: list[str]) -> None:
    metadata["labels"] = metadata.get("labels", {}) | {
        key: Inline(f"{{{{ quote {value} }}}}") for key, value in _HELMS_LABELS.items()
    }
    for field, sources in {
        "labels": [*labels, ".Values.commonLabels"],
        "annotations": [*annotations, ".Values.commonAnnotations"],
    }.items():
        pipeline = _merged(sources)
        if own := metadata.get(field):  # Selectors go by these, so no value may replace them.
            own[More(f"omit ({pipeline}) {' '.join(map(json.dumps, own))}")] = None
        else:
            metadata[field] = Block(pipeline)


def _merged(sources: list[str]) -> str:
    """The first wins. A value that was set to null is missing, which `merge` would refuse."""
    return f"merge (dict) {' '.join(f'({one} | default dict)' for one in sources)}"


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


def _adapt_rbac(manifest: Manifest, words: dict[str, str]) -> None:
    for subject in manifest.get("subjects", ()):
        subject["name"] = _ACCOUNT
    metadata = manifest["metadata"]
    if (namespace := metadata.get("namespace", RELEASE_NAMESPACE)) == RELEASE_NAMESPACE:
        return
    # The release may be installed there, and its own Role has the same name.
    suffix = f'{{{{ if eq .Release.Namespace "{namespace}" }}}}:named{{{{ end }}}}'
    name = Inline(f'{quoted(metadata["name"], words)[:-1]}{suffix}"')
    for holder in (metadata, manifest.get("roleRef", {})):
        holder["name"] = name
