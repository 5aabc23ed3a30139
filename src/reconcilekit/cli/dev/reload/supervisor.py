"""Keeps one child running the operator's newest code."""

import contextlib
import importlib.util
import os
import queue
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.reload.child import RESTART, Imported, Ready
from reconcilekit.cli.dev.reload.process import Child, Ended, News
from reconcilekit.cli.dev.reload.stamps import Sources, stamp_of
from reconcilekit.cli.dev.reload.watcher import Watcher
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.cli.loading import locate

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE_SECONDS = 1.5
_MOST_NAMED = 3

# What a child reports, the files that the watcher saw change, or `None` for a signal.
_Event = tuple[Child, News] | set[Path] | None


class Supervisor:
    """Runs none of the user's code, so nothing that the code does can cost it the objects."""

    def __init__(self, options: Options, environment: Environment, screen: Screen) -> None:
        self._options = options
        self._environment = environment
        self._screen = screen
        self._location = locate(options.target)
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._watcher = Watcher(self._events.put)
        self._child: Child | None = None
        self._spare: Child | None = None
        """The next child, which gets the library's imports over with in advance."""
        self._has_ended = False
        self._sources = Sources([])
        self._saved_at: float | None = None

    def run(self) -> None:
        """Until SIGINT or SIGTERM."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            self._spare = Child()  # Its imports overlap with the control plane's start.
            stack.enter_context(self._environment.running())
            stack.callback(self._close)  # Before the control plane goes, or it would complain.
            stack.enter_context(self._hearing_signals())
            self._start()
            while (event := self._events.get()) is not None:
                if isinstance(event, set):
                    self._restart_if_saved(event)
                elif event[0] is self._child:
                    self._hear(*event)
            if self._child:
                self._child.stop(signal.SIGTERM, patience=None)

    def _start(self) -> None:
        options = self._options
        self._sources = Sources(
            [*options.sample_paths, *options.fleet_sample_paths, *options.crd_paths]
        )
        if isinstance(self._location, Path):
            self._sources.add(self._location, stamp_of(self._location))
        self._watcher.watch({Path.cwd(), *self._sources.folders()})
        child = self._child = self._spare or Child()
        self._spare, self._has_ended = None, False
        child.start(self._options, self._environment, lambda news: self._events.put((child, news)))

    def _hear(self, child: Child, news: News) -> None:
        if isinstance(news, Imported):
            self._sources.add(*news)
            self._watcher.watch(self._sources.folders())
            return
        if isinstance(news, Ready) and self._saved_at is not None:
            self._screen.note(f"Reloaded in {time.monotonic() - self._saved_at:.1f} s")
        if isinstance(news, Ended):
            child.stop(signal.SIGKILL, patience=None)
            self._has_ended = True
            self._screen.note(f"{_ending(news.code)} Save a file to start it again.", "yellow")
        self._spare = self._spare or Child()

    def _restart_if_saved(self, touched: set[Path]) -> None:
        changed = self._sources.changed()
        if self._has_ended and not changed:
            # The module that it failed to find, perhaps.
            changed = sorted(one for one in touched if one.suffix == ".py" and one.is_file())
        if not changed:
            return
        self._saved_at = time.monotonic()
        self._screen.say("")
        self._screen.note(f"Reloading: {_names_of(changed)} changed")
        if self._child and not self._child.stop(RESTART, _PATIENCE_SECONDS):
            self._screen.note(f"The operator took over {_PATIENCE_SECONDS} s to stop: killed it")
        for file in {*changed, *self._sources.changed()}:
            _forget_bytecode(file)
        self._start()

    @contextlib.contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        """The first lets running passes end, and the second does not."""
        heard: list[int] = []

        def hear(number: int, _frame: object) -> None:
            heard.append(number)
            if len(heard) == 2:
                sys.exit(128 + number)
            self._events.put(None)

        before = {number: signal.signal(number, hear) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _close(self) -> None:
        for child in filter(None, (self._child, self._spare)):
            child.kill()
        self._watcher.close()


def _ending(code: int) -> str:
    if code < 0:
        return f"The operator was ended by a signal: {signal.strsignal(-code)}."
    return f"The operator exited with code {code}." if code > 1 else "The operator has stopped."


def _names_of(files: list[Path]) -> str:
    names = ", ".join(os.path.relpath(file) for file in files[:_MOST_NAMED])
    return f"{names} and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else names


def _forget_bytecode(file: Path) -> None:
    """Python would take it for current after an edit of the same length in the same second."""
    with contextlib.suppress(OSError):
        Path(importlib.util.cache_from_source(str(file))).unlink()
