"""Remembers the Jobs that have run, so that one which has been cleaned up is not run again."""

import contextlib
from collections.abc import Iterator

import reconcilekit as rk

from ..render.manifests import Manifest
from ..resources import Item
from ..revisions import Revision, Run, State
from .marks import DIGEST, annotation
from .plan import Step

JOB, POD = ("batch", "Job"), ("", "Pod")
TTL = "ttlSecondsAfterFinished"


@contextlib.contextmanager
def remembering_jobs(
    steps: list[Step], digests: dict[str, str | None], revision: Revision
) -> Iterator[None]:
    """Around an apply. Settles the Jobs that have finished and gone, and notes those that exist."""
    jobs = {str(step.item): step for step in steps if step.item.group_kind == JOB}
    runs = revision.jobs = {name: run for name, run in revision.jobs.items() if name in jobs}
    for name, step in jobs.items():
        run = runs.get(name)
        is_same = run and run.digest in (None, digests[name])
        if not step.live and is_same and has_finished(run, may_expire=expires(step.manifest)):
            step.is_settled, runs[name] = True, Run(state=State.SUCCEEDED, digest=digests[name])
    try:
        yield
    finally:
        for name, step in jobs.items():
            if not step.live:
                continue
            if step.is_settled or annotation(step.live, DIGEST) == annotation(
                step.manifest, DIGEST
            ):
                runs[name] = Run(state=state_of(step.item, step.live), digest=digests[name])
            else:
                runs.pop(name, None)  # That Job is of another manifest, and this one has not run.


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
