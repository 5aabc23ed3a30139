"""What an installation with webhooks has besides: a Service, certificates and configurations."""

import attrs

from reconcilekit.cli.workload import CERTIFICATE_FOLDER, Installation, Manifest
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.builder import ManagerSpec
from reconcilekit.runtime.settings import WEBHOOK_ADDRESS, Settings, address_of
from reconcilekit.runtime.webhooks.configurations import (
    MUTATING,
    VALIDATING,
    configurations_for,
    conversion_for,
    converted_crds,
)
from reconcilekit.runtime.webhooks.endpoint import SERVICE_PORT, Service


@attrs.frozen
class WebhookManifests:
    """Those of one installation."""

    _installation: Installation
    _spec: ManagerSpec

    def __attrs_post_init__(self) -> None:
        if self._installation.certificate is None:
            if self._spec.has_webhooks and self._spec.settings.webhook_cert_dir:
                raise SetupError(
                    "Nothing would be mounted at the Manager's webhook_cert_dir=. Name a Secret "
                    "with --webhook-certificate, or remove that argument to have certificates made."
                )
            return
        if not self._spec.has_webhooks:
            raise SetupError("This operator has no webhooks. Leave --webhook-certificate out.")

    @property
    def _service(self) -> Service:
        return Service(self._installation.namespace, self._installation.name)

    def settings(self) -> Settings:
        if not self._spec.has_webhooks:
            return Settings()
        coded = self._spec.settings.webhook_address
        port = address_of(coded)[1] if coded else 0
        address = f":{port}" if port else WEBHOOK_ADDRESS
        if self._installation.certificate:
            return Settings(webhook_address=address, webhook_cert_dir=CERTIFICATE_FOLDER)
        return Settings(webhook_address=address, webhook_service=str(self._service))

    def with_conversion(self, crd: Manifest) -> Manifest:
        if crd["metadata"]["name"] not in converted_crds(self._spec):
            return crd
        spec = crd["spec"] | {"conversion": conversion_for(self._service)}
        return self._injected(crd | {"spec": spec})

    def service_and_secret(self) -> list[Manifest]:
        if not self._spec.has_webhooks:
            return []
        installation = self._installation
        port = {"name": "webhooks", "port": SERVICE_PORT, "targetPort": "webhooks"}
        spec = {"selector": installation.labels, "ports": [port]}
        service = installation.manifest("v1", "Service") | {"spec": spec}
        # Empty, so that applying it keeps what the pods have stored, and deleting it removes that.
        secret = installation.manifest("v1", "Secret", name=self._service.secret)
        return [service] if installation.certificate else [service, secret]

    def configurations(self, settings: Settings) -> list[Manifest]:
        """Both, though one be empty: an upgrade must clear the webhooks that it has dropped."""
        if not self._spec.has_webhooks:
            return []
        needed = configurations_for(self._spec, settings, self._service)
        name, found = self._service.configuration, []
        for one in (MUTATING, VALIDATING):
            head = self._installation.manifest(one.api_version, one.kind, name=name, namespace="")
            found.append(self._injected(needed.get(one, {}) | head))
        return found

    def _injected(self, manifest: Manifest) -> Manifest:
        if not (name := self._installation.certificate):
            return manifest
        source = {"cert-manager.io/inject-ca-from": f"{self._installation.namespace}/{name}"}
        annotations = manifest["metadata"].get("annotations", {}) | source
        return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}
