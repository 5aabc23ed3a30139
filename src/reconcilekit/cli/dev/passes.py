"""Prints a line for each pass: its object, cause, result and time, and what it wrote."""

import collections
import functools
import time
from typing import NamedTuple

import msgspec
from rich.text import Text

from reconcilekit.api.connection import Connection
from reconcilekit.api.errors import ClusterUnavailable
from reconcilekit.api.rest import write_listener
from reconcilekit.api.write import Write
from reconcilekit.cli.dev.screen import MARGIN, Screen, clock, text
from reconcilekit.model.key import Key
from reconcilekit.runtime.manager_runtime import ManagerRuntime
from reconcilekit.runtime.passes.lifecycle import ActivePass, Observer
from reconcilekit.scheduling.policy import Poll, Requeue

# With the clock and the spaces between them, the columns fill 79 characters.
_OBJECT, _CAUSE, _RESULT, _TIME = 34, 8, 18, 7
_MOST_NAMED = 8
_PARTS = ("spec", "status", "labels", "annotations", "finalizers")


class Written(NamedTuple):
    """One write, in words."""

    verb: str
    subject: str
    """Empty for the pass's own object."""


class PassPrinter(Observer):
    """For one controller."""

    def __init__(
        self, screen: Screen, runtime: ManagerRuntime, name: str, only_failures: bool
    ) -> None:
        self._screen = screen
        self._runtime = runtime
        self._only_failures = only_failures
        self._written: dict[ActivePass, list[Written]] = {}
        declarations = runtime.spec.declarations
        own = next(one for one in declarations if one.name == name)
        self._finalizer = own.finalizer
        self._has_fleet_children = bool(own.fleet_children)
        shares_kind = sum(one.codec.kind == own.codec.kind for one in declarations) > 1
        self._suffix = f" ({name})" if shares_kind else ""

    def pass_started(self, active: ActivePass) -> None:
        self._written[active] = []
        write_listener.set(functools.partial(self._wrote, active))

    def pass_ended(self, active: ActivePass) -> None:
        written, (result, style) = self._written.pop(active, []), _result_of(active)
        if self._only_failures and style != "red":
            return
        columns = [
            _padded(text(_subject_of(active) + self._suffix, "bold"), _OBJECT),
            _padded(text(active.job.cause), _CAUSE),
            _padded(text(result, style), _RESULT),
            text(_duration(time.monotonic() - active.began).rjust(_TIME), "dim"),
        ]
        self._screen.show(self._lines(columns, text(_in_words(written))))

    def _lines(self, columns: list[Text], written: Text) -> list[str]:
        screen, margin = self._screen, Text(" " * MARGIN)
        line = clock() + Text(" ").join(columns)
        if not screen.is_terminal:
            return [screen.render(line + Text("  ") + written)]
        if line.cell_len <= screen.width:
            lines = [screen.render(line)]
        else:  # The object gets a line of its own, and the rest stays in its columns if it can.
            rest = Text(" ").join(columns[1:])
            gap = min(MARGIN + _OBJECT + 1, screen.width - rest.cell_len - 1)
            lines = [*screen.wrapped(clock(), columns[0]), screen.render(Text(" " * gap) + rest)]
        return lines + (screen.wrapped(margin + Text("  "), written) if written else [])

    def _wrote(
        self, active: ActivePass, connection: Connection, write: Write, reply: bytes
    ) -> None:
        # A task that the pass started can outlive it.
        if write.dry_run or (written := self._written.get(active)) is None:
            return
        subject, resource = active.subject, write.resource
        cluster = self._cluster_at(connection)
        is_our_kind = (cluster, resource) == (subject.cluster, active.deps.primary.resource)
        verb = self._verb_of(write) if is_our_kind else _plain_verb(write)
        if is_our_kind and write.key == subject.key and not active.is_batch:
            written.append(Written(verb if " " in verb else f"{verb} itself", ""))
            return
        key = Key(write.key.namespace, write.key.name or _generated_name(write, reply))
        name = key.name if key.namespace == subject.key.namespace else key
        place = "" if cluster == subject.cluster else f"@{cluster or '(home)'}"
        written.append(Written(verb, f"{resource.kind}/{name}{place}"))

    def _cluster_at(self, connection: Connection) -> str:
        """Its name, or its address if the Manager does not know it."""
        fleet = self._runtime.fleet
        known = {name: one.client.connection for name, one in self._runtime.clusters.items()}
        known |= {name: one.connection for name, one in fleet.engagements.items()} if fleet else {}
        names = [name for name, one in known.items() if one.server == connection.server]
        # Two members can be one server. A copy that impersonates shares the flow control.
        names.sort(key=lambda name: known[name].flow_control is not connection.flow_control)
        if names:
            return names[0]
        return connection.server.rpartition("//")[2].rpartition("@")[2]

    def _verb_of(self, write: Write) -> str:
        """For a write to an object of the reconciled kind."""
        if write.verb != "patch" or not isinstance(write.body, dict):
            return _plain_verb(write)
        metadata = write.body.get("metadata") or {}
        if self._has_fleet_children and self._finalizer in (metadata.get("annotations") or ()):
            return "record clusters"
        if self._finalizer and "finalizers" in metadata:
            is_kept = self._finalizer in (metadata["finalizers"] or ())
            return "add finalizer" if is_kept else "remove finalizer"
        parts = [name for name in (*write.body, *metadata) if name in _PARTS]
        return f"patch {'+'.join(parts)}" if parts else _plain_verb(write)


