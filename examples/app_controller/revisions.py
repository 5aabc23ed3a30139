"""The part of an App's status that says what is deployed, and what has run for it."""

import enum

import attrs

import reconcilekit as rk


class Phase(enum.StrEnum):
    """How far a revision has come. Only a chart stops at each."""

    PRE_HOOKS = "PreHooks"
    APPLYING = "Applying"
    PRUNING = "Pruning"
    POST_HOOKS = "PostHooks"
    """They start once all is ready."""
    DONE = "Done"


class State(enum.StrEnum):
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


@attrs.define(kw_only=True)
class Run:
    """Of a hook or a Job. It outlasts the object."""

    state: State
    uid: str | None = rk.field(default=None, description="Of a hook, until it is tidied up.")
    sync: str | None = rk.field(default=None, description="The sync annotation as a hook began.")
    digest: str | None = rk.field(default=None, description="Of a Job's manifest.")


@attrs.define(kw_only=True)
class Revision:
    """One set of files and values, and how far it has been deployed."""

    v: int = rk.field(description="The version of this format.")
    number: int
    digest: str
    phase: Phase
    is_taken_over: bool | None = rk.field(default=None, description="From before revisions.")
    delete_events: list[str] = rk.field(
        factory=list, omit_empty=True, description="Those that have hooks still to run."
    )
    hooks: dict[str, Run] = rk.field(factory=dict, omit_empty=True)
    jobs: dict[str, Run] = rk.field(factory=dict, omit_empty=True)

    @property
    def is_applied(self) -> bool:
        return self.phase not in (Phase.PRE_HOOKS, Phase.APPLYING)

    @property
    def action(self) -> str:
        return "upgrade" if self.number > 1 or self.is_taken_over else "install"


FORMAT = 1


def number_for(digest: str, last: Revision | None) -> int:
    """An install that never got all its objects applied is followed by another install."""
    if last is None:
        return 1
    is_unfinished_install = last.action == "install" and not last.is_applied
    return last.number if digest == last.digest or is_unfinished_install else last.number + 1


@attrs.define(kw_only=True)
class Deployed:
    """The last revision of which every object was applied."""

    number: int
    source: str = rk.field(description="The commit, chart version or checksum of each source.")
