"""What tells the API server to call an operator: webhook configurations, and a CRD's conversion."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from reconcilekit.api.discovery import ApiResource
from reconcilekit.model.resource import require_definition
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.reconciler.permissions import target_of
from reconcilekit.runtime.settings import Settings
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration
from reconcilekit.runtime.webhooks.endpoint import Endpoint, Service
from reconcilekit.runtime.webhooks.exemptions import match_conditions


def _cluster_scoped(api_version: str, kind: str) -> ApiResource:
    return ApiResource(api_version, kind, f"{kind.lower()}s", False, False)


MUTATING = _cluster_scoped("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")
VALIDATING = _cluster_scoped("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")
CRDS = _cluster_scoped("apiextensions.k8s.io/v1", "CustomResourceDefinition")


class _Stage(NamedTuple):
    """A webhook's mutator or its validator."""

    declaration: WebhookDeclaration
    path: str
    operations: tuple[str, ...]
    condition: str | None


def configured_resources(spec: ManagerSpec) -> list[ApiResource]:
    """The kinds of webhook configuration that it needs."""
    return [resource for resource in (MUTATING, VALIDATING) if _stages(spec, resource)]


def configurations_for(
    spec: ManagerSpec, settings: Settings, endpoint: Endpoint
) -> dict[ApiResource, dict[str, Any]]:
    return {
        resource: {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {"name": endpoint.configuration},
            "webhooks": [
                _webhook(stage, settings, endpoint)
                # So that it sees what a later mutator adds, such as a sidecar.
                | ({"reinvocationPolicy": "IfNeeded"} if resource is MUTATING else {})
                for stage in _stages(spec, resource)
            ],
        }
        for resource in configured_resources(spec)
    }


def converted_crds(spec: ManagerSpec) -> list[str]:
    return sorted({require_definition(one.hub).crd_name for one in spec.conversions})


def conversion_for(endpoint: Endpoint) -> dict[str, Any]:
    """A CRD's `spec.conversion`."""
    config = endpoint.client_config("/convert")
    return {
        "strategy": "Webhook",
        "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": config},
    }


def _stages(spec: ManagerSpec, resource: ApiResource) -> list[_Stage]:
    stages = (
        _Stage(one, one.mutate_path, one.mutate_operations, None)
        if resource is MUTATING
        else _Stage(one, one.validate_path, one.validate_operations, one.validate_condition)
        for one in spec.webhooks
    )
    return [stage for stage in stages if stage.operations]


def _webhook(stage: _Stage, settings: Settings, endpoint: Endpoint) -> dict[str, Any]:
    one = stage.declaration
    target = target_of(one.codec)
    own = endpoint if isinstance(endpoint, Service) else None
    conditions = list(match_conditions(target, stage.operations, own))
    if stage.condition:
        conditions.append({"name": "has-something-to-check", "expression": stage.condition})
    namespaces = one.namespace_selector
    if target.namespaced is not False:
        for selector in _watched_namespaces(settings):
            namespaces &= selector
    rule = {
        "apiGroups": [target.group],
        "apiVersions": [name.rpartition("/")[2] for name in one.api_versions],
        "resources": [target.plural],
        "operations": list(stage.operations),
        "scope": "*",  # The default. Left out, it would look like drift to a server-side apply.
    }
    limits = {
        "namespaceSelector": namespaces.as_label_selector(),
        "objectSelector": one.object_selector.as_label_selector(),
        "matchConditions": conditions,
    }
    return {
        "name": f"{one.name}.{endpoint.configuration}",
        "admissionReviewVersions": ["v1"],
        "clientConfig": endpoint.client_config(stage.path),
        "rules": [rule],
        "matchPolicy": "Equivalent",
        "failurePolicy": one.failure_policy,
        "sideEffects": one.side_effects,
        "timeoutSeconds": one.timeout,
        **{name: limit for name, limit in limits.items() if limit},
    }


def _watched_namespaces(settings: Settings) -> Iterator[Selector]:
    """An operator for some namespaces must not hold up writes in the others."""
    yield Selector.parse(settings.namespace_selector)
    if names := settings.named_namespaces:
        yield Selector.parse(f"kubernetes.io/metadata.name in ({','.join(names)})")
