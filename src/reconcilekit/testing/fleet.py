"""The members of one test's fleet: real control planes, each behind a proxy of its own."""

import collections
import contextlib
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import anyio
import anyio.to_thread
import attrs

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.api.files import CrdFile
from reconcilekit.model.errors import SetupError
from reconcilekit.model.untyped import Untyped
from reconcilekit.testing.control_plane import ControlPlane, servers_of
from reconcilekit.testing.member_secret import check_member, member_secret
from reconcilekit.testing.plane_pool import PlanePool
from reconcilekit.testing.proxy.fault_proxy import FaultProxy, accept_only


@contextlib.asynccontextmanager
async def connect_to(plane: ControlPlane, namespace: str) -> AsyncIterator[Client]:
    async with Client.connect(kubeconfig=plane.kubeconfig) as client:
        rest_client_of(client).namespace = namespace
        yield client


class MemberCluster:
    """What `rk_fleet.join` gives. It stays usable after it has left, until the test ends."""

    name: str
    plane: ControlPlane
    client: Client
    """An administrator's, which defaults to the test's namespace. It goes past the proxy."""
    proxy: FaultProxy
    """The operator reaches the member through it, so `proxy.refuse()` is an outage."""
    kubeconfig: Path
    """What its Secret holds, for a provider of your own. New credentials are written to it."""

    def __init__(
        self, name: str, plane: ControlPlane, client: Client, proxy: FaultProxy, home: Client
    ) -> None:
        self.name, self.plane, self.client, self.proxy = name, plane, client, proxy
        self._home = home
        self._namespace = rest_client_of(home).namespace
        self._labels: Mapping[str, str] = {}
        self._has_secret = False
        self.kubeconfig = self._new_kubeconfig()

    def revoke_credentials(self) -> None:
        """The member answers the operator's new requests with 401. Open watches go on."""
        accept_only(self.proxy, None)

    async def rotate_credentials(self) -> None:
        """Puts new credentials into the member's Secret, and revokes the old ones."""
        self._new_kubeconfig().replace(self.kubeconfig)
        if self._has_secret:
            await self._join(None)

    async def leave(self) -> None:
        """Deletes its Secret. Its objects stay, and `rk_fleet.join` brings it back."""
        self._has_secret = False
        await self._home.delete(
            Untyped.of("v1", "Secret"), self.name, namespace=self._namespace, missing_ok=True
        )

    async def _join(self, labels: Mapping[str, str] | None) -> None:
        self._labels = self._labels if labels is None else dict(labels)
        self._has_secret = True
        secret = member_secret(self._namespace, self.name, self._labels, self.kubeconfig)
        await self._home.apply(secret)

    def _new_kubeconfig(self) -> Path:
        # An API server goes on accepting a revoked token of its own for 10 s.
        accept_only(self.proxy, token := secrets.token_hex(32))
        return servers_of(self.plane).write_kubeconfig({"token": token}, server=self.proxy.url)


@attrs.define
class Members:
    """One test's members, and the CRDs that each must have, whenever it joins."""

    by_name: dict[str, MemberCluster] = attrs.Factory(dict)
    _files: list[CrdFile] = attrs.Factory(list)
    _classes: list[type] = attrs.Factory(list)

    async def add(self, member: MemberCluster) -> None:
        self.by_name[member.name] = member
        await self._install_in(member)

    async def require(self, files: list[CrdFile], classes: list[type]) -> None:
        self._files += files
        self._classes += classes
        for member in list(self.by_name.values()):
            await self._install_in(member)

    def client_of(self, name: str) -> Client:
        if not (isinstance(name, str) and name in self.by_name):
            raise SetupError(
                f"No cluster named {name!r} has joined in this test. "
                "Give cluster= a name that rk_fleet.join was given."
            )
        return self.by_name[name].client

    async def _install_in(self, member: MemberCluster) -> None:
        crds = servers_of(member.plane).crds
        await anyio.to_thread.run_sync(crds.install_files, list(self._files))
        await anyio.to_thread.run_sync(crds.install_classes, list(self._classes))


class LocalFleet:
    """What `rk_fleet` gives. Its members are those of each Manager that the test runs."""

    def __init__(
        self, home: Client, members: Members, pool: PlanePool, stack: contextlib.AsyncExitStack
    ) -> None:
        self._home = home
        self._members = members
        self._pool = pool
        self._stack = stack
        self._joining = collections.defaultdict[str, anyio.Lock](anyio.Lock)

    async def join(
        self,
        name: str,
        /,
        *,
        labels: Mapping[str, str] | None = None,
        plane: ControlPlane | None = None,
    ) -> MemberCluster:
        """Makes a control plane a member, with the test's namespace and the operator's CRDs.

        A name that has joined before keeps its plane, and its labels unless new ones are given.
        `plane` is a running one of your own, in place of one that other tests have used.
        """
        check_member(name, {} if labels is None else labels)
        async with self._joining[name]:
            member = self._members.by_name.get(name) or await self._new_member(name, plane)
            if plane not in (None, member.plane):
                raise SetupError(f"The cluster {name} has a plane already. Use another name.")
            await self._members.add(member)
            await member._join(labels)  # noqa: SLF001
        return member

    async def _new_member(self, name: str, plane: ControlPlane | None) -> MemberCluster:
        enter, namespace = self._stack.enter_async_context, rest_client_of(self._home).namespace
        plane = plane or await enter(self._pool.borrow())
        proxy = await enter(FaultProxy(plane))
        client = await enter(connect_to(plane, namespace))
        await client.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}
        )
        return MemberCluster(name, plane, client, proxy, self._home)
