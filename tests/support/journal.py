"""What operator processes did and when, and the checks that they never worked against each other.

Each process appends JSON lines to a file of its own. Times are CLOCK_MONOTONIC, which all the
processes of a machine share. The events:

    start   `id`, `key`, `seen`: a pass began, and read this count of passes in the status
    send    `id`: a write of that pass went on the wire
    stored  `id`, `count`: the server confirmed that the pass stored this count
    end     `id`: the reconciler returned. The status may still be saved after that.
    frozen  the process was stopped; passes that are open cannot know, and must write no more
    killed  the process was gone
"""

import collections
import contextlib
import contextvars
import itertools
import json
import math
import time

import attrs
from aiohttp.http import StreamWriter

_pass_id = contextvars.ContextVar("pass_id", default=None)


class Journal:
    def __init__(self, path):
        self.path = path
        self.name = path.stem
        self._pass_ids = itertools.count()

    @contextlib.contextmanager
    def noting_pass(self, key, seen):
        """Gives the pass's id. Its task keeps that, for the writes that follow the reconciler."""
        _pass_id.set(number := next(self._pass_ids))
        self.note("start", id=number, key=str(key), seen=seen)
        try:
            yield number
        finally:
            self.note("end", id=number)

    def note_writes(self):
        """From now on, notes each write that a pass of this process sends."""
        write = StreamWriter.write

        async def note_and_write(writer, body, **options):
            if body and (number := _pass_id.get()) is not None:
                self.note("send", id=number)
            await write(writer, body, **options)

        StreamWriter.write = note_and_write

    def note(self, event, **fields):
        at = time.clock_gettime(time.CLOCK_MONOTONIC)
        # One unbuffered append, so that a kill loses nothing and two writers do not mix.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps({"event": event, "at": at, **fields}).encode() + b"\n")

    def passes(self):
        passes = {}
        # The last line may be half written.
        for line in self.path.read_text().split("\n")[:-1] if self.path.exists() else ():
            match entry := json.loads(line):
                case {"event": "start", "id": number, "key": key, "seen": seen, "at": at}:
                    passes[number] = Pass(self.name, key, seen, at)
                case {"event": "send", "id": number, "at": at}:
                    passes[number].sent_at.append(at)
                case {"event": "stored", "id": number, "count": count, "at": at}:
                    passes[number].stored = at, count
                case {"event": "end", "id": number, "at": at}:
                    passes[number].ended_at = min(at, passes[number].ended_at)
                case {"event": "frozen" | "killed" as event, "at": at}:
                    for one in (one for one in passes.values() if one.is_open):
                        one.ended_at, one.was_frozen = at, event == "frozen"
                case _:
                    raise ValueError(f"{self.path} has an unknown entry: {entry}")
        return list(passes.values())


@attrs.define
class Pass:
    process: str
    key: str
    seen: int
    began_at: float
    ended_at: float = math.inf
    was_frozen: bool = False
    sent_at: list[float] = attrs.Factory(list)
    stored: tuple[float, int] | None = None

    @property
    def is_open(self):
        return self.ended_at == math.inf

    @property
    def busy_until(self):
        return self.ended_at if self.was_frozen else max([self.ended_at, *self.sent_at])


def violations(journals):
    """One line for each broken guarantee, starting with its kind."""
    by_key = collections.defaultdict(list)
    for journal in journals:
        for one in journal.passes():
            by_key[one.key].append(one)
    found = []
    for passes in by_key.values():
        passes.sort(key=lambda one: one.began_at)
        found += [*_overlaps(passes), *_late_writes(passes), *_stale_reads(passes)]
    return found


def _overlaps(passes):
    longest = passes[0]
    for one in passes[1:]:
        if one.began_at < longest.busy_until:
            yield f"overlap: {one} began during {longest}"
        longest = max(longest, one, key=lambda each: each.busy_until)


def _late_writes(passes):
    for one in passes:
        if one.was_frozen and any(at > one.ended_at for at in one.sent_at):
            yield f"write after waking: {one}"


def _stale_reads(passes):
    confirmed = collections.deque(sorted(one.stored for one in passes if one.stored))
    highest = 0
    for one in passes:
        while confirmed and confirmed[0][0] < one.began_at:
            highest = max(highest, confirmed.popleft()[1])
        if one.seen < highest:
            yield f"stale read: {one} began after {highest} was stored"
