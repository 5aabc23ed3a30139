"""Makes a tenant's kubeconfig safe to use.

An ordinary one can run commands, read the controller's token from its file, and name a proxy.
"""

import re
from typing import Any, NamedTuple

from ..hosts import Hosts
from ..problems import Problem
from ..render.yamltext import YamlReader

_ALLOWED = {
    "cluster": ("server", "certificate-authority-data", "tls-server-name", "disable-compression"),
    "user": ("token", "client-certificate-data", "client-key-data"),
    "context": ("cluster", "user", "namespace"),
}
# Any other field is refused too, but not named: it could be a token that lost its indentation.
_NAMED = (
    *("exec", "auth-provider", "username", "password", "proxy-url", "insecure-skip-tls-verify"),
    *("tokenFile", "certificate-authority", "client-certificate", "client-key"),
    *("as", "as-uid", "as-groups", "as-user-extra"),
)
_SERVER_NAME = r"[A-Za-z0-9_:-]{1,63}(\.[A-Za-z0-9_-]{1,63})*\.?"


class Access(NamedTuple):
    kubeconfig: dict[str, Any]
    namespace: str


def restrict(data: bytes, reader: YamlReader, hosts: Hosts) -> Access:
    """A new kubeconfig, of the allowed fields of the current context."""
    documents = reader.documents(data, "The kubeconfig")
    if len(documents) != 1 or not isinstance(config := documents[0], dict):
        raise _refused("is not one YAML mapping. Store the file itself, not its base64")
    context = _entry(config, "context", config.get("current-context"))
    cluster = _entry(config, "cluster", context.get("cluster"))
    user = _entry(config, "user", context.get("user"))

    server = hosts.check(str(cluster.get("server")))
    if server.scheme != "https":
        raise _refused("must name an https:// server")
    if not re.fullmatch(_SERVER_NAME, str(cluster.get("tls-server-name", "unset"))):
        raise _refused("has a tls-server-name that is not a host name. Correct it")
    namespace = str(context.get("namespace", "default"))
    if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", namespace):
        raise _refused("names a namespace that is not valid. Correct it")
    rebuilt = {
        "current-context": "target",
        "contexts": [{"name": "target", "context": {"cluster": "target", "user": "target"}}],
        "clusters": [{"name": "target", "cluster": cluster | {"server": str(server)}}],
        "users": [{"name": "target", "user": user}],
    }
    return Access(rebuilt, namespace)


def _entry(config: dict[str, Any], section: str, name: object) -> dict[str, Any]:
    entries = config.get(f"{section}s")
    found = [
        entry.get(section)
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and entry.get("name") == name
    ]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise _refused(f"must have one {section} for its current-context")
    fields = {field: value for field, value in found[0].items() if value and field != "extensions"}
    for field in fields:
        if field not in _ALLOWED[section]:
            what = field if field in _NAMED else "an unknown field"
            raise _refused(
                f"sets {what}, which is not allowed. "
                f"A {section} may have only {', '.join(_ALLOWED[section])}"
            )
    return fields


def _refused(problem: str) -> Problem:
    return Problem("KubeconfigRefused", f"The kubeconfig {problem}.")
