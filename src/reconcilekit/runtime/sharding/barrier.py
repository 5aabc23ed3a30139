"""Makes sure that a slot's next holder has seen the writes of its last."""

import contextlib
from collections.abc import Iterable

import anyio
import attrs

from reconcilekit.api.errors import ApiError
from reconcilekit.api.listwatch import list_pages
from reconcilekit.cache.factory import InformerFactory
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.concurrency import background_tasks
from reconcilekit.coordination.participant import Watermarks

# A version that came from another replica's list has no event, so our watch may never reach it.
# After so many checks without progress, we list. They are counted and not timed, so that a process
# that is short of CPU does not take on a list as well.
_CHECKS_IN_VAIN = 40
_CHECK_SECONDS = 0.008
# The API of an optional kind may hang. A list knows when to give up on it.
_OPTIONAL_VERSION_SECONDS = 2.0


@attrs.frozen
class CacheBarrier:
    """Holds a slot back until the cache has reached the versions that its last holder had seen."""

    informers: InformerFactory
    namespace_watch: InformerFactory
    needs_all_namespaces: bool
    """True with batches: a call that lacked members could remove them from the shared thing."""

    def watermarks(self, inherited: Watermarks) -> Watermarks | None:
        """The resourceVersion of each informer, which the next holder must reach before it serves.

        `None` asks it to catch up with the server instead.
        That is so after a write whose version we do not know, and with several namespaces, whose
        watermarks could outgrow the table.
        """
        watermarks: dict[str, int] = {}
        for informer in self.informers:
            versions = [informer.last_change, *informer.store.versions_ahead()]
            is_known = not informer.store.stale_keys and all(one.isdecimal() for one in versions)
            if not is_known or len(informer.reflectors) != 1 or informer.scope.wide:
                return None
            name = _name(informer)
            watermarks[name] = max(
                inherited.get(name, 0), watermarks.get(name, 0), *map(int, versions)
            )
        return watermarks

    async def relist(self, chosen: Iterable[SharedInformer]) -> None:
        await self.informers.refresh(chosen, needs_all=self.needs_all_namespaces)

    async def reach(self, watermarks: Watermarks) -> None:
        """Waits for the last holder's versions. A holder that crashed has left none."""
        if self.needs_all_namespaces:
            await self.namespace_watch.refresh(self.namespace_watch, needs_all=True)
            await self.informers.wait_synced()
        async with background_tasks(wait=True) as tasks:
            for informer in self.informers if watermarks else ():
                tasks.start_soon(self._reach, informer, watermarks.get(_name(informer)))

    async def reach_present(self) -> None:
        """Waits until each watch has reached the server's version, which is faster than a list."""

        async def reach_one(informer: SharedInformer) -> None:
            version = None
            with anyio.move_on_after(_OPTIONAL_VERSION_SECONDS if informer.is_optional else None):
                version = await _present_version(informer)
            await self._reach(informer, version)

        async with background_tasks(wait=True) as tasks:
            for informer in self.informers:
                tasks.start_soon(reach_one, informer)

    async def _reach(self, informer: SharedInformer, watermark: int | None) -> None:
        """Waits while the informer is on its way to the watermark, and otherwise lists anew."""
        last_positions, checks_in_vain = None, 0
        while watermark is not None and checks_in_vain < _CHECKS_IN_VAIN:
            reflectors = informer.reflectors.values()
            positions = [reflector.last_resource_version for reflector in reflectors]
            has_reached = all(at.isdecimal() and int(at) >= watermark for at in positions)
            if has_reached and not _is_gathering(informer):
                return
            is_listing = any(not (one.is_listed or one.error) for one in reflectors)
            checks_in_vain = 0 if is_listing or positions != last_positions else checks_in_vain + 1
            last_positions = positions
            await anyio.sleep(_CHECK_SECONDS)
        await self.relist([informer])


async def _present_version(informer: SharedInformer) -> int | None:
    """The server's version of the kind. `None` if only a list can tell, as after a restore."""
    if len(informer.reflectors) != 1 or _is_gathering(informer):
        return None
    [reflector] = informer.reflectors.values()
    before = reflector.last_resource_version
    pages = list_pages(
        informer.client.connection,
        informer.resource,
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


def _is_gathering(informer: SharedInformer) -> bool:
    """Whether namespaces may be waiting for a cluster-wide list, with no watch meanwhile."""
    wide = informer.scope.wide
    return wide is not None and not wide.reflector.is_listed


def _name(informer: SharedInformer) -> str:
    """Informers of one name are sent the same events, whatever they store of them."""
    namespaces, form = ",".join(informer.reflectors), " metadata" if informer.metadata_only else ""
    if fields := informer.narrowing.fields:
        form += f" fields {fields}"
    return f"{informer.api_version}/{informer.kind}/{namespaces}?{informer.selector}{form}"
