"""The API: App, Package, PackageRepository and TenantQuota."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

import reconcilekit as rk

from .revisions import Deployed, Revision
from .sources import (
    FETCH_RULES,
    NAME,
    REFERENCE_RULES,
    ChartRepository,
    Reference,
    Source,
    exactly_one_of,
)
from .versions import VERSION

GROUP = "apps.reconcilekit.example.com"

_LABEL = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
_DURATION = r"^([0-9]{1,6}[hms]){1,3}$"
_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = [rk.Column("Ready", f"{_READY}.status"), rk.Column("Reason", f"{_READY}.reason")]


def seconds_in(duration: str) -> int:
    """Reads a duration such as "1h30m"."""
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))


class Identity(NamedTuple):
    """Names an object, whatever its API version."""

    group: str
    kind: str
    namespace: str
    name: str


@attrs.define(kw_only=True)
class Item:
    """An object that was deployed, or is about to be."""

    api_version: str
    kind: str
    name: str
    namespace: str | None = None
    uid: str | None = None
    fields: str | None = rk.field(default=None, description="A hash of the applied fields' names.")

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.api_version.rpartition("/")[0], self.kind

    @property
    def identity(self) -> Identity:
        return Identity(*self.group_kind, self.namespace or "", self.name)

    def __str__(self) -> str:
        return f"{self.kind} {rk.Key(self.namespace or '', self.name)}"


@attrs.define(kw_only=True)
class Status:
    observed_generation: int = 0
    conditions: list[rk.Condition] = attrs.Factory(list)
    useful_error_message: str | None = None
    inventory: list[Item] = attrs.Factory(list)


@attrs.define(kw_only=True)
class KubernetesVersion:
    version: str = rk.field(pattern=r"^v?[0-9]+\.[0-9]+(\.[0-9]+)?$")


@attrs.define(kw_only=True)
class KubernetesApis:
    group_versions: list[str] = rk.field(factory=list, max_items=100)


@attrs.define(kw_only=True)
class HelmTemplate:
    path: str = rk.field(default="", description="The folder that holds Chart.yaml.")
    name: str | None = rk.field(default=None, description="The release. By default the App's name.")
    kubernetes_version: KubernetesVersion | None = None
    kubernetes_apis: KubernetesApis | None = rk.field(default=None, name="kubernetesAPIs")
    repositories: list[ChartRepository] | None = rk.field(
        default=None, max_items=8, description="Credentials for the chart's dependencies."
    )

    def references(self) -> Iterator[tuple[str, str]]:
        return (
            ("Secret", one.secret_ref.name) for one in self.repositories or () if one.secret_ref
        )


@attrs.define(kw_only=True)
class Kustomize:
    path: str = rk.field(default="", description="The folder that holds kustomization.yaml.")


@attrs.define(kw_only=True)
class Recipe:
    """How files become manifests, in an App or a Package."""

    helm_template: HelmTemplate | None = None
    kustomize: Kustomize | None = None
    # Declared, because the API server would drop an unknown field and leave the files as plain.
    template: list[dict[str, Any]] | None = rk.field(default=None, description="Always refused.")


_RECIPE_RULES = [
    rk.Rule(
        "!has(self.template) && !(has(self.helmTemplate) && has(self.kustomize))",
        message="set at most one of helmTemplate, kustomize, and no template: "
        "ytt, sops and cue are not supported",
    )
]


@attrs.define(kw_only=True)
class PackageSpec(Recipe):
    ref_name: str = rk.field(pattern=NAME, max_length=190)
    version: str = rk.field(pattern=f"^{VERSION}$", max_length=60)
    fetch: list[Source] = rk.field(min_items=1, max_items=8, rules=FETCH_RULES)
    values: dict[str, Any] | None = rk.field(default=None, description="Defaults for its Apps.")


@rk.resource(
    group=GROUP,
    version="v1",
    namespaced=False,
    external=False,  # Ours, although nothing reconciles it.
    columns=[rk.Column("Package", ".spec.refName"), rk.Column("Version", ".spec.version")],
)
class Package(rk.Resource):
    """One version of something that any App may install."""

    spec: PackageSpec = rk.field(rules=_RECIPE_RULES)


@attrs.define(kw_only=True)
class RepositorySpec:
    fetch: list[Source] = rk.field(min_items=1, max_items=8, rules=FETCH_RULES)
    sync_period: str = rk.field(default="10m", pattern=_DURATION)
    paused: bool = False


@rk.resource(group=GROUP, version="v1", namespaced=False, columns=_COLUMNS)
class PackageRepository(rk.Resource):
    """A bundle of Packages to keep in step."""

    spec: RepositorySpec
    status: Status = attrs.Factory(Status)


@attrs.define(kw_only=True)
class Prereleases:
    identifiers: list[str] = rk.field(factory=list, description="Such as rc. By default all.")


@attrs.define(kw_only=True)
class VersionSelection:
    constraints: str = rk.field(default="*", max_length=256)
    prereleases: Prereleases | None = None


@attrs.define(kw_only=True)
class PackageReference:
    ref_name: str = rk.field(pattern=NAME, max_length=190)
    version_selection: VersionSelection = attrs.Factory(VersionSelection)


@attrs.define(kw_only=True)
class ValuesReference(Reference):
    key: str | None = rk.field(default=None, description="By default all keys, in order.")


@attrs.define(kw_only=True)
class ValuesFrom:
    config_map_ref: ValuesReference | None = None
    secret_ref: ValuesReference | None = None


@attrs.define(kw_only=True)
class KubeconfigReference(Reference):
    key: str = "value"


@attrs.define(kw_only=True)
class Cluster:
    kubeconfig_secret_ref: KubeconfigReference
    namespace: str | None = rk.field(default=None, pattern=_LABEL, max_length=63)


@attrs.define(kw_only=True)
class AppSpec(Recipe):
    service_account_name: str | None = rk.field(default=None, pattern=NAME, max_length=253)
    cluster: Cluster | None = None
    default_namespace: str | None = rk.field(default=None, pattern=_LABEL, max_length=63)

    fetch: list[Source] | None = rk.field(default=None, min_items=1, max_items=8, rules=FETCH_RULES)
    package_ref: PackageReference | None = None
    values_from: list[ValuesFrom] = rk.field(factory=list, max_items=16, rules=REFERENCE_RULES)
    values: dict[str, Any] | None = None

    sync_period: str = rk.field(default="10m", pattern=_DURATION)
    paused: bool = False
    noop_delete: bool = False

    def references(self) -> Iterator[tuple[str, str]]:
        """The kind and name of each ConfigMap and Secret that it reads."""
        for source in self.fetch or ():
            yield from source.references()
        if self.helm_template:
            yield from self.helm_template.references()
        for entry in self.values_from:
            if entry.config_map_ref:
                yield "ConfigMap", entry.config_map_ref.name
            if entry.secret_ref:
                yield "Secret", entry.secret_ref.name
        if self.cluster:
            yield "Secret", self.cluster.kubeconfig_secret_ref.name

    @property
    def is_confidential(self) -> bool:
        """Whether a Secret's content may be in its manifests, or in an error about them."""
        files = [entry for one in self.fetch or () if one.inline for entry in one.inline.paths_from]
        return any(e.secret_ref for e in files) or any(e.secret_ref for e in self.values_from)