def _plain_verb(write: Write) -> str:
    return f"{write.verb} {write.subresource}".rstrip()


class _Named(msgspec.Struct):
    """Of a created object, only its name."""

    name: str = "*"


class _Created(msgspec.Struct):
    """The reply to a create."""

    metadata: _Named = msgspec.field(default_factory=_Named)


def _generated_name(write: Write, reply: bytes) -> str:
    """A write with no name is a create with `generateName`, or the delete of a collection."""
    try:
        is_create = write.verb == "create"
        return msgspec.json.decode(reply, type=_Created).metadata.name if is_create else "*"
    except msgspec.MsgspecError:
        return "*"


def _subject_of(active: ActivePass) -> str:
    cluster, key = active.subject
    place = f"@{cluster}" if cluster else ""
    if active.is_batch:
        return f"{active.deps.codec.kind} batch {key.name}{place} ({len(active.jobs)} due)"
    return f"{active.deps.codec.kind} {key}{place}"


def _result_of(active: ActivePass) -> tuple[str, str]:
    """In words, and their style. A batch's is the worst of its objects'."""
    if active.scope.cancel_called:
        return "cancelled", "yellow"
    results = list(active.results.values())
    if failed := sum(isinstance(one, Exception) for one in results):
        # An outage is logged once, and not under each pass that it fails.
        if all(isinstance(one, ClusterUnavailable) and one.reason == "Down" for one in results):
            return "cluster down", "red"
        return "failed" if failed == len(results) else f"{failed} failed", "red"
    if any(isinstance(one, ClusterUnavailable) for one in active.outcomes.values()):
        return "cluster connecting", "yellow"
    if any(isinstance(one, Exception) for one in active.outcomes.values()):
        return "conflict, requeued", "yellow"
    if waits := [one.after for one in results if isinstance(one, Requeue)]:
        return f"requeue in {_duration(min(waits))}" if min(waits) else "requeued", "yellow"
    if waits := [one.after for one in results if isinstance(one, Poll)]:
        return f"poll in {_duration(min(waits))}", "green"
    return "settled", "green"


def _in_words(written: list[Written]) -> str:
    """Each verb once, in the order of its first use, with the objects that it was used on."""
    subjects: dict[tuple[str, bool], collections.Counter[str]] = {}
    for verb, subject in written:
        subjects.setdefault((verb, bool(subject)), collections.Counter())[subject] += 1
    phrases = []
    for (verb, _), counts in subjects.items():
        names = [f"{one} (x{n})".lstrip() if n > 1 else one for one, n in counts.items()]
        more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
        phrases.append(" ".join([verb, *names[:_MOST_NAMED], *more]).rstrip())
    return ", ".join(phrases)


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{round(seconds / 3600, 1):g} h"


def _padded(cell: Text, width: int) -> Text:
    cell.pad_right(max(width - cell.cell_len, 0))
    return cell
