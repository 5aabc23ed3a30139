"""The process under test: `python -m benchmarks.apps.controller CONTENDER IDENTITY LEASE`.

It is the example with its default settings. It reports its passes, because one over an App that is
up to date leaves no trace in the cluster.
"""

import sys

import reconcilekit as rk
from benchmarks.apps.replicas import SHARDED
from benchmarks.ipc.pipes import exit_with_driver, report
from benchmarks.operators.fifo import require_fifo, use_fifo
from benchmarks.operators.replica import SlotReporter
from benchmarks.parameters import FIFO
from examples.app_controller.main import new_manager
from examples.app_controller.resources import App
from examples.app_controller.settings import Settings
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer


class PassReporter(Observer):
    """Reports each pass over an App as it starts, and as it ends if the App is then in sync."""

    def __init__(self, contender: str) -> None:
        self._contender = contender

    def pass_started(self, active: ActivePass) -> None:
        if self._contender == FIFO:
            require_fifo(active.job.lane)
        if active.deps.codec.cls is App:
            report(event="start", key=active.subject.key)

    def pass_ended(self, active: ActivePass) -> None:
        outcome = active.outcomes.get(active.subject)
        if active.deps.codec.cls is App and isinstance(outcome, rk.Poll):
            report(event="synced", key=active.subject.key)


def main(contender: str, identity: str, lease_duration: str) -> None:
    exit_with_driver()
    sharding = rk.Sharding(group="apps") if contender == SHARDED else None
    manager = new_manager(
        Settings(),
        identity=identity,
        sharding=sharding,
        lease_namespace="default",
        lease_duration=int(lease_duration),
    )
    spec_of(manager).observers += [lambda _: SlotReporter(), lambda _: PassReporter(contender)]
    if contender == FIFO:
        use_fifo(manager)
    manager.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
