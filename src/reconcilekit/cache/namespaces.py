"""Decides which reflector serves each namespace of one informer, and knows which have synced.

A namespace has a reflector of its own, or shares the cluster-wide one. Only a list can move it from
one to the other, and the store keeps its objects meanwhile, so subscribers hear only of changes.
"""

from collections.abc import Callable, Collection, Iterable

from anyio.abc import TaskGroup

from reconcilekit.api.errors import ApiError, Forbidden
from reconcilekit.cache.reflector import Reflector
from reconcilekit.cache.relist import Relister
from reconcilekit.concurrency import Notifier

ALL_NAMESPACES = ""
# One that enters late gets a watch of its own, so that it costs no list of the whole cluster.
# When there are more such than this, and than a twentieth of all, one list takes them in.
MOST_LATECOMERS = 16


class NamespaceScope:
    """The namespaces that one informer follows. A cluster-scoped kind has just `ALL_NAMESPACES`."""

    def __init__(
        self,
        new_relister: Callable[[str], Relister],
        start: Callable[[Relister, TaskGroup], None],
        drop: Callable[[str, Relister], None],
        progress: Notifier,
    ) -> None:
        self.relisters: dict[str, Relister] = {}
        """The one that answers for each namespace."""
        self.reflectors: dict[str, Reflector] = {}
        """Those that run, by the namespace that they ask the server for."""
        self.stays: dict[str, object] = {}
        """Something for each namespace that is new whenever it enters."""
        self.unsynced: set[str] = set()
        self.parked: dict[str, Relister] = {}
        """Those whose own reflector is stopped, and that wait for a cluster-wide list."""
        self.listeners: list[Callable[[str], None]] = []
        """Told of each namespace that enters or leaves, or starts or stops being synced."""
        self.moves = 0
        """How often namespaces have changed their reflector."""
        self.wide: Relister | None = None
        """The cluster-wide one, if it stands in for those of chosen namespaces."""
        self._new_relister, self._start, self._drop = new_relister, start, drop
        self._progress = progress
        self._refusals: dict[str, ApiError] = {}
        self._forbidden: dict[str, ApiError] = {}
        self._awaited_list = 0
        self._has_scattered = False

    def change(
        self, entering: Iterable[str], leaving: Iterable[str], tasks: TaskGroup, *, widely: bool
    ) -> None:
        """`widely` asks for one watch of the cluster. It lasts unless the server refuses it."""
        self._tasks = tasks
        for namespace in leaving:
            if relister := self.relisters.pop(namespace, None):
                self._stop(namespace)
                self.parked.pop(namespace, None)
                relister.leave(namespace)
                del self.stays[namespace]
                self.unsynced.discard(namespace)
                self._drop(namespace, relister)
                self._tell(namespace)
        new = [namespace for namespace in entering if namespace not in self.relisters]
        for namespace in new:
            self.relisters[namespace], self.stays[namespace] = self._made(namespace), object()
            self.reflectors[namespace] = self.relisters[namespace].reflector
            self.unsynced.add(namespace)
            self._tell(namespace)
        most = max(MOST_LATECOMERS, len(self.relisters) // 20)
        if len(self.reflectors) > 1 + most if self.wide else widely and not self._has_scattered:
            self._gather()
        else:
            for namespace in new:
                self._start(self.relisters[namespace], tasks)

    def clear(self) -> None:
        if self.wide:
            self._stop(ALL_NAMESPACES)
            self.wide = None
        self.change((), list(self.relisters), self._tasks, widely=False)

    def has_started(self) -> bool:
        """Whether every namespace that may be listed has been. Raises what waiting would not mend.

        A forbidden namespace does not hold up the start, but it is an error if all are forbidden.
        """
        if self._refusals or 0 < len(self._forbidden) == len(self.reflectors):
            raise next(iter((self._refusals or self._forbidden).values()))
        return len(self.unsynced) == len(self._forbidden)

    def adopt(self, joining: dict[str, Relister]) -> None:
        """Call as a cluster-wide list begins to be stored, with what was parked when it began."""
        for namespace, parked in joining.items():
            if self.wide and self.parked.get(namespace) is parked:
                del self.parked[namespace]
                self.wide.adopt(namespace, parked)
                self.relisters[namespace] = self.wide

    def _made(self, namespace: str) -> Relister:
        relister = self._new_relister(namespace)
        relister.reflector.on_progress = self._on_progress
        return relister

    def _stop(self, namespace: str) -> None:
        if reflector := self.reflectors.pop(namespace, None):
            reflector.stop()
        self._refusals.pop(namespace, None)
        self._forbidden.pop(namespace, None)

    def _gather(self) -> None:
        for namespace in self.reflectors.keys() - {ALL_NAMESPACES}:
            self._stop(namespace)
            self.parked[namespace] = self.relisters[namespace]
            self.parked[namespace].reflector.relist()  # So that it does not count as up to date.
        if self.wide is None:
            self.wide = self._made(ALL_NAMESPACES)
            self.wide.namespaces, self.wide.reflector.on_too_wide = set(), self._scatter
            self.reflectors[ALL_NAMESPACES] = self.wide.reflector
            self._start(self.wide, self._tasks)
        self._awaited_list = self.wide.reflector.relist()
        self.moves += 1

    def _scatter(self) -> None:
        """Gives each namespace a reflector of its own, for good."""
        self._stop(ALL_NAMESPACES)
        self.wide, self._has_scattered = None, True
        self.parked.clear()
        for namespace in self.relisters.keys() - self.reflectors.keys():
            relister = self._made(namespace)
            relister.succeed(self.relisters[namespace])
            self.relisters[namespace], self.reflectors[namespace] = relister, relister.reflector
            self._start(relister, self._tasks)
        self.moves += 1
        self._progress.fire()

    def _on_progress(self, reflector: Reflector) -> None:
        name, error = reflector.namespace, reflector.error
        if self.reflectors.get(name) is not reflector:
            return
        self._refusals.pop(name, None)
        self._forbidden.pop(name, None)
        if error and reflector.is_refused and not reflector.has_synced:
            (self._forbidden if isinstance(error, Forbidden) else self._refusals)[name] = error
        namespaces: Collection[str] = [name]
        if self.wide and reflector is self.wide.reflector:
            for parked in self.parked.values():
                parked.reflector.error = error
                if reflector.has_given_up(self._awaited_list):
                    parked.reflector.do_without()
            namespaces = list(self.unsynced if reflector.has_synced else self.relisters)
        for namespace in namespaces:
            relister = self.relisters[namespace]
            is_synced = relister.reflector.has_synced and namespace not in relister.filling
            if is_synced == (namespace in self.unsynced):
                self.unsynced ^= {namespace}
                self._tell(namespace)
        self._progress.fire()

    def _tell(self, namespace: str) -> None:
        for listener in self.listeners:
            listener(namespace)
