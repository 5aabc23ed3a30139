"""Runs etcd, kube-apiserver and kube-controller-manager, and talks to them as administrator."""

import base64
import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any

from reconcilekit.api.write import APPLY_PATCH
from reconcilekit.model.errors import SetupError
from reconcilekit.telemetry.logs import get_logger
from reconcilekit.testing.binaries import Binaries, require_local_extra
from reconcilekit.testing.crds import CrdInstaller
from reconcilekit.testing.errors import KubectlError
from reconcilekit.testing.sandbox import Program, Sandbox

CONTEXT = "local"

# Socket files in the private folder, which etcd wants named like host:port. On a TCP port, any
# user of the machine could read and write its data.
_ETCD = "unix://etcd:1"
_ETCD_PEER = "unix://etcd:2"
_ETCD_DATA = "etcd-data"
_ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
_PORT_ATTEMPTS = 5
_START_TIMEOUT = 120
# Those that RBAC and deletion depend on. None of them makes or removes a workload's Pods.
_CONTROLLERS = (
    *("garbagecollector", "namespace", "serviceaccount", "clusterrole-aggregation"),
    *("pvc-protection", "pv-protection"),
)
_NEWER_CONTROLLERS = ("volumeattributesclass-protection-controller",)


class Servers:
    """The processes and credentials of one run of a `ControlPlane`. Every method blocks."""

    def __init__(self, binaries: Binaries) -> None:
        require_local_extra("cryptography")
        from reconcilekit.testing.certificates import Authority

        self.binaries = binaries
        self.authority = Authority()
        self.token = secrets.token_hex(32)
        # A running garbage collector looks for new kinds only every 30 s.
        self.crds = CrdInstaller(self.kubectl, self.request, self._restart_controller_manager)
        self._tls = ssl.create_default_context(cadata=self.authority.certificate)
        self._controller_manager: Program | None = None
        self.sandbox = Sandbox()

    @property
    def url(self) -> str:
        return f"https://127.0.0.1:{self._port}"

    def start(self, api_server_flags: Sequence[str]) -> None:
        self.start_etcd()
        self.ca_file = self.sandbox.write("ca.crt", self.authority.certificate)
        self._flags = [*self._default_flags(), *api_server_flags]
        self._start_api_server_on_a_free_port()
        self.kubeconfig = self.write_kubeconfig({"token": self.token})
        self._fill_default_roles()
        self._restart_controller_manager()
        if self.binaries.controller_manager is None:
            get_logger().warning(
                "KUBEBUILDER_ASSETS holds no kube-controller-manager, so children outlive their "
                "owners, deleted namespaces stay, and no default ServiceAccount is made. "
                "Add it to that folder, or unset the variable to have everything fetched."
            )

    def restart(self, backup: Path | None) -> None:
        self.api_server.kill()
        self.etcd.kill()
        if backup is not None:
            shutil.rmtree(self.sandbox.folder / _ETCD_DATA)
            shutil.copytree(backup, self.sandbox.folder / _ETCD_DATA)
        self.start_etcd()
        self.start_api_server()
        self._restart_controller_manager()

    def back_up(self) -> Path:
        copy = Path(tempfile.mkdtemp(prefix="backup-", dir=self.sandbox.folder))
        # Frozen, so that the files are those of one moment.
        self.etcd.process.send_signal(signal.SIGSTOP)
        try:
            shutil.copytree(self.sandbox.folder / _ETCD_DATA, copy, dirs_exist_ok=True)
        finally:
            self.etcd.process.send_signal(signal.SIGCONT)
        return copy

    def start_etcd(self) -> None:
        socket_file = self.sandbox.folder / _ETCD.removeprefix("unix://")
        socket_file.unlink(missing_ok=True)
        self.etcd = self.sandbox.start(
            self.binaries.etcd,
            f"--data-dir={_ETCD_DATA}",
            f"--listen-client-urls={_ETCD}",
            f"--advertise-client-urls={_ETCD}",
            f"--listen-peer-urls={_ETCD_PEER}",
            "--enable-grpc-gateway=false",
            "--unsafe-no-fsync",
        )
        # An API server that finds no etcd waits a second or more before it tries again.
        _wait_until(socket_file.exists, self.etcd)

    def start_api_server(self) -> None:
        port = f"--secure-port={self._port}"
        self.api_server = self.sandbox.start(self.binaries.api_server, port, *self._flags)
        self.wait_ready()

    def wait_ready(self) -> None:
        _wait_until(self._is_ready, self.etcd, self.api_server)

    def request(self, method: str, path: str, body: object = None) -> Any:
        """The API server's reply to an administrator. It needs no event loop. A PATCH applies."""
        response, content = self._send(method, path, body, timeout=30)
        # A path that no API serves gets plain text, and not a Status.
        is_json = response.headers.get_content_type() == "application/json"
        return json.loads(content) if is_json else {"kind": "", "message": response.reason}

    def kubectl(self, *args: str | os.PathLike[str], input: str | None = None) -> str:  # noqa: A002
        cache = self.sandbox.folder / "kubectl-cache"
        own = {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(cache), "KUBERC": "off"}
        done = subprocess.run(
            [self.binaries.kubectl, *args],
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            env=os.environ | own,
        )
        if done.returncode:
            raise KubectlError(done.stderr.strip() or f"kubectl ended with code {done.returncode}")
        return done.stdout

    def write_server_certificate(self) -> Path:
        """A certificate and key in one file, for a loopback server that our clients will trust."""
        name = f"server-{secrets.token_hex(4)}.pem"
        return self.sandbox.write(name, "".join(self.authority.issue_server()))

    def write_kubeconfig(self, credentials: dict[str, str], *, server: str | None = None) -> Path:
        authority = base64_of(self.authority.certificate)
        cluster = {"server": server or self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": credentials}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": "local", "user": "local"}}],
            "current-context": CONTEXT,
        }
        name = f"kubeconfig-{secrets.token_hex(4)}"
        return self.sandbox.write(name, json.dumps(config, indent=2))

    def _default_flags(self) -> list[str]:
        write = self.sandbox.write
        certificate, key = self.authority.issue_server()
        signing_key_file = write("service-accounts.key", self.authority.new_signing_key())
        return [
            f"--etcd-servers={_ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={write('server.crt', certificate)}",
            f"--tls-private-key-file={write('server.key', key)}",
            f"--client-ca-file={self.ca_file}",
            f"--token-auth-file={write('tokens.csv', f'{self.token},admin,1,system:masters')}",
            f"--service-account-key-file={signing_key_file}",
            f"--service-account-signing-key-file={signing_key_file}",
            "--service-account-issuer=https://localhost",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--disable-admission-plugins=ServiceAccount",
        ]

    def _start_api_server_on_a_free_port(self) -> None:
        for _ in range(_PORT_ATTEMPTS):
            self._port = free_port()
            try:
                return self.start_api_server()
            except SetupError as error:
                # Another process may take the port between our look and the server's bind.
                if "address already in use" not in str(error):
                    raise
        raise SetupError(
            f"Other programs took {_PORT_ATTEMPTS} free ports in a row from kube-apiserver. "
            "Try again."
        )

    def _restart_controller_manager(self) -> None:
        if self._controller_manager is not None:
            self._controller_manager.kill()
        if binary := self.binaries.controller_manager:
            self._controller_manager = self.sandbox.start(
                binary,
                f"--kubeconfig={self.kubeconfig}",
                f"--controllers={','.join(_controllers_of(binary))}",
                "--leader-elect=false",
                "--secure-port=0",
                "--kube-api-qps=500",
                "--kube-api-burst=1000",
            )

    def _fill_default_roles(self) -> None:
        """Fills `view`, `edit` and `admin`: the aggregation controller takes seconds to start."""
        listed = self.request("GET", _ROLES).get("items", ())
        roles = {role["metadata"]["name"]: role for role in listed}
        # In this order, because each is a part of the next.
        for name in filter(roles.__contains__, ("view", "edit", "admin")):
            label = f"rbac.authorization.k8s.io/aggregate-to-{name}"
            parts = [one for one in roles.values() if label in one["metadata"].get("labels", {})]
            roles[name]["rules"] = [rule for part in parts for rule in part["rules"]]
            reply = self.request("PUT", f"{_ROLES}/{name}", roles[name])
            if reply["kind"] != "ClusterRole":
                raise SetupError(f"Cannot fill the role {name}: {reply['message']}")

    def _is_ready(self) -> bool:
        # The default namespace can appear a moment after the server calls itself ready.
        paths = ("/readyz", "/api/v1/namespaces/default")
        try:
            return all(self._send("GET", path, None, timeout=2)[0].status == 200 for path in paths)
        except (OSError, HTTPException):
            return False

    def _send(
        self, method: str, path: str, body: object, *, timeout: float
    ) -> tuple[HTTPResponse, bytes]:
        content_type = APPLY_PATCH if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        server = HTTPSConnection("127.0.0.1", self._port, context=self._tls, timeout=timeout)
        with contextlib.closing(server):
            server.request(method, path, json.dumps(body) if body else None, headers)
            response = server.getresponse()
            return response, response.read()


def base64_of(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


@functools.cache
def _controllers_of(binary: Path) -> tuple[str, ...]:
    """A controller manager does not start if it is given a name that it does not know."""
    usage = subprocess.run([binary, "--help"], capture_output=True, text=True).stdout
    return (*_CONTROLLERS, *(name for name in _NEWER_CONTROLLERS if name in usage))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait_until(is_ready: Callable[[], bool], *programs: Program) -> None:
    """Waits for the last of `programs` to be ready. Raises if any of them ends, or time is up."""
    deadline = time.monotonic() + _START_TIMEOUT
    while not is_ready():
        for program in programs:
            if (code := program.process.poll()) is not None:
                raise SetupError(
                    f"{program.name} ended with code {code} while the local "
                    f"control plane was starting. It said:\n{program.log_tail()}"
                )
        if time.monotonic() > deadline:
            raise SetupError(
                f"{programs[-1].name} was not ready after {_START_TIMEOUT} s. Check that this "
                f"machine has CPU and memory to spare. It said:\n{programs[-1].log_tail()}"
            )
        time.sleep(0.05)
