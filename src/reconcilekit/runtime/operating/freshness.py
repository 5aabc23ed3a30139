"""Makes sure that a slot's next holder has seen the writes of its last."""

import contextlib
from collections.abc import Iterable

import anyio
import attrs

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
# The API of an optional kind may hang. A list knows when to give up on it.
_OPTIONAL_VERSION_SECONDS = 2.0


@attrs.frozen
class Freshness:
    mirrors: Mirrors
    namespace_watch: Mirrors
    needs_all_namespaces: bool
    """So it is with batches: a call that lacked members could remove them from the shared thing."""

    def marks(self, inherited: Marks) -> Marks | None:
        """`None` asks the next holder to reach the present.

        That is so after a write whose version we do not know, and with a watch in each of several
        namespaces, whose marks could outgrow the table.
        """
        marks = {}
        for mirror in self.mirrors:
            versions = [mirror.last_change, *mirror.store.versions_ahead()]
            is_known = not mirror.store.doubts and all(one.isdecimal() for one in versions)
            if not is_known or len(mirror.reflectors) != 1:
                return None
            name = _name(mirror)
            marks[name] = max(inherited.get(name, 0), *map(int, versions))
        return marks

    async def relist(self, chosen: Iterable[Mirror]) -> None:
        await self.mirrors.refresh(chosen, needs_all=self.needs_all_namespaces)

    async def reach(self, marks: Marks) -> None:
        """After a takeover there are no marks, and the refresh that followed stands in for them."""
        if self.needs_all_namespaces:
            await self.namespace_watch.refresh(self.namespace_watch, needs_all=True)
            await self.mirrors.wait_filled()
        async with background_tasks(wait=True) as tasks:
            for mirror in self.mirrors if marks else ():
                tasks.start_soon(self._reach, mirror, marks.get(_name(mirror)))

    async def reach_present(self) -> None:
        """A busy watch gets there much sooner than a list would."""

        async def reach_one(mirror: Mirror) -> None:
            version = None
            with anyio.move_on_after(_OPTIONAL_VERSION_SECONDS if mirror.is_optional else None):
                version = await _present_version(mirror)
            await self._reach(mirror, version)

        async with background_tasks(wait=True) as tasks:
            for mirror in self.mirrors:
                tasks.start_soon(reach_one, mirror)

    async def _reach(self, mirror: Mirror, mark: int | None) -> None:
        """Waits for as long as the mirror is on its way to the mark, and otherwise lists anew."""
        last_positions, checks_in_vain = None, 0
        while mark is not None and checks_in_vain < _CHECKS_IN_VAIN:
            reflectors = mirror.reflectors.values()
            positions = [reflector.position for reflector in reflectors]
            if all(at.isdecimal() and int(at) >= mark for at in positions):
                return
            is_listing = any(not (one.is_listed or one.error) for one in reflectors)
            checks_in_vain = 0 if is_listing or positions != last_positions else checks_in_vain + 1
            last_positions = positions
            await anyio.sleep(_CHECK_SECONDS)
        await self.relist([mirror])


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
