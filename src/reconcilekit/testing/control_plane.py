"""The local control plane, as its users see it."""

import contextlib
import copy
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from anyio.to_thread import run_sync

from reconcilekit.api.files import Paths, read_crds
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource
from reconcilekit.testing.binaries import Binaries, find_binaries
from reconcilekit.testing.servers import Servers, base64_of

_DEFAULT_VERSION = "1.34"


class ControlPlane:
    """Real etcd, kube-apiserver and kube-controller-manager, for a `with` or `async with` block.

    Each block starts empty, and leaves no process or file behind. There is no kubelet and there
    are no workload controllers, so a Deployment makes no Pods.

    `version` defaults to RECONCILEKIT_KUBERNETES_VERSION, or else 1.34. The programs are fetched
    on first use, unless KUBEBUILDER_ASSETS names a folder that holds them.

    `crds` are files or folders, whose CRDs are installed at the start.
    """

    url: str
    token: str
    """A bearer token that may do everything."""
    ca_file: Path
    kubeconfig: Path
    """Holds `url`, `token` and the authority."""

    def __init__(
        self, *, version: str | None = None, api_server_flags: Sequence[str] = (), crds: Paths = ()
    ) -> None:
        if isinstance(api_server_flags, str):
            raise SetupError(f"api_server_flags= takes a list: [{api_server_flags!r}].")
        self._api_server_flags = tuple(api_server_flags)
        self._version = (
            version or os.environ.get("RECONCILEKIT_KUBERNETES_VERSION") or _DEFAULT_VERSION
        )
        self._crds = read_crds(crds)
        self._running: Servers | None = None

    def __enter__(self) -> Self:
        with self._starting(find_binaries(self._version)) as servers:
            self._start(servers)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    async def __aenter__(self) -> Self:
        binaries = await run_sync(find_binaries, self._version, abandon_on_cancel=True)
        with self._starting(binaries) as servers:
            # An abandoned start ends by itself, once its servers are killed.
            await run_sync(self._start, servers, abandon_on_cancel=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()

    async def install(self, *resource_classes: type[Resource], crds: Paths = ()) -> None:
        """Installs or updates the CRDs of these classes, and waits until they can be used.

        A CRD that was installed in another way is left alone. That of an external class must be
        there already, or be in the files or folders of `crds`, which are installed first.
        """
        await run_sync(servers_of(self).crds.install_files, await run_sync(read_crds, crds))
        await run_sync(servers_of(self).crds.install_classes, resource_classes)
        await run_sync(servers_of(self).crds.require_external, resource_classes)

    async def back_up(self) -> Path:
        """Copies etcd's data, for `restart(restore=)`. The copy goes when the block ends."""
        return await run_sync(servers_of(self).back_up)

    async def restart(self, *, restore: Path | None = None) -> None:
        """Kills the servers, and returns when they are ready again at the same `url`.

        With a backup to `restore`, all that was written since is lost, and versions go backwards.
        """
        if restore is not None and Path(restore).parent != servers_of(self).sandbox.folder:
            raise SetupError(f"restore= takes what this plane's back_up() gave, not {restore}.")
        await run_sync(servers_of(self).restart, restore)

    def create_namespace(self) -> str:
        """Makes a namespace, and returns its random name."""
        name = f"test-{secrets.token_hex(4)}"
        reply = servers_of(self).request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        if reply["kind"] != "Namespace":
            raise SetupError(f"Cannot create a namespace: {reply['message']}")
        return name

    def kubectl(self, *args: str | os.PathLike[str], input: str | None = None) -> str:  # noqa: A002
        """Runs the real kubectl as administrator and returns its output, or raises KubectlError."""
        return servers_of(self).kubectl(*args, input=input)

    def client_certificate(self, user: str, *, groups: Iterable[str] = ()) -> tuple[str, str]:
        """A certificate and its key, as PEM, for a user who has only what RBAC grants."""
        if isinstance(groups, str):
            raise SetupError(f"groups= takes a list: [{groups!r}].")
        return servers_of(self).authority.issue_client(user, groups)

    def kubeconfig_for(self, user: str, *, groups: Iterable[str] = ()) -> Path:
        """A kubeconfig file for a user who has only what RBAC grants."""
        certificate, key = self.client_certificate(user, groups=groups)
        return servers_of(self).write_kubeconfig(
            {"client-certificate-data": base64_of(certificate), "client-key-data": base64_of(key)}
        )

    @contextlib.contextmanager
    def _starting(self, binaries: Binaries) -> Iterator[Servers]:
        """Gives the block servers to start, and stops them if it fails."""
        if self._running is not None:
            raise SetupError("This ControlPlane is already running. Make another for a second one.")
        servers = self._running = Servers(binaries)
        try:
            yield servers
        except BaseException:
            self._stop()
            raise
        self.url, self.token = servers.url, servers.token
        self.ca_file, self.kubeconfig = servers.ca_file, servers.kubeconfig

    def _start(self, servers: Servers) -> None:
        servers.start(self._api_server_flags)
        servers.crds.install_files(self._crds)

    def _stop(self) -> None:
        servers, self._running = self._running, None
        if servers is not None:
            servers.sandbox.close()


def servers_of(plane: ControlPlane) -> Servers:
    """The insides of a running control plane, which it hides from users."""
    if (servers := plane._running) is None:  # noqa: SLF001
        raise SetupError("This ControlPlane is not running. Use it inside its `with` block.")
    return servers


def another_like(plane: ControlPlane) -> ControlPlane:
    """One with the same options, which is not running."""
    other = copy.copy(plane)
    other._running = None  # noqa: SLF001
    return other


@contextlib.contextmanager
def running_together(planes: Sequence[ControlPlane]) -> Iterator[None]:
    """As a `with` for each, but they start side by side."""
    with contextlib.ExitStack() as running:
        # A failure or Ctrl-C kills the servers first, which ends the threads that wait for them.
        with ThreadPoolExecutor(len(planes)) as threads, contextlib.ExitStack() as starting:
            starts = []
            for plane in map(running.push, planes):
                binaries = find_binaries(plane._version)  # noqa: SLF001
                servers = starting.enter_context(plane._starting(binaries))  # noqa: SLF001
                starts.append(threads.submit(plane._start, servers))  # noqa: SLF001
            for start in starts:
                start.result()
        yield
