"""Follows one controller's passes, and wakes the objects that a change in the fleet concerns."""

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.batch.runner import BatchRunner
from reconcilekit.runtime.controller.controller import Controller
from reconcilekit.runtime.events import Event
from reconcilekit.runtime.fleet.dependents import Dependents, Target
from reconcilekit.runtime.fleet.passes import FleetPass, Members
from reconcilekit.runtime.passes.deps import Request
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer


class FleetObserver(Observer):
    """Gives one controller's passes their `FleetPass`, and notes what each object depends on."""

    def __init__(self, controller: Controller, members: Members) -> None:
        self.controller = controller
        self.members = members
        self.dependents = Dependents()
        self._passes: dict[ActivePass, FleetPass] = {}

    def of(self, active: ActivePass) -> FleetPass:
        if active not in self.controller.lifecycle.slots.running:
            raise SetupError("This pass has ended. Do not keep its Context.")
        if active not in self._passes:
            declaration = self.controller.spec.declaration
            self._passes[active] = FleetPass(self.members, self.dependents, declaration, active)
        return self._passes[active]

    def wake(self, target: Target, slots: set[int] | None) -> None:
        for subject in self.dependents.of(target, slots):
            if source := self.controller.sources.get(subject.cluster):
                is_batch = self.controller.needs_all_objects
                source.wake_among_many(subject.key.name if is_batch else subject.key)
            else:
                self.dependents.drop(subject)

    def warn_owners(self, name: str, reason: str, message: str) -> None:
        """Posts an Event on each object that is served here, and may have children there."""
        if not self.controller.spec.declaration.fleet_children:
            return
        for subject in self.dependents.of(name, None):
            deps = self.controller.home.deps
            if entry := deps.primary.store.get(subject.key):
                about = deps.codec.api_version, deps.codec.kind, entry.key, entry.uid
                event = Event(deps.name, *about, "Warning", reason, message)
                deps.cluster.recorder.record(event, None)

    def pass_ended(self, active: ActivePass) -> None:
        used = self._passes.pop(active, None)
        if not self.dependents.by_target:
            return
        if not self._is_still_ours(active):
            self.dependents.drop(active.subject)
        # One that failed may not have come as far as all that it needs.
        elif not any(isinstance(one, Exception) for one in active.outcomes.values()):
            self.dependents.keep_only(active.subject, used.targets if used else frozenset())

    def forgotten(self, request: Request) -> None:
        # An object may have the name of a batch, which outlasts it.
        if not self.controller.needs_all_objects:
            self.dependents.drop(request)

    def slots_closed(self, slots: set[int]) -> None:
        self.dependents.drop_slots(slots)

    def _is_still_ours(self, active: ActivePass) -> bool:
        if (source := self.controller.sources.get(active.subject.cluster)) is None:
            return False
        runner, batch = source.runner, active.subject.key.name
        if isinstance(runner, BatchRunner) and runner.has_members(batch):
            return runner.serves(batch)
        return any(runner.is_ours(active, one) for one in active.jobs)
