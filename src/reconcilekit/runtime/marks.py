"""Makes sure that a slot's next holder has seen the writes of its last."""

import anyio

from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.coordination.standing import Marks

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


async def reach(mirrors: Mirrors, marks: Marks) -> None:
    """Waits for the watches that are about to get there, and lists the rest anew."""

    def is_behind(mirror: Mirror) -> bool:
        mark = marks.get(_name(mirror))
        positions = [reflector.position for reflector in mirror.reflectors.values()]
        return mark is None or not all(at.isdecimal() and int(at) >= mark for at in positions)

    with anyio.move_on_after(_PATIENCE_SECONDS):
        while any(is_behind(mirror) for mirror in mirrors if _name(mirror) in marks):
            await anyio.sleep(_CHECK_SECONDS)
    await mirrors.relist([mirror for mirror in mirrors if is_behind(mirror)])


def _name(mirror: Mirror) -> str:
    namespaces, form = ",".join(mirror.reflectors), " metadata" if mirror.metadata_only else ""
    return f"{mirror.api_version}/{mirror.kind}/{namespaces}?{mirror.selector}{form}"
