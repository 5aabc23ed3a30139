"""What lets Prometheus watch an installation: a reader's role, a ServiceMonitor and the alerts."""

import importlib.resources
import re
from collections.abc import Iterable

import attrs

from reconcilekit.cli.rbac import RBAC_VERSION, binding_of
from reconcilekit.cli.workload import METRICS_CERTIFICATE_FOLDER, Installation, Manifest
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.model.yamltext import load_documents
from reconcilekit.runtime.settings import Settings, address_of

METRICS_ADDRESS = ":8443"
_PROMETHEUS_VERSION = "monitoring.coreos.com/v1"


def metrics_settings(installation: Installation, given: Settings) -> Settings:
    """What the pods are told of secure metrics. `given` is the flags over the code."""
    if installation.metrics_certificate:
        folder = METRICS_CERTIFICATE_FOLDER
    elif given.metrics_cert_dir:
        raise SetupError(
            "Nothing would be mounted at the Manager's metrics_cert_dir=. Name a Secret with "
            "--metrics-certificate, or remove that argument to have a certificate made."
        )
    elif given.metrics_address:
        folder = None
    else:
        return Settings()
    port = address_of(given.metrics_address)[1] if given.metrics_address else 0
    return Settings(
        metrics_address=f":{port}" if port else METRICS_ADDRESS, metrics_cert_dir=folder
    )


def labels_in(pairs: Iterable[str]) -> dict[str, str]:
    labels = {}
    for pair in pairs:
        if not (match := re.fullmatch(r"([^=]+)=([^=]*)", pair)):
            raise SetupError(f"{pair!r} is no label. Give KEY=VALUE, such as release=prometheus.")
        labels[match[1]] = match[2]
    Selector.parse(labels)  # For its checks.
    return labels


@attrs.frozen
class MonitoringManifests:
    """Those of one installation. `labels` are what a Prometheus selects them by."""

    _installation: Installation
    _is_secure: bool
    _labels: dict[str, str]

    @property
    def _service_name(self) -> str:
        return f"{self._installation.name}-metrics"

    def reader_role(self) -> list[Manifest]:
        return [self._reader_role()] if self._is_secure else []

    def service_monitor(self) -> list[Manifest]:
        installation = self._installation
        port = "metrics" if self._is_secure else "http"
        service = installation.manifest("v1", "Service", name=self._service_name)
        # So that the Service of the webhooks is not scraped too.
        service["metadata"]["labels"]["app.kubernetes.io/component"] = "metrics"
        service["spec"] = {
            "clusterIP": "None",
            # The metrics of a pod that is not ready say why.
            "publishNotReadyAddresses": True,
            "selector": installation.labels,
            "ports": [
                {"name": port, "port": 8443 if self._is_secure else 8080, "targetPort": port}
            ],
        }
        endpoint: Manifest = {"port": port, "path": "/metrics"}
        scraper = self._scraper() if self._is_secure else []
        if scraper:
            token = {"name": f"{self._service_name}-reader", "key": "token"}
            endpoint |= {
                "scheme": "https",
                "authorization": {"credentials": token},
                "tlsConfig": self._tls_config(),
            }
        selector = {"matchLabels": dict(service["metadata"]["labels"])}
        spec = {"selector": selector, "endpoints": [endpoint]}
        return [*scraper, service, self._for_prometheus("ServiceMonitor", spec)]

    def alerts(self) -> list[Manifest]:
        """Each rule is limited to these pods, or two operators would both fire every alert."""
        source = importlib.resources.files("reconcilekit.cli") / "alerts.yaml"
        (spec,) = load_documents(source.read_bytes(), source="alerts.yaml")
        installation = self._installation
        pod = f"{installation.name}-([a-z0-9]+-[a-z0-9]{{5}}|[0-9]+)"
        # A name can be so long that a Deployment's pods have it cut short.
        pod = pod if len(installation.name) <= 46 else f"{installation.name}-.+"
        ours = f'up{{namespace="{installation.namespace}", pod=~"{pod}"}}'
        for rule in (rule for group in spec["groups"] for rule in group["rules"]):
            rule["expr"] = f"(\n{rule['expr'].strip()}\n)\nand on (namespace, job) {ours}"
        return [self._for_prometheus("PrometheusRule", spec)]

    def _for_prometheus(self, kind: str, spec: Manifest) -> Manifest:
        manifest = self._installation.manifest(_PROMETHEUS_VERSION, kind)
        manifest["metadata"]["labels"] |= self._labels
        return manifest | {"spec": spec}

    def _reader_role(self) -> Manifest:
        installation = self._installation
        name = f"{installation.namespace}:{installation.name}:metrics-reader"
        role = installation.manifest(RBAC_VERSION, "ClusterRole", name=name, namespace="")
        return role | {"rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]}

    def _scraper(self) -> list[Manifest]:
        """An account that may only read metrics, so that Prometheus need not send its own token."""
        installation, name = self._installation, f"{self._service_name}-reader"
        account = installation.manifest("v1", "ServiceAccount", name=name)
        token = installation.manifest("v1", "Secret", name=name)
        token["metadata"]["annotations"] = {"kubernetes.io/service-account.name": name}
        token["type"] = "kubernetes.io/service-account-token"
        return [account, token, binding_of(installation, self._reader_role(), account=name)]

    def _tls_config(self) -> Manifest:
        if not (secret := self._installation.metrics_certificate):
            return {"insecureSkipVerify": True}
        host = f"{self._service_name}.{self._installation.namespace}.svc"
        return {"serverName": host, "ca": {"secret": {"name": secret, "key": "ca.crt"}}}
