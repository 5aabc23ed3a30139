"""The process under test: `python -m benchmarks.apps.controller CONTENDER IDENTITY LEASE`.

It is the example with its default settings. It reports its passes, because one over an App that is
up to date leaves no trace in the cluster.
"""

import os
import sys
from unittest import mock

import reconcilekit as rk
from benchmarks.apps.replicas import SHARDED
from benchmarks.fifo import ONLY_LANE, use_fifo
from benchmarks.replica import SlotReporter
from benchmarks.scenario import FIFO
from benchmarks.tether import exit_with_driver, report
from examples.app_controller.apps import AppReconciler
from examples.app_controller.main import new_manager
from examples.app_controller.resources import App
from examples.app_controller.settings import Settings
from reconcilekit.runtime.manager import spec_of


def report_passes(contender: str) -> None:
    reconcile = AppReconciler.reconcile

    async def reconcile_and_report(
        self: AppReconciler, app: App, ctx: rk.Context
    ) -> rk.Result | None:
        if contender == FIFO and ctx.lane is not ONLY_LANE:
            print("The runtime does not use FifoQueue. Mend its substitution.", file=sys.stderr)
            os._exit(1)
        key = app.metadata.namespace, app.metadata.name
        report(event="start", key=key)
        result = await reconcile(self, app, ctx)
        if isinstance(result, rk.Poll):
            report(event="synced", key=key)
        return result

    mock.patch.object(AppReconciler, "reconcile", reconcile_and_report).start()


def main(contender: str, identity: str, lease_duration: str) -> None:
    exit_with_driver()
    report_passes(contender)
    sharding = rk.Sharding(group="apps") if contender == SHARDED else None
    manager = new_manager(
        Settings(),
        identity=identity,
        sharding=sharding,
        lease_namespace="default",
        lease_duration=int(lease_duration),
    )
    spec_of(manager).observers.append(lambda _: SlotReporter())
    if contender == FIFO:
        use_fifo(manager)
    manager.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
