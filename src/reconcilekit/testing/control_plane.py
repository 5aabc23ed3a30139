"""The local control plane, as its users see it."""

import base64
import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.to_thread

from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource
from reconcilekit.telemetry.logs import get_logger
from reconcilekit.testing import servers
from reconcilekit.testing.binaries import Binaries, find_binaries
from reconcilekit.testing.crd_installer import CrdInstaller
from reconcilekit.testing.extra import require_local_extra
from reconcilekit.testing.roles import fill_default_roles
from reconcilekit.testing.sandbox import Program, Sandbox

CONTEXT = "local"
_CA_FILE = "ca.crt"
_DEFAULT_VERSION = "1.34"


class KubectlError(RuntimeError):
    """kubectl failed. The message is what it wrote to stderr."""


class ControlPlane:
    """Real etcd, kube-apiserver and kube-controller-manager, for a `with` or `async with` block.

    Each block starts empty, and leaves no process or file behind. There is no kubelet and there
    are no workload controllers, so a Deployment makes no Pods.

    `version` defaults to RECONCILEKIT_KUBERNETES_VERSION, or else 1.34. The programs are fetched
    on first use, unless KUBEBUILDER_ASSETS names a folder that holds them.
    """

    url: str
    token: str
    """A bearer token that may do everything."""
    ca_file: Path
    kubeconfig: Path
    """Holds `url`, `token` and the authority."""

    def __init__(self, *, version: str | None = None, api_server_flags: Sequence[str] = ()) -> None:
        if isinstance(api_server_flags, str):
            raise SetupError(f"api_server_flags= takes a list: [{api_server_flags!r}].")
        self._api_server_flags = tuple(api_server_flags)
        self._version = (
            version or os.environ.get("RECONCILEKIT_KUBERNETES_VERSION") or _DEFAULT_VERSION
        )
        self._running: Sandbox | None = None
        self._controller_manager: Program | None = None

    def __enter__(self) -> Self:
        binaries = find_binaries(self._version)
        sandbox = self._open_sandbox()
        try:
            self._start(sandbox, binaries)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    async def __aenter__(self) -> Self:
        binaries = await anyio.to_thread.run_sync(
            find_binaries, self._version, abandon_on_cancel=True
        )
        sandbox = self._open_sandbox()
        try:
            # An abandoned start ends by itself, once its servers are killed.
            await anyio.to_thread.run_sync(self._start, sandbox, binaries, abandon_on_cancel=True)
        except BaseException:
            self._stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()

    async def install(self, *resource_classes: type[Resource]) -> None:
        """Installs or updates the CRDs of these classes, and waits until they can be used.

        A CRD that was installed in another way is left alone. That of an external class must be
        there already.
        """
        self._require_running()
        await anyio.to_thread.run_sync(self._crds.install_classes, resource_classes)
        await anyio.to_thread.run_sync(self._crds.require_external, resource_classes)

    async def back_up(self) -> Path:
        """Copies etcd's data, for `restart(restore=)`. The copy goes when the block ends."""
        return await anyio.to_thread.run_sync(servers.copy_etcd_data, self._sandbox, self._etcd)

    async def restart(self, *, restore: Path | None = None) -> None:
        """Kills the servers, and returns when they are ready again at the same `url`.

        With a backup to `restore`, all that was written since is lost, and versions go backwards.
        """
        if restore is not None and Path(restore).parent != self._sandbox.folder:
            raise SetupError(f"restore= takes what this plane's back_up() gave, not {restore}.")
        await anyio.to_thread.run_sync(self._restart, self._sandbox, restore)

    def create_namespace(self) -> str:
        """Makes a namespace, and returns its random name."""
        name = f"test-{secrets.token_hex(4)}"
        reply = self._request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        if reply["kind"] != "Namespace":
            raise SetupError(f"Cannot create a namespace: {reply['message']}")
        return name

    def kubectl(self, *args: str | os.PathLike[str], input: str | None = None) -> str:  # noqa: A002
        """Runs the real kubectl as administrator and returns its output, or raises KubectlError."""
        cache = self._sandbox.folder / "kubectl-cache"
        done = subprocess.run(
            [self._binaries.kubectl, *args],
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            env={
                **os.environ,
                "KUBECONFIG": str(self.kubeconfig),
                "KUBECACHEDIR": str(cache),
                "KUBERC": "off",
            },
        )
        if done.returncode:
            raise KubectlError(done.stderr.strip() or f"kubectl ended with code {done.returncode}")
        return done.stdout

    def client_certificate(self, user: str, *, groups: Iterable[str] = ()) -> tuple[str, str]:
        """A certificate and its key, as PEM, for a user who has only what RBAC grants."""
        if isinstance(groups, str):
            raise SetupError(f"groups= takes a list: [{groups!r}].")
        self._require_running()
        return self._authority.issue_client(user, groups)

    def kubeconfig_for(self, user: str, *, groups: Iterable[str] = ()) -> Path:
        """A kubeconfig file for a user who has only what RBAC grants."""
        certificate, key = self.client_certificate(user, groups=groups)
        return self._write_kubeconfig(
            {"client-certificate-data": _base64(certificate), "client-key-data": _base64(key)}
        )

    @property
    def _sandbox(self) -> Sandbox:
        return self._require_running()

    def _require_running(self) -> Sandbox:
        if self._running is None:
            raise SetupError("This ControlPlane is not running. Use it inside its `with` block.")
        return self._running

    def _open_sandbox(self) -> Sandbox:
        if self._running is not None:
            raise SetupError("This ControlPlane is already running. Make another for a second one.")
        require_local_extra("cryptography")
        self._running = Sandbox()
        return self._running

    def _start(self, sandbox: Sandbox, binaries: Binaries) -> None:
        from reconcilekit.testing.certificates import Authority, new_signing_key

        self._etcd = servers.start_etcd(sandbox, binaries.etcd)
        self._binaries = binaries
        # A running garbage collector looks for new kinds only every 30 s.
        self._crds = CrdInstaller(
            self.kubectl, self._request, on_new_kinds=self._restart_controller_manager
        )
        self._authority = Authority()
        self.token = secrets.token_hex(32)
        self.ca_file = sandbox.write(_CA_FILE, self._authority.certificate)
        self._api_server = servers.start_api_server(
            sandbox,
            binaries.api_server,
            etcd=self._etcd,
            token=self.token,
            ca_file=self.ca_file,
            serving_pair=self._authority.issue_server(),
            signing_key=new_signing_key(),
            extra_flags=self._api_server_flags,
        )
        self.url = self._api_server.url
        self.kubeconfig = self._write_kubeconfig({"token": self.token})
        fill_default_roles(self._request)
        self._restart_controller_manager()
        if binaries.controller_manager is None:
            get_logger().warning(
                "KUBEBUILDER_ASSETS holds no kube-controller-manager, so children outlive their "
                "owners, deleted namespaces stay, and no default ServiceAccount is made. "
                "Add it to that folder, or unset the variable to have everything fetched."
            )

    def _restart(self, sandbox: Sandbox, backup: Path | None) -> None:
        self._api_server.program.kill()
        self._etcd.kill()
        if backup is not None:
            servers.replace_etcd_data(sandbox, backup)
        self._etcd = servers.start_etcd(sandbox, self._binaries.etcd)
        self._api_server.start_again(sandbox, self._binaries.api_server, etcd=self._etcd)
        self._restart_controller_manager()

    def _request(self, method: str, path: str, body: object = None) -> Any:
        """Blocks, so that it serves fixtures under any event loop or none."""
        tls = ssl.create_default_context(cafile=self._sandbox.folder / _CA_FILE)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        server = http.client.HTTPSConnection(
            self.url.removeprefix("https://"), context=tls, timeout=30
        )
        with contextlib.closing(server):
            server.request(method, path, json.dumps(body) if body else None, headers)
            response = server.getresponse()
            # A path that no API serves gets plain text, and not a Status.
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else {"kind": "", "message": response.reason}

    def _restart_controller_manager(self) -> None:
        if self._controller_manager is not None:
            self._controller_manager.kill()
        if self._binaries.controller_manager is not None:
            self._controller_manager = servers.start_controller_manager(
                self._sandbox, self._binaries.controller_manager, kubeconfig=self.kubeconfig
            )

    def _stop(self) -> None:
        sandbox, self._running = self._running, None
        if sandbox is not None:
            sandbox.close()

    def _write_server_certificate(self) -> Path:
        """With its key, for another server on loopback that this plane's clients are to trust."""
        name = f"server-{secrets.token_hex(4)}.pem"
        return self._sandbox.write(name, "".join(self._authority.issue_server()))

    def _write_kubeconfig(self, credentials: dict[str, str], *, server: str | None = None) -> Path:
        cluster = {
            "server": server or self.url,
            "certificate-authority-data": _base64(self._authority.certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": credentials}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": "local", "user": "local"}}],
            "current-context": CONTEXT,
        }
        return self._sandbox.write(
            f"kubeconfig-{secrets.token_hex(4)}", json.dumps(config, indent=2)
        )


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
