"""Where the API server finds an operator's webhooks, and what is named after that place."""

import base64
from typing import Any, Self

import attrs

SERVICE_PORT = 443


@attrs.frozen
class Service:
    """The Service before an installation's pods, whose name they also carry as a label."""

    namespace: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split("/"))

    @property
    def host(self) -> str:
        """What the API server expects the certificate to name."""
        return f"{self.name}.{self.namespace}.svc"

    @property
    def configuration(self) -> str:
        """The name of both webhook configurations. No other installation's is the same."""
        return f"{self.name}.{self.namespace}"

    @property
    def secret(self) -> str:
        return f"{self.name}-webhook-certificates"

    def client_config(self, path: str) -> dict[str, Any]:
        # With no bundle, not even a placeholder, so that applying this keeps the injected one.
        return {"service": attrs.asdict(self) | {"path": path, "port": SERVICE_PORT}}

    def is_named_by(self, client_config: dict[str, Any]) -> bool:
        named = client_config.get("service") or {}
        return (named.get("namespace"), named.get("name")) == (self.namespace, self.name)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@attrs.frozen
class Url:
    """A server outside the cluster, with the PEM of the authority that signed its certificate."""

    configuration: str
    root: str
    authority: str

    def client_config(self, path: str) -> dict[str, Any]:
        bundle = base64.b64encode(self.authority.encode()).decode()
        return {"url": self.root + path, "caBundle": bundle}


Endpoint = Service | Url
