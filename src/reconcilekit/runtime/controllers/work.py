"""What a controller asks of the part that queues and runs its passes."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from reconcilekit.cache.entry import Entry
from reconcilekit.model.key import Key
from reconcilekit.runtime.controllers.dispatcher import Dispatcher
from reconcilekit.runtime.passes.journal import Journal
from reconcilekit.scheduling.agenda import Job
from reconcilekit.scheduling.lanes import Cause, Lane
from reconcilekit.scheduling.survey import Place, Survey


class Work(Protocol):
    dispatcher: Dispatcher[Any]
    journal: Journal
    survey: Survey

    def place_of(self, key: Key) -> Place | None: ...

    def slot_of(self, entry: Entry) -> int | None:
        """The slot that its passes run in. `None` if it gets none."""

    def failures(self) -> dict[Key, str]:
        """The last error of each object whose last pass failed."""

    def add(self, entry: Entry, cause: Cause, lane: Lane, after: float = 0.0) -> None: ...

    def add_echo(self, entry: Entry, cause: Cause, origin: Job[Any]) -> None: ...

    def reclassify(self, entry: Entry) -> None:
        """The object changed in a way that needs no pass, but may have changed its group."""

    def gone(self, last: Entry, origin: Job[Any] | None, *, has_moved: bool) -> None:
        """It was deleted or left the scope, or else has moved to a slot that is not stored."""

    def follow_move(self, old: Entry, new: Entry) -> None:
        """Any update may have changed the object's slot."""

    def gathering(self) -> AbstractContextManager[None]:
        """Surrounds the enqueuing of a whole list."""

    def gain(self, entry: Entry, lane: Lane, slots: set[int]) -> None:
        """Asks for an initial pass, if the object has anything to do with these slots."""

    def close_slots(self, slots: set[int]) -> None:
        """Drops their waiting passes, timers and backoffs."""

    async def release_slots(self, slots: set[int]) -> None:
        """Tells the reconciler what it had in these closed slots, where no pass runs any more."""

    def close(self) -> None: ...

    def is_settled(self) -> bool: ...
