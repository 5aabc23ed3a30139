"""What the model classes of kubernetes-asyncio do not say: group, plural, scope and field types."""

import functools
import importlib
import re
from datetime import datetime
from typing import Any, NamedTuple

from reconcilekit.model import table
from reconcilekit.model.quantity import QuantityText
from reconcilekit.model.resource import plural_of

# Each group's namespaced kinds, then its cluster-scoped kinds.
_GROUPS = {
    "": (
        "Binding ConfigMap Endpoints Event LimitRange PersistentVolumeClaim Pod PodTemplate "
        "ReplicationController ResourceQuota Secret Service ServiceAccount",
        "ComponentStatus Namespace Node PersistentVolume",
    ),
    "admissionregistration.k8s.io": (
        "",
        "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration "
        "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration",
    ),
    "apiextensions.k8s.io": ("", "CustomResourceDefinition"),
    "apiregistration.k8s.io": ("", "APIService"),
    "apps": ("ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet", ""),
    "authentication.k8s.io": ("", "SelfSubjectReview TokenReview"),
    "authorization.k8s.io": (
        "LocalSubjectAccessReview",
        "SelfSubjectAccessReview SelfSubjectRulesReview SubjectAccessReview",
    ),
    "autoscaling": ("HorizontalPodAutoscaler", ""),
    "batch": ("CronJob Job", ""),
    "certificates.k8s.io": (
        "PodCertificateRequest",
        "CertificateSigningRequest ClusterTrustBundle",
    ),
    "coordination.k8s.io": ("Lease LeaseCandidate", ""),
    "discovery.k8s.io": ("EndpointSlice", ""),
    "flowcontrol.apiserver.k8s.io": ("", "FlowSchema PriorityLevelConfiguration"),
    "internal.apiserver.k8s.io": ("", "StorageVersion"),
    "lifecycle.k8s.io": ("Eviction EvictionRequest", ""),
    "networking.k8s.io": ("Ingress NetworkPolicy", "IPAddress IngressClass ServiceCIDR"),
    "node.k8s.io": ("", "RuntimeClass"),
    "policy": ("PodDisruptionBudget", ""),
    "rbac.authorization.k8s.io": ("Role RoleBinding", "ClusterRole ClusterRoleBinding"),
    "resource.k8s.io": (
        "ResourceClaim ResourceClaimTemplate",
        "DeviceClass DeviceTaintRule ResourcePoolStatusRequest ResourceSlice",
    ),
    "scheduling.k8s.io": ("CompositePodGroup PodGroup Workload", "PriorityClass"),
    "storage.k8s.io": (
        "CSIStorageCapacity",
        "CSIDriver CSINode StorageClass VolumeAttachment VolumeAttributesClass",
    ),
    "storagemigration.k8s.io": ("", "StorageVersionMigration"),
}
_KINDS = {
    kind: (group, kind in namespaced.split())
    for group, (namespaced, cluster_scoped) in _GROUPS.items()
    for kind in f"{namespaced} {cluster_scoped}".split()
}
# Models that share a kind's name, but are only part of an object or the body of a subresource.
_NAMESAKES = {"CoreV1ResourceClaim", "V1Eviction"}
_SCALARS = {"str": str, "int": int, "float": float, "bool": bool, "datetime": datetime}


class BuiltinKind(NamedTuple):
    """Where the API server serves a built-in kind."""

    api_version: str
    kind: str
    plural: str
    namespaced: bool


class ModelField(NamedTuple):
    """A field of a model: its wire name, its key in `vars(model)` and its type."""

    name: str
    key: str
    hint: Any


def is_model(cls: Any) -> bool:
    return hasattr(cls, "openapi_types") and cls.__module__.startswith("kubernetes_asyncio.")


def builtin_kind(cls: Any) -> BuiltinKind | None:
    """The kind of a model that the API server serves as a resource of its own."""
    if not is_model(cls) or cls.__name__ in _NAMESAKES or "metadata" not in cls.openapi_types:
        return None
    match = re.fullmatch(r"([A-Z][a-z]+)?(V\d+(?:(?:alpha|beta)\d+)?)(\w+)", cls.__name__)
    if not match or match[3] not in _KINDS:
        return None
    prefix, version, kind = match.groups()
    group, namespaced = ("events.k8s.io", True) if prefix == "Events" else _KINDS[kind]
    api_version = f"{group}/{version.lower()}".lstrip("/")
    return BuiltinKind(api_version, kind, plural_of_kind(kind), namespaced)


def plural_of_kind(kind: str) -> str:
    return "endpoints" if kind == "Endpoints" else plural_of(kind)


def builtin_scopes(group: str) -> dict[str, bool]:
    """Whether each resource of a built-in group is namespaced, by its plural."""
    kinds = [*_KINDS.items(), ("Event", ("events.k8s.io", True))]
    return {plural_of_kind(kind): namespaced for kind, (home, namespaced) in kinds if home == group}


def is_wholly_typed(api_version: str, kind: str) -> bool:
    """Whether this is a built-in kind with no free-form part, and so with no room for a null."""
    group = api_version.rpartition("/")[0]
    is_builtin = group == "events.k8s.io" or (kind in _KINDS and _KINDS[kind][0] == group)
    return is_builtin and kind not in table.FREE_FORM_KINDS


def is_quantity(cls: type, name: str) -> bool:
    """Whether a model's field, by its wire name, is a quantity, or a list or map of them."""
    return name in table.QUANTITIES.get(cls.__name__, ())


def schema_hints(cls: type) -> dict[str, Any]:
    """The type of each field by its wire name. For an IntOrString, the model says only `object`."""
    either = table.INT_OR_STRINGS.get(cls.__name__, ())
    return {name: int | str if name in either else hint for name, _, hint in model_fields(cls)}


@functools.cache
def model_fields(cls: Any) -> tuple[ModelField, ...]:
    return tuple(
        ModelField(
            cls.attribute_map[attribute],
            # Python mangles the `self.__from` behind a property called `_from`.
            f"_{cls.__name__}_{attribute}" if attribute.startswith("_") else f"_{attribute}",
            _hint(
                type_name, QuantityText if is_quantity(cls, cls.attribute_map[attribute]) else None
            ),
        )
        for attribute, type_name in cls.openapi_types.items()
    )


def blank_state(cls: Any) -> dict[str, Any]:
    """`vars()` of a model with nothing set."""
    return dict(vars(cls(local_vars_configuration=_without_validation())))


@functools.cache
def _without_validation() -> Any:
    configuration = importlib.import_module("kubernetes_asyncio.client").Configuration()
    configuration.client_side_validation = False
    return configuration


def _hint(type_name: str, leaf: type | None) -> Any:
    """`leaf` takes the place of the innermost type, if it is given."""
    if match := re.fullmatch(r"list\[(.+)\]", type_name):
        return list[_hint(match[1], leaf)]  # type: ignore[misc]
    if match := re.fullmatch(r"dict[(\[]str, (.+)[)\]]", type_name):
        # Go writes an empty slice in a map as null.
        return dict[str, _hint(match[1], leaf) | None]  # type: ignore[misc]
    models = importlib.import_module("kubernetes_asyncio.client.models")
    return leaf or _SCALARS.get(type_name) or getattr(models, type_name, object)
