"""Makes sure that a slot's next holder has seen the writes of its last."""

import contextlib
from collections.abc import Iterable

import anyio

from reconcilekit.api.errors import ApiError
from reconcilekit.api.listwatch import list_pages
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.coordination.standing import Marks
from reconcilekit.scheduling.tasks import background_tasks

# A watch gets no event for the version of another replica's list, so it may never get there.
# Checks are counted, not timed: a process that is starved of CPU is the one least able to list.
_CHECKS_IN_VAIN = 40
_CHECK_SECONDS = 0.008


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


async def reach(mirrors: Mirrors, marks: Marks) -> None:
    async with background_tasks(wait=True) as tasks:
        for mirror in mirrors:
            tasks.start_soon(_reach, mirrors, mirror, marks.get(_name(mirror)))


async def reach_present(mirrors: Mirrors, chosen: Iterable[Mirror]) -> None:
    """For a holder that left no marks. A busy watch gets there much sooner than a list would."""

    async def reach_one(mirror: Mirror) -> None:
        await _reach(mirrors, mirror, await _present_version(mirror))

    async with background_tasks(wait=True) as tasks:
        for mirror in chosen:
            tasks.start_soon(reach_one, mirror)


async def _reach(mirrors: Mirrors, mirror: Mirror, mark: int | None) -> None:
    """Waits for as long as the mirror is on its way to the mark, and otherwise lists anew."""
    last_positions, checks_in_vain = None, 0
    while mark is not None and checks_in_vain < _CHECKS_IN_VAIN:
        reflectors = mirror.reflectors.values()
        positions = [reflector.position for reflector in reflectors]
        if all(at.isdecimal() and int(at) >= mark for at in positions):
            return
        is_listing = any(not (one.is_listed or one.is_refused) for one in reflectors)
        checks_in_vain = 0 if is_listing or positions != last_positions else checks_in_vain + 1
        last_positions = positions
        await anyio.sleep(_CHECK_SECONDS)
    await mirrors.relist([mirror])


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
