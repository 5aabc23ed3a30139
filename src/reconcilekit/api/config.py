"""Where a cluster is, which proxy leads there, and who we are to it, as a kubeconfig says."""

import ipaddress
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec
from yarl import URL

from reconcilekit.model.errors import SetupError


class Section(msgspec.Struct, frozen=True, rename="kebab"):
    """A part of a kubeconfig."""

    def __repr__(self) -> str:
        # Tokens, keys, proxy passwords and plugin arguments are all secrets.
        return f"{type(self).__name__}(...)"


class Extension(Section, frozen=True):
    """A named value that a kubeconfig holds for another program."""

    name: str = ""
    extension: Any = None


class Cluster(Section, frozen=True):
    """Where an API server is, and how to trust it."""

    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()


class Variable(Section, frozen=True):
    """An environment variable for an exec plugin."""

    name: str
    value: str = ""


class Exec(Section, frozen=True, rename="camel"):
    """A command that prints credentials."""

    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    interactive_mode: str = ""
    provide_cluster_info: bool = False


class User(Section, frozen=True):
    """The credentials to present, and whom to impersonate."""

    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    plugin: Exec | None = msgspec.field(default=None, name="exec")
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)


@attrs.frozen
class ClientConfig:
    """One kubeconfig context with its file paths made absolute, like client-go's `rest.Config`."""

    cluster: Cluster
    user: User
    namespace: str


def proxy_for(cluster: Cluster, environ: Mapping[str, str]) -> URL | None:
    """The cluster's proxy-url, else HTTPS_PROXY unless NO_PROXY exempts the server."""
    if cluster.proxy_url:
        return _parse(cluster.proxy_url, "The kubeconfig's proxy-url")
    server = URL(cluster.server)
    variable = f"{server.scheme.upper()}_PROXY"
    proxy = environ.get(variable) or environ.get(variable.lower())
    no_proxy = environ.get("NO_PROXY") or environ.get("no_proxy") or ""
    exempt = ["localhost", "127.0.0.0/8", "::1", *no_proxy.lower().split(",")]
    if not proxy or any(_covers(rule.strip(), server) for rule in exempt):
        return None
    return _parse(proxy if "://" in proxy else f"http://{proxy}", variable)


def _parse(text: str, source: str) -> URL:
    # The text is never shown: it may hold a password.
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(
            f"{source} must be an HTTP proxy such as http://host:3128. SOCKS is not supported."
        )
    return url


def _covers(rule: str, server: URL) -> bool:
    host = server.host or ""
    if rule == "*":
        return True
    if rule.count(":") == 1 or "]:" in rule:
        rule, _, port = rule.rpartition(":")
        if port != str(server.port):
            return False
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        domain = rule.removeprefix("*")
    if domain.startswith("."):
        return host.endswith(domain)
    return bool(domain) and (host == domain or host.endswith(f".{domain}"))
