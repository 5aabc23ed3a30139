"""Starts etcd, kube-apiserver and kube-controller-manager."""

import functools
import http.client
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.testing.sandbox import Program, Sandbox

# Socket files in the private folder, which etcd wants named like host:port. On a TCP port, any
# user of the machine could read and write its data.
_ETCD = "unix://etcd:1"
_ETCD_PEER = "unix://etcd:2"
_ETCD_DATA = "etcd-data"
_PORT_ATTEMPTS = 5
_START_TIMEOUT = 120
# Those that RBAC and deletion depend on. None of them makes or removes a workload's Pods.
_CONTROLLERS = (
    *("garbagecollector", "namespace", "serviceaccount", "clusterrole-aggregation"),
    *("pvc-protection", "pv-protection"),
)
_NEWER_CONTROLLERS = ("volumeattributesclass-protection-controller",)


def start_etcd(sandbox: Sandbox, binary: Path) -> Program:
    socket_file = sandbox.folder / _ETCD.removeprefix("unix://")
    socket_file.unlink(missing_ok=True)
    etcd = sandbox.start(
        binary,
        f"--data-dir={_ETCD_DATA}",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        f"--listen-peer-urls={_ETCD_PEER}",
        "--enable-grpc-gateway=false",
        "--unsafe-no-fsync",
    )
    # An API server that finds no etcd waits a second or more before it tries again.
    deadline = time.monotonic() + _START_TIMEOUT
    while not socket_file.exists():
        _pause(deadline, etcd)
    return etcd


def copy_etcd_data(sandbox: Sandbox, etcd: Program) -> Path:
    copy = Path(tempfile.mkdtemp(prefix="backup-", dir=sandbox.folder))
    # Frozen, so that the files are those of one moment.
    etcd.process.send_signal(signal.SIGSTOP)
    try:
        shutil.copytree(sandbox.folder / _ETCD_DATA, copy, dirs_exist_ok=True)
    finally:
        etcd.process.send_signal(signal.SIGCONT)
    return copy


def replace_etcd_data(sandbox: Sandbox, copy: Path) -> None:
    shutil.rmtree(sandbox.folder / _ETCD_DATA)
    shutil.copytree(copy, sandbox.folder / _ETCD_DATA)


@attrs.define
class ApiServer:
    program: Program
    port: int
    flags: Sequence[str] = attrs.field(repr=False)
    tls: ssl.SSLContext
    token: str = attrs.field(repr=False)

    @property
    def url(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    def wait_ready(self, etcd: Program) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not _is_ready(self.port, self.tls, self.token):
            _pause(deadline, etcd, self.program)

    def start_again(self, sandbox: Sandbox, binary: Path, *, etcd: Program) -> None:
        self.program = sandbox.start(binary, f"--secure-port={self.port}", *self.flags)
        self.wait_ready(etcd)


def start_api_server(
    sandbox: Sandbox,
    binary: Path,
    *,
    etcd: Program,
    token: str,
    ca_file: Path,
    serving_pair: tuple[str, str],
    signing_key: str,
    extra_flags: Sequence[str],
) -> ApiServer:
    """Returns once it is ready."""
    certificate, key = serving_pair
    signing_key_file = sandbox.write("service-accounts.key", signing_key)
    flags = [
        f"--etcd-servers={_ETCD}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={sandbox.write('server.crt', certificate)}",
        f"--tls-private-key-file={sandbox.write('server.key', key)}",
        f"--client-ca-file={ca_file}",
        f"--token-auth-file={sandbox.write('tokens.csv', f'{token},admin,1,system:masters')}",
        f"--service-account-key-file={signing_key_file}",
        f"--service-account-signing-key-file={signing_key_file}",
        "--service-account-issuer=https://localhost",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/16",
        "--disable-admission-plugins=ServiceAccount",
        *extra_flags,
    ]
    tls = ssl.create_default_context(cafile=ca_file)
    for _ in range(_PORT_ATTEMPTS):
        port = free_port()
        program = sandbox.start(binary, f"--secure-port={port}", *flags)
        server = ApiServer(program, port, flags, tls, token)
        try:
            server.wait_ready(etcd)
        except SetupError:
            # Another process may take the port between our look and the server's bind.
            if "address already in use" not in program.last_words():
                raise
        else:
            return server
    raise SetupError(
        f"Other programs took {_PORT_ATTEMPTS} free ports in a row from kube-apiserver. Try again."
    )


def start_controller_manager(sandbox: Sandbox, binary: Path, *, kubeconfig: Path) -> Program:
    return sandbox.start(
        binary,
        f"--kubeconfig={kubeconfig}",
        f"--controllers={','.join(_controllers_of(binary))}",
        "--leader-elect=false",
        "--secure-port=0",
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    )


@functools.cache
def _controllers_of(binary: Path) -> tuple[str, ...]:
    """A controller manager does not start if it is given a name that it does not know."""
    usage = subprocess.run([binary, "--help"], capture_output=True, text=True).stdout
    return (*_CONTROLLERS, *(name for name in _NEWER_CONTROLLERS if name in usage))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_ready(port: int, tls: ssl.SSLContext, token: str) -> bool:
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=tls, timeout=2)
    try:
        # The default namespace can appear a moment after the server calls itself ready.
        for path in ("/readyz", "/api/v1/namespaces/default"):
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            response.read()
            if response.status != http.HTTPStatus.OK:
                return False
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
    return True


def _pause(deadline: float, *programs: Program) -> None:
    """Waits a moment, unless waiting for the last of `programs` has become pointless."""
    for program in programs:
        if program.has_ended:
            raise SetupError(
                f"{program.name} ended with code {program.process.returncode} while the local "
                f"control plane was starting. It said:\n{program.last_words()}"
            )
    if time.monotonic() > deadline:
        raise SetupError(
            f"{programs[-1].name} was not ready after {_START_TIMEOUT} s. Check that this machine "
            f"has CPU and memory to spare. It said:\n{programs[-1].last_words()}"
        )
    time.sleep(0.05)
