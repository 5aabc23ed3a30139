"""Lists and watches a collection, leaving each object as undecoded JSON."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager

import attrs
import msgspec

from reconcilekit.api.connection import JSON, Connection, ReplyTooLong
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Gone, Unreachable
from reconcilekit.api.responses import decode_reply, error_for
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.model.nesting import within_depth
from reconcilekit.model.selector import Selector

_METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
_METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"
# About as much as can be read in one go without holding up the event loop.
_PAGE_BYTES = 4 * 1024 * 1024
# The server limits a page only by count. One that turns out longer than this is dropped.
_MOST_PAGE_BYTES = 2 * _PAGE_BYTES
_SHRINK_BY = 16
# A collection that outlasted a continue token is large. The server itself gives up after 60 s.
_UNPAGED_TIMEOUT = 65.0
# How long past its own timeout the server gets to end a watch, before we call it dead.
WATCH_GRACE_SECONDS = 5.0
# etcd stores objects of up to 1.5 MiB by default, and JSON escapes can make text six times longer.
MAX_LINE_BYTES = 32 * 1024 * 1024


@attrs.frozen
class _TypedItems:
    """Items without apiVersion and kind. Each gets them as it is read, so no page is copied."""

    _items: list[msgspec.Raw]
    _opening: bytes

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[msgspec.Raw]:
        return (msgspec.Raw(self._opening + memoryview(item)[1:]) for item in self._items)


Items = list[msgspec.Raw] | _TypedItems


@attrs.frozen
class Page:
    """Part of a list. When `first` is set, drop the pages that came before."""

    resource_version: str
    items: Items = attrs.field(repr=False)
    first: bool
    remaining: int | None = None
    """How many items come after it. With a selector, the server does not say."""


class WatchEvent(msgspec.Struct, frozen=True, gc=False):
    """One line of a watch. `type` is ADDED, MODIFIED, DELETED or BOOKMARK."""

    type: str
    object: msgspec.Raw


class _ListMeta(msgspec.Struct, rename="camel"):
    """A `metav1.ListMeta`."""

    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")
    remaining_item_count: int | None = None


class ListBody(msgspec.Struct):
    """The body of a list response, with its items left undecoded."""

    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None


class _TypeMeta(msgspec.Struct):
    """The kind that an object states, if any."""

    kind: str | None = None


async def list_pages(
    connection: Connection,
    resource: ApiResource,
    *,
    namespace: str = "",
    selector: Selector | None = None,
    field_selector: FieldSelector | None = None,
    metadata_only: bool = False,
    page_size: int = 500,
) -> AsyncGenerator[Page, None]:
    """A consistent list, whose items all state their apiVersion and kind.

    `page_size` is that of the first pages, unless the objects are large. See `_next_limit`.
    """
    scope, token, listed = _selecting(selector, field_selector), "", 0
    limit: int | None = page_size
    while True:
        paging = {"limit": str(limit or ""), "continue": token}
        try:
            body = await connection.request(
                "GET",
                resource.path(namespace),
                params=scope | {name: value for name, value in paging.items() if value},
                accept=_METADATA_LIST if metadata_only else None,
                timeout=None if limit else _UNPAGED_TIMEOUT,
                most_bytes=_MOST_PAGE_BYTES if limit and limit > 1 else None,
            )
        except ReplyTooLong:
            limit = max(1, (limit or 0) // _SHRINK_BY)
            continue
        except Gone:
            if not token:
                raise
            # Paging again could expire again, for ever.
            limit, token = None, ""
            continue
        reply = decode_reply(body, ListBody, connection.server)
        items, meta = _with_type(reply.items or [], resource, connection.server), reply.metadata
        remaining = meta.remaining_item_count if meta.next_page else 0
        yield Page(meta.resource_version, items, first=not token, remaining=remaining)
        if not (token := meta.next_page):
            return
        listed += len(items)
        fitting = _next_limit(page_size, listed, item_bytes=len(body) // max(1, len(items)))
        # Large objects come in runs, so a few small ones do not bring long pages back at once.
        limit = min(fitting, 2 * (limit or page_size))
        del body, reply, items


def _selecting(selector: Selector | None, fields: FieldSelector | str | None) -> dict[str, str]:
    given = {"labelSelector": selector, "fieldSelector": fields}
    return {name: str(one) for name, one in given.items() if one}


def _next_limit(page_size: int, listed: int, *, item_bytes: int) -> int:
    """For each page etcd counts all the keys that remain, so equal pages take quadratic time.

    Pages grow with the list, which keeps each small beside the memory that the list takes anyway.
    """
    return max(1, min(max(page_size, listed // 4), _PAGE_BYTES // item_bytes))


def _with_type(items: list[msgspec.Raw], resource: ApiResource, server: str) -> Items:
    """Adds apiVersion and kind, which the server leaves out of the items of a built-in kind."""
    if not items or decode_reply(bytes(items[0]), _TypeMeta, server).kind is not None:
        return items
    fields = msgspec.json.encode({"kind": resource.kind, "apiVersion": resource.api_version})
    return _TypedItems(items, fields[:-1] + b",")


@asynccontextmanager
async def watch(
    connection: Connection,
    resource: ApiResource,
    *,
    resource_version: str,
    namespace: str = "",
    selector: Selector | None = None,
    field_selector: FieldSelector | str = "",
    metadata_only: bool = False,
    timeout_seconds: int,
) -> AsyncIterator[AsyncIterator[list[WatchEvent]]]:
    """One watch request, entered once the server accepts it. Gives the events of each read.

    The iteration ends when the server ends the watch, and raises an ApiError on any other end.
    Nothing is retried: resuming, backing off and Retry-After are the caller's.
    """
    path = resource.path(namespace)
    params = {
        "watch": "true",
        "allowWatchBookmarks": "true",
        "resourceVersion": resource_version,
        "timeoutSeconds": str(timeout_seconds),
        **_selecting(selector, field_selector),
    }
    accept = _METADATA if metadata_only else None
    timeout = timeout_seconds + WATCH_GRACE_SECONDS
    async with (
        connection.stream(path, params=params, accept=accept, timeout=timeout) as read,
        aclosing(_batches(read, path, connection.server)) as batches,
    ):
        yield batches


async def _batches(
    read: Callable[[], Awaitable[bytes]], path: str, server: str
) -> AsyncGenerator[list[WatchEvent]]:
    splitter = LineSplitter()
    while chunk := await read():
        events: list[WatchEvent] = []
        failure: ApiError | None = None
        try:
            for line in splitter.feed(chunk):
                event = decode_reply(within_depth(line), WatchEvent, server)
                if event.type == "ERROR":
                    raise error_for(bytes(event.object), method="WATCH", path=path)
                events.append(event)
        except LineTooLong as error:
            failure = Unreachable(f"Cannot read the watch of {path} from {server}: {error}.")
        except ApiError as error:
            failure = error
        if events:
            yield events
        if failure:
            raise failure
    if splitter.is_mid_line:
        raise Unreachable(f"The watch of {path} from {server} was cut in the middle of an event.")


class LineTooLong(ValueError):
    """A line passed the limit. The stream cannot be read any further."""


class LineSplitter:
    """Splits a byte stream into lines, looking at each byte once however the chunks are cut."""

    def __init__(self, *, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._unfinished = bytearray()

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` completes, without their ends. Empty ones are left out."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        if max(map(len, (self._unfinished, *lines))) > self._limit:
            raise LineTooLong(f"a line is longer than {self._limit} bytes")
        return [line for line in lines if line]
