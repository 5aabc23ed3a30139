"""Caches the children that objects at home have in one member, and wakes their owners."""

import contextlib
from typing import Any

import attrs

from reconcilekit.cache.writes import Delta
from reconcilekit.model.owner_mark import LABEL
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.fleet.member_cache import MemberCache
from reconcilekit.runtime.passes.deps import ControllerDeps, OwnedType
from reconcilekit.runtime.settings import Settings


class MemberChildren(MemberCache):
    """The server sends only objects that have an owner's mark, however large the member is."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.deps: dict[str, ControllerDeps] = {}
        """By controller: its deps at home, with this member's cluster and owned types."""

    def _slots(self) -> set[int]:
        return self._deps.served

    def _settings(self) -> Settings:
        """The Manager's scope says which owners are served, and not where their children go."""
        return Settings(namespaces=self._access.namespaces, identity=self._deps.settings.identity)

    async def _attach(self, cluster: Cluster) -> None:
        for controller in self._deps.controllers:
            if controller.spec.declaration.fleet_children:
                self.deps[controller.name] = await self._watch_children(controller, cluster)

    async def _watch_children(self, controller: Controller, cluster: Cluster) -> ControllerDeps:
        declaration, home = controller.spec.declaration, controller.home
        deps = attrs.evolve(home.deps, cluster=cluster, owned={})

        def forget_deleted(delta: Delta) -> None:
            if delta.old and delta.new is None:
                deps.rewritten.pop(delta.old.uid, None)

        for watch in declaration.fleet_children:
            # One member that lacks a CRD can still take the children of other kinds.
            resource = await cluster.informers.resolve(watch.codec, optional=True)
            if not (resource.namespaced or self._access.has_cluster_scope):
                continue
            informer = await cluster.informers.get(
                watch.codec,
                watch.selector & Selector.parse(LABEL),
                metadata_only=watch.metadata_only,
                optional=True,
                narrowing=watch.narrowing,
            )
            informer.keep_managed_fields({declaration.name, *declaration.takes_over})
            informer.subscribe(forget_deleted)
            home.subscribe_to(watch, informer)
            kind = informer.api_version, informer.kind
            owned = OwnedType(kind in declaration.prunes, is_anywhere=True)
            deps.owned.setdefault(kind, owned).informers.append(informer)
        return deps

    async def _detach(self) -> None:
        self.deps = {}

    async def _slots_opened(self, slots: set[int], watching: contextlib.AsyncExitStack) -> None:
        self._deps.wake_users(self.name, slots)

    def _slots_closed(self, slots: set[int]) -> None:
        for deps in self.deps.values():
            deps.rewritten.clear()  # Another replica may now apply under our name.

    def _availability_changed(self) -> None:
        if self.problem or self.fresh:
            self._deps.wake_users(self.name, None)