@attrs.define(kw_only=True)
class AppStatus(Status):
    ref_name: str | None = rk.field(default=None, description="Of the Package last deployed.")
    version: str | None = rk.field(default=None, description="Of the Package last deployed.")
    deployed: Deployed | None = None
    revision: Revision | None = None
    last_handled_sync: str | None = rk.field(default=None, description="Of the sync annotation.")


_APP_RULES = [
    exactly_one_of("serviceAccountName", "cluster"),
    exactly_one_of("fetch", "packageRef"),
    *_RECIPE_RULES,
    rk.Rule(
        "!(has(self.packageRef) && (has(self.helmTemplate) || has(self.kustomize)))",
        message="a Package has its own helmTemplate or kustomize: remove this one",
    ),
    rk.Rule(
        "has(self.cluster) == has(oldSelf.cluster)",
        message="an App cannot move to another cluster: delete it, and create it again",
    ),
]


@rk.resource(
    group=GROUP,
    version="v1",
    columns=[
        *_COLUMNS,
        rk.Column("Version", ".status.version"),
        rk.Column("Revision", ".status.deployed.number"),
        rk.Column("Source", ".status.deployed.source", priority=1),
    ],
)
class App(rk.Resource):
    """Manifests to fetch, render and keep deployed."""

    spec: AppSpec = rk.field(rules=_APP_RULES)
    status: AppStatus = attrs.Factory(AppStatus)


@attrs.define(kw_only=True)
class QuotaSpec:
    weight: int = rk.field(default=1, minimum=1, maximum=1000)
    max_workers: int | None = rk.field(default=None, minimum=1, maximum=1000)
    passes_per_minute: int | None = rk.field(default=None, minimum=1, maximum=1_000_000)
    burst: int = rk.field(default=1, minimum=1, maximum=1_000_000)


@rk.resource(group=GROUP, version="v1", plural="tenantquotas", namespaced=False, external=False)
class TenantQuota(rk.Resource):
    """The share of the controller that the namespace of the same name gets."""

    spec: QuotaSpec
