"""Tells whether files have been saved since the operator read them."""

from collections.abc import Iterable
from pathlib import Path

import attrs

from reconcilekit.api.files import files_at

Stamp = tuple[int, int, int] | None
"""A file's time, size and inode, or `None` if there is no such file."""


def stamp_of(path: Path) -> Stamp:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_mtime_ns, found.st_size, found.st_ino


@attrs.define
class Sources:
    """The files of one run of the operator, as they were when it read them."""

    _manifest_paths: list[Path]
    """The files and folders of --apply, --apply-in-fleet and --crds."""
    _stamps: dict[Path, Stamp] = attrs.field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        self._stamps = {file: stamp_of(file) for file in self._manifests()}

    def add(self, path: Path, stamp: Stamp) -> None:
        self._stamps.setdefault(path, stamp)

    def changed(self) -> list[Path]:
        files = {*self._stamps, *self._manifests()}
        return sorted(file for file in files if stamp_of(file) != self._stamps.get(file))

    def folders(self) -> set[Path]:
        """An editor may save by renaming a new file, which a watch of the old one would miss."""
        given = {path.resolve() for path in self._manifest_paths if path.is_dir()}
        return given | {file.resolve().parent for file in self._stamps}

    def _manifests(self) -> Iterable[Path]:
        return [file.absolute() for path in self._manifest_paths for file in files_at(path)]
