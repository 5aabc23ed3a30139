"""Watches folders in a thread."""

import threading
from collections.abc import Callable
from pathlib import Path

import watchfiles

_QUIET_MS = 50
_LONGEST_BURST_MS = 400
_TICK_MS = 1000


class Watcher:
    """Calls `on_change` with the files that changed directly in its folders.

    It also calls it with none each second, for what changed before a folder was watched.
    """

    def __init__(self, on_change: Callable[[set[Path]], None]) -> None:
        self._on_change = on_change
        self._folders: set[Path] = set()
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def watch(self, folders: set[Path]) -> None:
        """Adds these folders."""
        if folders <= self._folders:
            return
        self.close()
        self._folders |= folders
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(list(self._folders), stop), daemon=True)
        self._running = thread, stop
        thread.start()

    def close(self) -> None:
        if self._running:
            thread, stop = self._running
            stop.set()
            thread.join()

    def _run(self, folders: list[Path], stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                for changes in watchfiles.watch(
                    *filter(Path.is_dir, folders),
                    watch_filter=None,
                    # A project's folder can hold a virtual environment, or be somebody's home.
                    recursive=False,
                    step=_QUIET_MS,
                    debounce=_LONGEST_BURST_MS,
                    rust_timeout=_TICK_MS,
                    yield_on_timeout=True,
                    stop_event=stop,
                ):
                    self._on_change({Path(name) for _, name in changes})
            except (OSError, RuntimeError):  # A folder went, or the system has no watches left.
                stop.wait(_TICK_MS / 1000)
                self._on_change(set())
