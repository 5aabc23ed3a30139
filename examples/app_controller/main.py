"""Puts the controller together.

Try it: reconcilekit dev examples.app_controller.main --apply examples/app_controller/samples
"""

import os
from typing import Any

import reconcilekit as rk

from .apps import RETRY_SECONDS, AppReconciler
from .repositories import RepositoryReconciler
from .settings import Settings

RETRIES = rk.Backoff(first=0.25, cap=RETRY_SECONDS)


def new_manager(settings: Settings, **options: Any) -> rk.Manager:
    """`options` are those of `rk.Manager`."""
    manager = rk.Manager(**options)
    # A tenant is a namespace. One whose sources or clusters hang holds only its own few workers.
    tenants = rk.Fairness(default=rk.Quota(max_workers=settings.tenant_workers))
    # The API server knows no lanes: a new App's requests wait there behind those of a backlog.
    lanes = rk.LanePolicy(seats=settings.workers // 2)
    apps = AppReconciler(settings, manager, tenants)
    manager.add(apps, workers=settings.workers, fairness=tenants, lanes=lanes, backoff=RETRIES)
    manager.add(RepositoryReconciler(settings), workers=4, backoff=RETRIES)
    return manager


manager = new_manager(Settings.from_environment(os.environ))

if __name__ == "__main__":
    manager.run()
