"""Holds a Manager to one pass on one object. All else is as in production."""

import anyio

from reconcilekit.concurrency import background_tasks
from reconcilekit.model.key import Key
from reconcilekit.runtime.manager import Manager, runtime_of
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.scheduling.policy import Outcome


class SinglePass(Observer):
    """Notes the outcome of a Manager's first pass, and lets no other follow."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._first: ActivePass | None = None
        self._is_over = anyio.Event()

    def pass_started(self, active: ActivePass) -> None:
        self._first = active
        runtime_of(self._manager).close_queues()  # Or the pass's own writes would start another.

    def pass_ended(self, active: ActivePass) -> None:
        self._is_over.set()

    async def outcome(self, key: Key) -> Outcome:
        async with background_tasks() as tasks:
            tasks.start_soon(self._give_up_when_settled)
            await self._is_over.wait()
        if self._first is None:
            reason = next(iter(self._manager.failures().values()), None)
            reason = reason or "It is outside the selector, or its batch_key is None."
            raise AssertionError(f"{key} got no pass. {reason}")
        return self._first.outcomes.get(next(iter(self._first.jobs)))

    async def _give_up_when_settled(self) -> None:
        await self._manager.wait_settled()
        if self._first is None:
            self._is_over.set()
