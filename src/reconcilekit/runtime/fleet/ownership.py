"""An object at home as the owner of children in one member."""

from typing import Any

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists, Forbidden
from reconcilekit.cache.store import Entry
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.children.ownership import Ownership
from reconcilekit.runtime.passes.deps import ControllerDeps


class MemberOwnership(Ownership):
    """Children are read and written in the member, and always carry a mark."""

    def __init__(
        self, home: Ownership, deps: ControllerDeps, tried: set[tuple[str, str, Key | None]]
    ) -> None:
        super().__init__(home.active, home.owner)
        self.deps, self.tried = deps, tried
        self.client = home.active.client(home.owner.key.namespace, cluster=deps.cluster)
        self._home = home

    def place(self, kind: ApiResource, document: dict[str, Any]) -> bool:
        key, cluster = self.locate(kind, document), self.deps.cluster.name
        if any(one.get("controller") for one in document["metadata"].get("ownerReferences") or ()):
            raise SetupError(
                f"{kind.kind} {key} would have two controllers. Remove `controller` from its "
                "owner reference, or write it with ctx.client_for(cluster).apply."
            )
        owned = self.deps.owned.get((kind.api_version, kind.kind))
        if not (owned and owned.informers[0].watches_namespace(key.namespace)):
            raise Forbidden(
                f"{kind.kind} {key} is outside the namespaces that cluster {cluster} allows. "
                "Change `namespaces` or `clusterResources` in its Secret."
            )
        return False

    async def may_own(self, kind: ApiResource, child: Entry | None, *, live: bool = False) -> bool:
        if child and child.owner and child.owner.namespace is None:
            # A reference names an object in the member, even one that has our owner's name.
            raise AlreadyExists(
                f"{kind.kind} {child.key} in cluster {self.deps.cluster.name} belongs to "
                f"{child.owner.kind} {child.owner.name} there. Give this child another name."
            )
        return await super().may_own(kind, child, live=live)

    async def check_owner(self, *, live: bool = False) -> bool:
        return await self._home.check_owner(live=live)
