"""Remembers the Jobs that have run, so that one which has been cleaned up is not run again."""

import reconcilekit as rk

from ..render.manifests import Manifest
from ..resources import Item
from ..revisions import Run, State

JOB, POD = ("batch", "Job"), ("", "Pod")
TTL = "ttlSecondsAfterFinished"


def state_of(item: Item, live: Manifest) -> State:
    """Other kinds have succeeded as soon as they exist."""
    if item.group_kind == POD:
        phase = (live.get("status") or {}).get("phase")
        return State(phase) if phase in (State.SUCCEEDED, State.FAILED) else State.RUNNING
    if item.group_kind != JOB:
        return State.SUCCEEDED
    # One that is being deleted has its outcome all the same.
    found = rk.readiness(type(live)(live | {"metadata": {"name": item.name}}))
    return {"ready": State.SUCCEEDED, "failed": State.FAILED}.get(found.state, State.RUNNING)


def expires(manifest: Manifest) -> bool:
    """Whether Kubernetes removes it once it has finished."""
    spec = manifest.get("spec")
    return manifest["kind"] == "Job" and isinstance(spec, dict) and spec.get(TTL) is not None


def has_finished(run: Run | None, *, may_expire: bool) -> bool:
    """For a Job that has gone. It can finish and expire between two looks."""
    return bool(
        run and (run.state == State.SUCCEEDED or (run.state == State.RUNNING and may_expire))
    )
