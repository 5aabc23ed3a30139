"""What a controller asks of the part that queues and runs its passes."""

from typing import Any, Protocol

from reconcilekit.cache.entry import Entry
from reconcilekit.model.key import Key
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane


class Work(Protocol):
    def failures(self) -> dict[Key, str]:
        """The last error of each object whose last pass failed."""

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None: ...

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None: ...

    def reclassify(self, entry: Entry) -> None:
        """The object changed in a way that needs no pass, but may have changed its group."""

    def gone(self, last: Entry, origin: Job[Any] | None) -> None: ...

    async def dispatch(self) -> None:
        """Runs passes until closed, and then waits for them."""

    def close(self) -> None: ...

    def is_settled(self) -> bool: ...
