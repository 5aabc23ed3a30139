"""What a pass is given to work with."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import anyio
import anyio.to_thread
import attrs

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Invalid
from reconcilekit.cache.client import CachedClient
from reconcilekit.cache.echoes import Origin
from reconcilekit.cache.entry import Entry
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.cache.reader import Cache
from reconcilekit.model.codec import Codec, codec_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.children import Children
from reconcilekit.runtime.passes.draft import Draft
from reconcilekit.runtime.passes.events import Event, Recorder
from reconcilekit.runtime.passes.territory import Hold, Territory
from reconcilekit.runtime.passes.writer import Writer
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.telemetry.logs import Logger
from reconcilekit.telemetry.metrics import Metrics

T = TypeVar("T")
P = ParamSpec("P")

_MOST_WARNINGS_REMEMBERED = 1000


@attrs.frozen(kw_only=True, eq=False)
class Workplace:
    """What all the passes of one controller share."""

    name: str
    codec: Codec[Any]
    takes_over: frozenset[str]
    client: Client
    mirrors: Mirrors
    primary: Mirror
    scope: str
    """Names the objects that this controller can see. Batch records store it."""
    cache: Cache
    recorder: Recorder
    territory: Territory
    metrics: Metrics
    log: Logger
    threads: anyio.CapacityLimiter
    _warned: set[str] = attrs.field(factory=set, init=False)

    def warn_once(self, event: str, **fields: str) -> None:
        """For what would be the same in every pass on every object."""
        if (text := f"{event} {fields}") not in self._warned:
            if len(self._warned) >= _MOST_WARNINGS_REMEMBERED:
                self._warned.clear()
            self._warned.add(text)
            self.log.warning(event, **fields)


class Context:
    """One pass's tools. Do not keep it past the pass."""

    def __init__(
        self,
        workplace: Workplace,
        job: Job[Any],
        *,
        subject: Key | str,
        hold: Hold,
    ) -> None:
        self._workplace = workplace
        self._job = job
        self._subject = subject
        self._hold = hold
        self._drafts: dict[int, Draft[Any]] = {}
        self._warnings: dict[Key, str] = {}

    @property
    def cause(self) -> Cause:
        """Why this pass runs. For logs, and for skipping optional work."""
        return self._job.cause

    @property
    def lane(self) -> Lane:
        """How urgent this pass is."""
        return self._job.lane

    @property
    def client(self) -> Client:
        """Reads from the cache where it can. All but `list` default to the object's namespace."""
        return self._client

    @functools.cached_property
    def _client(self) -> CachedClient:
        subject = self._subject
        return self._client_for(self._job, subject.namespace if isinstance(subject, Key) else "")

    @property
    def cache(self) -> Cache:
        """This reconciler's cached types, and its indexes."""
        return self._workplace.cache

    @functools.cached_property
    def log(self) -> Logger:
        """A structlog logger with controller, key, cause and lane bound."""
        job = self._job
        return self._workplace.log.bind(
            key=str(self._subject), cause=str(job.cause), lane=str(job.lane)
        )

    async def apply(self, child: T, /, *, owner: object = None) -> T:
        """Applies a child of the object on the server side, and returns it as stored.

        It goes in the object's namespace, and is garbage-collected with the object. In a batch,
        `owner` says which object that is. Raises `AlreadyExists` if the child has another owner,
        and `Conflict` if the object has been deleted meanwhile.
        """
        workplace, codec = self._workplace, codec_of(child)
        draft = self._draft_of(owner, "ctx.apply", "owner")
        resource = await self._client._discovery.resolve(codec.api_version, codec.kind)
        client = cast(CachedClient, draft.writer.client)
        children = Children(
            client, draft.entry, workplace.primary, workplace.name, workplace.takes_over
        )
        return codec.decode(await children.apply(resource, codec.encode(child)))

    async def save(self, obj: object, /) -> None:
        """Writes the object's changed status, labels and annotations now, and refreshes it.

        Raises `Conflict` if the object has changed since it was read. The end of the pass then
        makes the same changes on its newest state. Raises `Invalid` if the server did not store a
        status field, as when the installed CRD lacks it.
        """
        self._warn_of(await self._draft_of(obj, "ctx.save", "obj").save())

    async def run_blocking(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` in a thread. A timeout or shutdown waits for it; its result comes first."""
        call = functools.partial(fn, *args, **kwargs)
        return await anyio.to_thread.run_sync(call, limiter=self._workplace.threads)

    def event(
        self, reason: str, message: str = "", *, warning: bool = False, about: object = None
    ) -> None:
        """Posts a Kubernetes Event, in the background and best effort.

        In a batch, `about` says which object it is about.
        """
        if not reason or not isinstance(reason, str):
            raise SetupError("An Event needs a reason, such as 'Deployed'.")
        entry = self._draft_of(about, "ctx.event", "about").entry
        self._record(entry, reason, str(message), warning)

    def _record(self, entry: Entry, reason: str, message: str, warning: bool) -> None:
        workplace = self._workplace
        subject = workplace.codec.api_version, workplace.codec.kind, entry.key, entry.uid
        event = Event(workplace.name, *subject, "Warning" if warning else "Normal", reason, message)
        workplace.recorder.record(event, self._hold.guard)

    def _client_for(self, job: Job[Any], namespace: str) -> CachedClient:
        workplace = self._workplace
        return CachedClient(
            workplace.client,
            workplace.mirrors,
            field_manager=workplace.name,
            namespace=namespace,
            origin=Origin(workplace, job),
            guard=self._hold.guard,
        )

    def _writer(self, entry: Entry, job: Job[Any] | None = None) -> Writer:
        """In a batch, each object's echoes take the lane of its own `job`."""
        client = self._client_for(job, entry.key.namespace) if job else self._client
        return Writer(
            entry,
            self._workplace.primary,
            client,
            self._workplace.codec,
            functools.partial(self._is_ours, entry),
            functools.partial(self._report_pruned, entry),
        )

    def _report_pruned(self, entry: Entry, error: Invalid) -> None:
        if self._warnings.get(entry.key) != error.message:
            self._warnings[entry.key] = error.message
            self._record(entry, error.reason, error.message, True)
            self._workplace.warn_once("a status was not stored whole", error=error.message)

    def _is_ours(self, given: Entry, newer: Entry) -> bool:
        territory = self._workplace.territory
        if not isinstance(self._subject, Key) or territory.serves(newer):
            return True
        return territory.partition.slot_of(newer) == territory.partition.slot_of(given)

    def _check_out(self, entry: Entry, job: Job[Any] | None = None) -> Draft[Any]:
        draft = Draft(self._workplace.codec, entry, functools.partial(self._writer, entry, job))
        self._drafts[id(draft.obj)] = draft
        return draft

    def _draft_of(self, obj: object, method: str, parameter: str) -> Draft[Any]:
        if obj is not None:
            draft = self._drafts.get(id(obj))
        elif isinstance(self._subject, Key):
            draft = next(iter(self._drafts.values()), None)
        else:
            raise SetupError(f"In a batch, {method} needs {parameter}=, one of its objects.")
        if draft is None:
            raise SetupError(
                f"{method} works on an object that this pass was given, while that exists. "
                "For any other, use ctx.client."
            )
        return draft

    def _close(self) -> None:
        """Drafts refer back to their context, and would wait for the garbage collector."""
        self._drafts.clear()

    def _warn_of(self, unsaved: list[str]) -> None:
        if unsaved:
            self.log.warning(
                "changes to the object were not saved",
                fields=unsaved,
                hint="Only status is saved by itself. Use ctx.save(obj) for labels and "
                "annotations, and ctx.client.patch for the rest.",
            )
