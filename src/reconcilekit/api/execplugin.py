"""Runs a kubeconfig's exec plugin to get credentials."""

import os
import subprocess
from datetime import datetime
from typing import Any

import anyio
import msgspec

from reconcilekit.api.config import Cluster, Exec, Section
from reconcilekit.model.errors import SetupError

# Below a request's default deadline, so that the error blames the plugin and not the server.
TIMEOUT = 20.0

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class Issued(Section, frozen=True, rename="camel"):
    """The credentials that a plugin printed: the status of an ExecCredential."""

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Output(Section, frozen=True):
    """An ExecCredential."""

    status: Issued


async def run_plugin(plugin: Exec, cluster: Cluster, authority: bytes) -> Issued:
    """Raises SetupError, which never quotes the plugin's arguments or output."""
    name = f"The exec plugin {plugin.command}"
    environment = os.environ | {variable.name: variable.value for variable in plugin.env}
    environment["KUBERNETES_EXEC_INFO"] = _exec_info(plugin, cluster, authority)
    try:
        with anyio.fail_after(TIMEOUT):
            # Its stderr stays ours, as under kubectl: that is where it tells people to log in.
            result = await anyio.run_process(
                [plugin.command, *plugin.args],
                stdin=subprocess.DEVNULL,
                stderr=None,
                env=environment,
                check=False,
            )
    except TimeoutError:
        raise SetupError(
            f"{name} did not finish in {TIMEOUT:g} s. Run it by hand to see what it waits for."
        ) from None
    except OSError as error:
        hint = plugin.install_hint.strip() or "Install it, or correct the kubeconfig."
        raise SetupError(f"{name} cannot be started: {error.strerror}. {hint}") from None
    if result.returncode:
        raise SetupError(
            f"{name} failed with exit code {result.returncode}. "
            "See its output on stderr; you may have to log in again."
        )
    try:
        issued = msgspec.json.decode(result.stdout, type=_Output).status
    except (msgspec.DecodeError, UnicodeDecodeError):
        issued = Issued()
    if not (issued.token or (issued.client_certificate_data and issued.client_key_data)):
        raise SetupError(
            f"{name} did not print an ExecCredential with a token, or a certificate and key. "
            "Run it by hand to see what it prints."
        )
    return issued


def _exec_info(plugin: Exec, cluster: Cluster, authority: bytes) -> str:
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        extensions = {item.name: item.extension for item in cluster.extensions}
        details = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authority,
            "proxy-url": cluster.proxy_url,
            "disable-compression": cluster.disable_compression,
            "config": extensions.get(_CLUSTER_EXTENSION),
        }
        spec["cluster"] = {name: value for name, value in details.items() if value}
    info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    return msgspec.json.encode(info).decode()
