"""Chooses the HTTP proxy for a cluster, by kubectl's rules."""

import ipaddress
from collections.abc import Mapping

from yarl import URL

from reconcilekit.api.config import Cluster
from reconcilekit.model.errors import SetupError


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
