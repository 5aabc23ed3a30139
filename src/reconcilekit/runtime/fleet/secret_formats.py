"""Reads members from the Secrets that Argo CD, Cluster API and multicluster-runtime write."""

import contextlib
from typing import Any

import msgspec
import yaml

from reconcilekit.api.config import ClientConfig
from reconcilekit.api.kubeconfig import load_config
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import load_documents
from reconcilekit.runtime.fleet.base import MULTICLUSTER_RUNTIME, Fleet
from reconcilekit.runtime.fleet.listing import (
    Access,
    Listing,
    checked_for_safety,
    is_name,
    listing_of,
)

_ARGO_CD = "argocd.argoproj.io/secret-type"
_CLUSTER_API = "cluster.x-k8s.io/cluster-name"
SELECTORS = f"{_ARGO_CD}=cluster", _CLUSTER_API, f"{MULTICLUSTER_RUNTIME}=true"
# A kubeconfig with one cluster has about 50.
_MOST_YAML_EVENTS = 10_000


class _Metadata(msgspec.Struct):
    """The part of a Secret's metadata that says what it is."""

    name: str
    namespace: str
    labels: dict[str, str] = {}


class _Secret(msgspec.Struct):
    """A Secret, with its data decoded."""

    metadata: _Metadata
    data: dict[str, bytes] = {}

    def required(self, key: str) -> bytes:
        if not self.data.get(key, b"").strip():
            raise SetupError(f"it has no key `{key}`. Add one.")
        return self.data[key]

    def text(self, key: str) -> str:
        return self.data.get(key, b"").decode("utf-8-sig", "replace").strip()


class _ArgoTls(msgspec.Struct, rename="camel"):
    """Argo CD's `tlsClientConfig`. Certificates are in base64, as in a kubeconfig."""

    insecure: bool | None = None
    server_name: str | None = None
    ca_data: str | None = None
    cert_data: str | None = None
    key_data: str | None = None


class _ArgoExec(msgspec.Struct, rename="camel"):
    """Argo CD's `execProviderConfig`."""

    command: str
    api_version: str
    args: list[str] | None = None
    env: dict[str, str] | None = None
    install_hint: str | None = None


class _ArgoConfig(msgspec.Struct, rename="camel"):
    """The JSON under the key `config`."""

    bearer_token: str | None = None
    username: str | None = None
    tls_client_config: _ArgoTls | None = None
    exec_provider_config: _ArgoExec | None = None
    aws_auth_config: dict[str, Any] | None = None
    proxy_url: str | None = None
    disable_compression: bool | None = None


def without_other_data(secret: dict[str, Any]) -> dict[str, Any]:
    """Cluster API puts its label on authorities' keys too, which need not be in our memory."""
    metadata = secret["metadata"]
    is_kubeconfig = _is_cluster_api(metadata["name"], metadata.get("labels") or {})
    return {"data": secret.get("data") or {}} if is_kubeconfig else {}


def listing_in(body: bytes, fleet: Fleet) -> Listing | None:
    """`None` if the Secret names no member."""
    secret = msgspec.json.decode(body, type=_Secret)
    name, labels = secret.metadata.name, secret.metadata.labels
    origin = f"Secret {secret.metadata.namespace}/{name}"
    if labels.get(_ARGO_CD) == "cluster":
        name = secret.text("name") if is_name(secret.text("name")) else name
        return listing_of(name, labels, origin, lambda: _from_argo_cd(secret, fleet))
    if labels.get(MULTICLUSTER_RUNTIME) == "true":
        key = "kubeconfig"
    elif _is_cluster_api(name, labels):
        name, key = labels[_CLUSTER_API], "value"
    else:
        return None
    return listing_of(name, labels, origin, lambda: _from_kubeconfig(secret, key, fleet))


def _is_cluster_api(name: str, labels: dict[str, str]) -> bool:
    return name == f"{labels.get(_CLUSTER_API)}-kubeconfig" and _CLUSTER_API in labels


def _from_kubeconfig(secret: _Secret, key: str, fleet: Fleet) -> Access:
    text = secret.required(key)
    _check_size(text, key)
    try:
        documents = load_documents(text, source=key)
    except SetupError:
        documents = []  # The parser's message may quote a credential.
    if not (documents and isinstance(documents[0], dict)):
        raise SetupError(
            f"its key `{key}` is not YAML with a kubeconfig in it. Store the output of "
            "`kubectl config view --minify --flatten` there."
        )
    return Access(config=checked_for_safety(load_config(documents[0]), fleet))


def _check_size(text: bytes, key: str) -> None:
    """A few lines of aliases can stand for billions of values, and would stop the event loop."""
    way_out = "Store the output of `kubectl config view --minify --flatten` there."
    with contextlib.suppress(yaml.YAMLError):  # Loading it reports that.
        for count, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
            if isinstance(event, yaml.AliasEvent):
                raise SetupError(f"its key `{key}` has YAML aliases. {way_out}")
            if count > _MOST_YAML_EVENTS:
                raise SetupError(f"its key `{key}` holds too much for a kubeconfig. {way_out}")


def _from_argo_cd(secret: _Secret, fleet: Fleet) -> Access:
    secret.required("server")
    secret.required("config")
    try:
        given = msgspec.json.decode(secret.text("config"), type=_ArgoConfig)
    except msgspec.MsgspecError as error:
        raise SetupError(f"its key `config` is not Argo CD's JSON: {error}. Correct it.") from None
    config = checked_for_safety(_client_config(secret.text("server"), given), fleet)
    if not (config.user.token or config.user.client_certificate_data or config.user.plugin):
        # Argo CD would use its own service account. Nobody gets ours by writing a Secret.
        raise SetupError("it has no credentials. Add a bearerToken or a client certificate.")
    namespaces = checked_namespaces(secret.text("namespaces").replace(",", " ").split() or None)
    has_cluster_scope = not namespaces or secret.text("clusterResources") == "true"
    return Access(config=config, namespaces=namespaces, has_cluster_scope=has_cluster_scope)


def _client_config(server: str, given: _ArgoConfig) -> ClientConfig:
    if given.aws_auth_config:
        raise SetupError("awsAuthConfig is not supported. Use execProviderConfig or a bearerToken.")
    tls, plugin = given.tls_client_config or _ArgoTls(), given.exec_provider_config
    cluster = {
        "server": server,
        "certificate-authority-data": None if tls.insecure else tls.ca_data,
        "insecure-skip-tls-verify": tls.insecure,
        "tls-server-name": tls.server_name,
        "proxy-url": given.proxy_url,
        "disable-compression": given.disable_compression,
    }
    user: dict[str, Any] = {
        "token": given.bearer_token,
        "username": given.username,
        "client-certificate-data": tls.cert_data,
        "client-key-data": tls.key_data,
    }
    if plugin:
        variables = [{"name": name, "value": value} for name, value in (plugin.env or {}).items()]
        user["exec"] = msgspec.to_builtins(plugin) | {"env": variables}
    return load_config(
        {
            "clusters": [{"name": "member", "cluster": cluster}],
            "users": [{"name": "member", "user": user}],
            "contexts": [{"name": "member", "context": {"cluster": "member", "user": "member"}}],
            "current-context": "member",
        }
    )
