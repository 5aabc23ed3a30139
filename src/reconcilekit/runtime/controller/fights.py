"""Finds the fights over fields of one source's objects, and names the other side."""

import collections
import json
import time
from collections.abc import Iterator, Set
from typing import Any

import attrs
import msgspec

from reconcilekit.api.errors import ApiError
from reconcilekit.cache.informer import SharedInformer
from reconcilekit.cache.store import Entry
from reconcilekit.concurrency import Notifier
from reconcilekit.model.key import Key
from reconcilekit.runtime.events import Event
from reconcilekit.runtime.passes.deps import ControllerDeps
from reconcilekit.scheduling.fight import PEACE_SECONDS, Fight, Path

# An object's events are compared only once we have written it this often between two sweeps.
WRITES_FOR_A_SUSPECT = 3
_SWEEP_SECONDS = 120.0
_MOST_FIELDS_NAMED = 3
_MOST_WRITERS_TOLD = 10
_MOST_WARNINGS_IN_A_SWEEP = 10
# Stands for what changed in an object of which only the metadata is cached.
_CONTENT: Path = ("(content)",)


@attrs.define(eq=False)
class _Suspect:
    """An object that we write often."""

    informer: SharedInformer
    key: Key
    fight: Fight = attrs.Factory(Fight)
    judged_version: str = ""
    is_touched: bool = False
    """Whether that version changed a field of the fight."""
    writers: dict[Key, int] = attrs.Factory(dict)
    """The objects whose passes write it, with their generations when they last did."""
    description: str = ""


class Fights:
    """Compares our writes with the next writes of others, for the objects that we write often."""

    def __init__(self, deps: ControllerDeps) -> None:
        self.writes: dict[str, int] = collections.defaultdict(int)
        """By UID, how often this controller has updated each object. Its source counts."""
        self._deps = deps
        self._suspects: dict[str, _Suspect] = {}
        self._unnamed: list[_Suspect] = []
        self._warnings = 0
        self._changed = Notifier()

    def judge(self, informer: SharedInformer, old: Entry, new: Entry, writer: Key | None) -> bool:
        """Takes an update of a suspect, and returns whether it is part of a fight to damp.

        `writer` is the object whose pass made the update, or `None` if it is somebody else's.
        """
        now = time.monotonic()
        if (suspect := self._suspects.get(new.uid)) is None:
            suspect = self._suspects[new.uid] = _Suspect(informer, new.key)
        fight = suspect.fight
        was_on = fight.is_on(now)
        # One object can come from several watches.
        if suspect.judged_version != new.resource_version and (writer or fight.written or was_on):
            fields = changed_fields(old, new, metadata_only=not informer.is_whole)
            if writer:
                self._note_writer(suspect, writer, now)
                fight.we_changed(fields.keys(), now)
            else:
                fight.they_changed(fields, now)
            suspect.judged_version = new.resource_version
            suspect.is_touched = not fields.keys().isdisjoint(fight.fields)
        if fight.is_on(now) and not was_on:
            self._unnamed.append(suspect)
            self._changed.fire()
        # An edit of another field of the object itself is not slowed. Any event of a child is,
        # because the fight may cause those too, as it does the status of a Deployment.
        is_edit = informer is self._deps.primary and not suspect.is_touched
        return not is_edit and fight.delay(now) > 0

    def delay(self, uid: str, woken: Key | None) -> float:
        """How long an event of a fight waits for a pass. One that only reads it does not wait.

        `None` stands for a pass that may be any writer's, as a batch's is.
        """
        suspect = self._suspects.get(uid)
        if suspect and (woken is None or woken in suspect.writers):
            return suspect.fight.delay(time.monotonic())
        return 0.0

    def describe(self, writer: Key) -> str:
        """The fights that an object's passes are in, for `why`."""
        now, suspects = time.monotonic(), self._suspects.values()
        return " ".join(
            one.description for one in suspects if writer in one.writers and one.fight.is_on(now)
        ).strip()

    async def run(self) -> None:
        sweep_at = time.monotonic() + _SWEEP_SECONDS
        while True:
            while self._unnamed:
                await self._report(self._unnamed.pop())
            if (now := time.monotonic()) >= sweep_at:
                self._sweep(now)
                sweep_at = now + _SWEEP_SECONDS
            await self._changed.wait(sweep_at - now)

    def _note_writer(self, suspect: _Suspect, writer: Key, now: float) -> None:
        primary = self._deps.primary
        entry = primary.store.get(writer)
        generation = entry.generation if entry else 0
        # A fight over the writer's own spec moves its generation too.
        beside_spec = ("metadata", "status") if primary.resource.has_status else ("metadata",)
        is_moved_by_fight = (suspect.informer.kind, suspect.key) == (primary.kind, writer) and any(
            path[0] not in beside_spec for path in suspect.fight.fields
        )
        if suspect.writers.get(writer, generation) != generation and not is_moved_by_fight:
            suspect.fight.was_edited(now)
        suspect.writers[writer] = generation

    def _sweep(self, now: float) -> None:
        if (unlogged := self._warnings - _MOST_WARNINGS_IN_A_SWEEP) > 0:
            self._deps.log.warning("fighting over fields of more objects", objects=unlogged)
        self._warnings = 0
        self._suspects = {
            uid: one
            for uid, one in self._suspects.items()
            if now < one.fight.last_round + PEACE_SECONDS
        }
        self.writes = collections.defaultdict(
            int, dict.fromkeys(self._suspects, WRITES_FOR_A_SUSPECT)
        )

    async def _report(self, suspect: _Suspect) -> None:
        deps, paths = self._deps, sorted(suspect.fight.fields, key=str)
        fields = ", ".join(_in_words(path) for path in paths[:_MOST_FIELDS_NAMED])
        rival, fought_over = await self._rival(suspect), f"{suspect.informer.kind} {suspect.key}"
        suspect.description = (
            f"{rival} keeps overwriting {fields} of {fought_over}. "
            "Have one side stop writing it. Until then, passes that would fight back are slowed."
        )
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS_IN_A_SWEEP:
            deps.log.warning("fighting over a field", object=fought_over, hint=suspect.description)
        told = sorted(suspect.writers)[:_MOST_WRITERS_TOLD]
        for entry in filter(None, map(deps.primary.store.get, told)):
            about = deps.codec.api_version, deps.codec.kind, entry.key, entry.uid
            event = Event(deps.name, *about, "Warning", "FieldFight", suspect.description)
            deps.cluster.recorder.record(event, None)

    async def _rival(self, suspect: _Suspect) -> str:
        """The cache lacks others' managedFields. As we hold off, theirs is the last write."""
        try:
            body = await suspect.informer.client.read(
                suspect.informer.resource, suspect.key, live=True
            )
        except ApiError:
            return "Somebody"
        entries = msgspec.json.decode(body)["metadata"].get("managedFields") or []
        name = rival_among(entries, suspect.fight.fields.keys(), self._deps.name)
        if name is None:
            return "Somebody"
        if name == self._deps.name:
            return f"Another writer with our own field manager, {json.dumps(name)},"
        return f"The field manager {json.dumps(name)}"


