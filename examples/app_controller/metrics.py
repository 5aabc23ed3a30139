"""Counts this replica's Apps by state."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge

import reconcilekit as rk

from .resources import App

_STATES = {
    "ReconcileSucceeded": "ready",
    "Reconciling": "progressing",
    "Paused": "paused",
    "Deleting": "deleting",
}


class States:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._gauge = Gauge("app_controller_apps", "Apps by state.", ["state"], registry=registry)
        self._states: dict[rk.Key, str] = {}
        for state in (*_STATES.values(), "failed"):
            self._gauge.labels(state)

    @contextlib.contextmanager
    def counting(self, app: App) -> Iterator[None]:
        """Counts the App as the block leaves it."""
        try:
            yield
        finally:
            ready = rk.find_condition(app.status.conditions, "Ready")
            state = _STATES.get(ready.reason, "failed") if ready else "progressing"
            self.forget(key := rk.Key.of(app))
            self._states[key] = state
            self._gauge.labels(state).inc()

    def forget(self, key: rk.Key) -> None:
        if state := self._states.pop(key, None):
            self._gauge.labels(state).dec()
