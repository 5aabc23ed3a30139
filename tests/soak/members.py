"""The fleet's members. Each is a namespace of a second control plane, behind a proxy of its own."""

import itertools

import reconcilekit as rk
from reconcilekit.coordination.formats import slot_of
from tests.soak.tokens import MEMBER_RULES, Tokens
from tests.support.members import argo_cd_secret

_SLOTS = rk.Sharding(group="soak").slots
# Home's own slot is shared out like a member's. With the first member in it, each replica has just
# one member when all is well, and so its tasks and sockets can be compared between rounds.
NAMES = (
    next(
        name
        for name in (f"member-{number}" for number in itertools.count())
        if slot_of(name, _SLOTS) == slot_of("", _SLOTS)
    ),
    "member-b",
    "member-c",
)


class Member:
    """Its Secret at home is in Argo CD's format, which can limit it to a namespace."""

    def __init__(self, name, home, cluster, proxy):
        self.name = name
        self.cluster = cluster
        self.proxy = proxy
        self.tokens = Tokens(cluster, self._store_token)
        self.has_been_away = False
        """Until it is swept, it may hold copies that were let go when it left."""
        self._home = home
        self._token = ""

    async def set_up(self):
        await self.tokens.set_up(in_namespace=MEMBER_RULES)

    async def join(self, config=None):
        """Writes its Secret, with `config` in place of a sound one."""
        secret = argo_cd_secret(
            self._home.namespace,
            self.name,
            self.cluster.plane,
            server=self.proxy.url,
            config=config or {"bearerToken": self._token},
            labels={"namespace": self.cluster.namespace},
            namespaces=self.cluster.namespace,
        )
        if not await self._home.call("POST", "secrets", secret, accept=[409]):
            await self._home.call("PATCH", f"secrets/cluster-{self.name}", secret)

    async def leave(self):
        self.has_been_away = True
        await self._home.call("DELETE", f"secrets/cluster-{self.name}", accept=[404])

    async def _store_token(self, token):
        self._token = token
        await self.join()
