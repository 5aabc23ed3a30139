"""Makes sure that a slot's next holder has seen the writes of its last."""

import contextlib
from collections.abc import Sequence

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.api.listwatch import list_pages
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.coordination.standing import Marks
from reconcilekit.scheduling.tasks import background_tasks

# A watch gets no event for the version of another replica's list, so it may never get there.
_PATIENCE_SECONDS = 0.4
_CHECK_SECONDS = 0.005


def marks_of(mirrors: Mirrors, inherited: Marks) -> Marks | None:
    """`None` asks the next holder to list anew.

    That is so after a write whose version we do not know, and with a watch in each of several
    namespaces, whose marks could outgrow the table.
    """
    marks = {}
    for mirror in mirrors:
        versions = [mirror.last_change, *mirror.store.versions_ahead()]
        is_known = not mirror.store.doubts and all(version.isdecimal() for version in versions)
        if not is_known or len(mirror.reflectors) != 1:
            return None
        name = _name(mirror)
        marks[name] = max(inherited.get(name, 0), *map(int, versions))
    return marks


async def reach(mirrors: Mirrors, marks: Marks, chosen: Sequence[Mirror]) -> None:
    """Waits for the watches that are about to get there, and lists the rest anew."""

    def is_behind(mirror: Mirror) -> bool:
        mark = marks.get(_name(mirror))
        positions = [reflector.position for reflector in mirror.reflectors.values()]
        return mark is None or not all(at.isdecimal() and int(at) >= mark for at in positions)

    with anyio.move_on_after(_PATIENCE_SECONDS):
        while any(is_behind(mirror) for mirror in chosen if _name(mirror) in marks):
            await anyio.sleep(_CHECK_SECONDS)
    await mirrors.relist([mirror for mirror in chosen if is_behind(mirror)])


async def reach_present(mirrors: Mirrors, chosen: Sequence[Mirror]) -> None:
    """For a holder that left no marks. A busy watch gets there much sooner than a list would."""
    marks: dict[str, int] = {}

    async def mark(mirror: Mirror) -> None:
        if (version := await _present_version(mirror)) is not None:
            marks[_name(mirror)] = version

    async with background_tasks(wait=True) as tasks:
        for mirror in chosen:
            tasks.start_soon(mark, mirror)
    await reach(mirrors, marks, chosen)


async def _present_version(mirror: Mirror) -> int | None:
    """`None` if only a list can make sure, as after a restore of etcd."""
    if len(mirror.reflectors) != 1:
        return None
    [reflector] = mirror.reflectors.values()
    before = reflector.position
    pages = list_pages(
        mirror.client._connection,
        mirror.resource,
        namespace=reflector.namespace,
        metadata_only=True,
        page_size=1,
    )
    try:
        async with contextlib.aclosing(pages):
            version = (await anext(pages)).resource_version
    except ApiError:
        return None
    is_ahead = version.isdecimal() and before.isdecimal() and int(version) >= int(before)
    return int(version) if is_ahead else None


def _name(mirror: Mirror) -> str:
    namespaces, form = ",".join(mirror.reflectors), " metadata" if mirror.metadata_only else ""
    return f"{mirror.api_version}/{mirror.kind}/{namespaces}?{mirror.selector}{form}"