def rival_among(entries: list[dict[str, Any]], fields: Set[Path], ours: str) -> str | None:
    """The other manager that owns one of the fields. A removed field has none: then the latest."""
    latest_first = sorted(entries, key=lambda entry: str(entry.get("time")), reverse=True)
    names = [str(entry.get("manager")) for entry in latest_first]
    owners = [
        name
        for name, entry in zip(names, latest_first, strict=True)
        if any(_owns(entry.get("fieldsV1"), path) for path in fields)
    ]
    return next(iter(sorted(owners or names, key=lambda name: name == ours)), None)


def _owns(node: Any, path: Path) -> bool:
    """Whether a FieldsV1 tree has the path. An index stands for any item of its list."""
    if not isinstance(node, dict):
        return False
    if not (path and node):
        return True
    if isinstance(path[0], int):
        return any(_owns(item, path[1:]) for name, item in node.items() if name != ".")
    return _owns(node.get(f"f:{path[0]}"), path[1:])


def changed_fields(old: Entry, new: Entry, *, metadata_only: bool) -> dict[Path, int]:
    """With a hash of each new value, which may be a secret."""
    before, after = msgspec.json.decode(old.body), msgspec.json.decode(new.body)
    fields = dict(_differences(before, after, ()))
    for name in ("resourceVersion", "generation"):
        fields.pop(("metadata", name), None)
    if metadata_only and (old.generation != new.generation or not (fields or new.generation)):
        fields[_CONTENT] = hash(new.resource_version)
    return fields


def _differences(before: Any, after: Any, path: Path) -> Iterator[tuple[Path, int]]:
    if before == after:
        return
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for at, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(*pair, (*path, at))
    elif isinstance(before, dict | None) and isinstance(after, dict | None):
        before, after = before or {}, after or {}
        for name in before.keys() | after.keys():
            yield from _differences(before.get(name), after.get(name), (*path, name))
    else:
        yield path, hash(repr(after))


def _in_words(path: Path) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return json.dumps(text.removeprefix("."))
