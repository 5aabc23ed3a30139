"""What a pass is given to work with."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import anyio
import anyio.to_thread

from reconcilekit.api.client import Client
from reconcilekit.cache.typed import Cache
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.runtime.passes.children.apply import apply_child
from reconcilekit.runtime.passes.children.ownership import Ownership
from reconcilekit.runtime.passes.children.prune import listed, prune
from reconcilekit.runtime.passes.deps import PassInFleet, Request
from reconcilekit.runtime.passes.lifecycle import ActivePass
from reconcilekit.runtime.passes.working_copy import WorkingCopy
from reconcilekit.scheduling.policy import Cause, Lane
from reconcilekit.telemetry.logs import Logger

T = TypeVar("T")
P = ParamSpec("P")


class Context:
    """One pass's tools. Do not keep it past the pass."""

    def __init__(self, active: ActivePass) -> None:
        self._active = active
        self._ownerships: dict[str, Ownership] = {}
        self._applied_by_client: set[tuple[str, str, Key]] = set()

    @property
    def cause(self) -> Cause:
        """Why this pass runs. For logs, and for skipping optional work."""
        return self._active.job.cause

    @property
    def lane(self) -> Lane:
        """How urgent this pass is."""
        return self._active.job.lane

    @property
    def cluster(self) -> str:
        """The member of the fleet that the object is in, or `""` at home."""
        return self._active.subject.cluster

    def clusters(self, *, selector: SelectorLike = None) -> dict[str, dict[str, str]]:
        """The members of the fleet whose labels match, in order of name, with their labels.

        Those that are down are in it too. The object is woken when the answer changes.
        """
        return self._in_fleet("ctx.clusters").clusters(Selector.parse(selector))

    def client_for(self, cluster: str, /) -> Client:
        """A client for a member of the fleet, or with `""` for home.

        Raises `ClusterUnavailable`. The object is woken when that member goes down or comes back.
        """
        if cluster == self.cluster:
            return self.client
        return Client(self._in_fleet("ctx.client_for").client(cluster))

    @property
    def client(self) -> Client:
        """Reads from the cache where it can. All but `list` default to the object's namespace."""
        return self._client

    @functools.cached_property
    def _client(self) -> Client:
        client = self._active.client(self._active.subject.key.namespace)
        client.applied = self._applied_by_client
        return Client(client)

    @property
    def cache(self) -> Cache:
        """This reconciler's cached types, and its indexes."""
        return self._active.deps.cache

    @functools.cached_property
    def log(self) -> Logger:
        """A structlog logger with controller, key, cause and lane bound."""
        return self._active.log

    async def apply(
        self,
        child: T,
        /,
        *,
        owner: object = None,
        recreate: bool = False,
        cluster: str | None = None,
    ) -> T:
        """Applies a child of the object on the server side, and returns it as stored.

        Nothing is sent if the cache shows that it would change nothing. The child goes in the
        object's namespace, and is deleted with the object. In a batch, `owner` says which object
        that is. Raises `AlreadyExists` if the child has another owner, and `Conflict` if the object
        has been deleted meanwhile.

        With `recreate`, a child whose immutable field differs is deleted and made anew. Its type
        must be in `prunes`. If the old one lingers, the pass ends, and is woken when that has gone.

        With `cluster`, the child goes into that member of the fleet. `owns` must have its type as
        `rk.Watch(..., in_fleet=True)`. Raises `ClusterUnavailable` at once if the member is down.
        """
        if cluster is not None and cluster != self.cluster:
            fleet = self._in_fleet("ctx.apply(cluster=)")
            copy = self._copy_of(owner, "ctx.apply", "owner")
            return await fleet.apply(copy, cluster, child, recreate=recreate)
        return await apply_child(self._ownership_of(owner, "ctx.apply"), child, recreate=recreate)

    async def prune(self, *, keep: Iterable[object] = (), owner: object = None) -> None:
        """Deletes the children that this reconciler applied in earlier passes, and not in this one.

        Only types in `prunes` count. A child stays if this pass tried to apply it, or if `keep` has
        it, its `Key` or its name. In a batch, `owner` says whose children are meant. Children in a
        member of the fleet that is down are pruned by the pass that follows its return.
        """
        ownership, deps = self._ownership_of(owner, "ctx.prune"), self._active.deps
        if not deps.may_prune:
            raise SetupError(
                "ctx.prune() may delete nothing. Name types in `prunes`: (V1ConfigMap,)."
            )
        if deps.fleet:
            fleet, copy = deps.fleet(self._active), self._copy_of(owner, "ctx.prune", "owner")
            await fleet.prune(copy, ownership, listed(keep), self._applied_by_client)
        else:
            await prune(ownership, listed(keep), self._applied_by_client)

    async def save(self, obj: object, /) -> None:
        """Writes the object's changed status, labels and annotations now, and refreshes it.

        Raises `Conflict` if the object has changed since it was read. The end of the pass then
        makes the same changes on its newest state. Raises `Invalid` if the server did not store a
        status field, as when the installed CRD lacks it.
        """
        await self._copy_of(obj, "ctx.save", "obj").save()

    async def run_blocking(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` in a thread. A timeout or shutdown waits for it; its result comes first."""
        call = functools.partial(fn, *args, **kwargs)
        return await anyio.to_thread.run_sync(call, limiter=self._active.deps.threads)

    def event(
        self, reason: str, message: str = "", *, warning: bool = False, about: object = None
    ) -> None:
        """Posts a Kubernetes Event, in the background and best effort.

        In a batch, `about` says which object it is about.
        """
        if not reason or not isinstance(reason, str):
            raise SetupError("An Event needs a reason, such as 'Deployed'.")
        entry = self._copy_of(about, "ctx.event", "about").entry
        self._active.record_event(entry, reason, str(message), warning=warning)

    def _in_fleet(self, method: str) -> PassInFleet:
        if (fleet := self._active.deps.fleet) is None:
            raise SetupError(
                f"{method} needs a fleet. Give one: rk.Manager(fleet=rk.Fleet(namespace=...))."
            )
        return fleet(self._active)

    def _ownership_of(self, obj: object, method: str) -> Ownership:
        entry = self._copy_of(obj, method, "owner").entry
        if entry.uid not in self._ownerships:
            job = self._active.jobs.get(Request(self._active.subject.cluster, entry.key))
            self._ownerships[entry.uid] = Ownership(self._active, entry, job)
        return self._ownerships[entry.uid]

    def _copy_of(self, obj: object, method: str, parameter: str) -> WorkingCopy[Any]:
        if obj is None and self._active.is_batch:
            raise SetupError(f"In a batch, {method} needs {parameter}=, one of its objects.")
        copies: dict[int, WorkingCopy[Any]] = self._active.copies
        copy = next(iter(copies.values()), None) if obj is None else copies.get(id(obj))
        if copy is None:
            raise SetupError(
                f"{method} works on an object that this pass was given, while that exists. "
                "For any other, use ctx.client."
            )
        return copy
