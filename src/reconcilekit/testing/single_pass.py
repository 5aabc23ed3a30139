"""Holds a Manager to one pass on one object. All else is as in production."""

from collections.abc import Callable, Hashable
from typing import Any

import anyio

from reconcilekit.model.key import Key
from reconcilekit.runtime.controllers.batches import BatchWork
from reconcilekit.runtime.controllers.objects import ObjectWork
from reconcilekit.runtime.manager import Manager
from reconcilekit.scheduling.results import Outcome
from reconcilekit.scheduling.tasks import background_tasks


class SinglePass:
    """Rewires a renewed Manager that has one controller, so that production needs no hooks."""

    def __init__(self, manager: Manager, key: Key) -> None:
        self._manager = manager
        self._key = key
        self._outcomes: list[Outcome] = []
        self._has_begun = False
        self._is_over = anyio.Event()
        _wrap(manager._operation, "_assemble", self._assemble)

    async def outcome(self) -> Outcome:
        async with background_tasks() as tasks:
            tasks.start_soon(self._give_up_when_settled)
            await self._is_over.wait()
        if not self._outcomes:
            reason = next(iter(self._manager.failures().values()), None)
            reason = reason or "It is outside the selector, or its batch_key is None."
            raise AssertionError(f"{self._key} got no pass. {reason}")
        return self._outcomes[0]

    async def _give_up_when_settled(self) -> None:
        await self._manager.wait_settled()
        if not self._has_begun:
            self._is_over.set()

    async def _assemble(self, assemble: Callable[..., Any], *args: Any) -> None:
        await assemble(*args)
        work = self._manager._operation.controllers[0].work
        assert isinstance(work, ObjectWork | BatchWork)
        _wrap(work._batcher if isinstance(work, BatchWork) else work._queue, "add", self._add)
        _wrap(work.journal, "begin", self._begin)
        _wrap(work._conflicts, "judge", self._judge)

    def _add(self, add: Callable[..., None], *args: Any, **options: Any) -> None:
        if self._key in args:
            add(*args, **options)

    def _begin(self, begin: Callable[..., object], *args: Any) -> object:
        self._has_begun = True
        # Or the pass's own writes would start another.
        self._manager._operation.controllers[0].work.close()
        return begin(*args)

    def _judge(self, judge: Callable[..., Outcome], subject: Hashable, outcome: Outcome) -> Outcome:
        """A call's one due object is judged first, and before a conflict becomes a requeue."""
        self._outcomes.append(outcome)
        self._is_over.set()
        return judge(subject, outcome)


def _wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **options: wrapper(original, *args, **options))
