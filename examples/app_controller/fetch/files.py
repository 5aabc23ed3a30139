"""Fetched files. They are kept in memory, so there is no folder for them to escape from."""

import fnmatch
import posixpath
from collections.abc import Callable

from ..problems import Problem, over_limit
from ..settings import Settings
from ..sources import Source

Files = dict[str, bytes]
MANIFEST_SUFFIXES = ".yaml", ".yml", ".json"


def clean_path(path: str) -> str:
    """The same relative path without empty and `.` parts, or a Problem if it could lead outside."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or "\\" in path or not path.isprintable():
        raise Problem(
            "UnsafePath",
            f"The path {path[:200]!r} could leave its folder. Use a relative one, with no '..', "
            "backslash or control character.",
        )
    if len(path) > 1024 or len(parts) > 32:
        raise Problem("UnsafePath", f"The path {path[:200]!r} is too long or deep. Shorten it.")
    return "/".join(parts)


def inside(folder: str, path: str) -> str | None:
    """`path` as seen from `folder`, or None if it lies elsewhere. Both must be clean."""
    prefix = f"{folder}/" if folder else ""
    return path.removeprefix(prefix) if path.startswith(prefix) else None


def files_in(folder: str, files: Files) -> Files:
    return {name: data for path, data in files.items() if (name := inside(folder, path))}


def follow(folder: str, path: str) -> str:
    """Where `path`, which may hold `..`, leads from `folder`. It must stay among the files."""
    return clean_path(posixpath.normpath(posixpath.join(folder, path)))


def path_filter(source: Source) -> Callable[[str], bool]:
    """Tells whether a file of this source is wanted."""
    included, excluded = source.include_paths or ["*"], source.exclude_paths or []
    return lambda path: _matches(path, included) and not _matches(path, excluded)


def _matches(path: str, patterns: list[str]) -> bool:
    for pattern in (clean_path(one) for one in patterns):
        # `**/` may stand for no folder at all, and a folder stands for all that is in it.
        for form in {pattern, pattern.replace("**/", "")}:
            if fnmatch.fnmatchcase(path, form) or fnmatch.fnmatchcase(path, f"{form}/*"):
                return True
    return False


class Collector:
    """Gathers the files of all of an App's sources, within one set of limits."""

    def __init__(self, settings: Settings) -> None:
        self.files: Files = {}
        self._settings = settings
        self._entries = self._bytes = 0

    def count(self, size: int) -> None:
        """Call this for each entry before reading it."""
        self._entries += 1
        self._bytes += max(size, 0)
        if self._entries > self._settings.entries:
            raise over_limit("The number of files", self._settings.entries)
        if self._bytes > self._settings.unpacked_bytes:
            raise over_limit("The unpacked size in bytes", self._settings.unpacked_bytes)

    def add(self, folder: str, name: str, data: bytes) -> None:
        path = f"{clean_path(folder)}/{clean_path(name)}".strip("/")
        if path in self.files:
            raise Problem(
                "FetchFailed", f"Two files have the path {path!r}. Give each source its own `path`."
            )
        self.files[path] = data
