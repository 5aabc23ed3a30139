"""Reads tar, tar.gz and zip archives, without touching the disk."""

import functools
import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ..problems import Problem, over_limit
from ..settings import Settings
from .files import Collector, Files, clean_path, inside

_BROKEN = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error),
    *(EOFError, OSError, RuntimeError, ValueError),
)
# A tar entry's headers and padding.
_BYTES_PER_ENTRY = 2048


class _Entry(NamedTuple):
    name: str
    kind: Literal["file", "folder", "other"]
    size: int
    read: Callable[[], bytes]


def is_archive(data: bytes) -> bool:
    # A tar header's first field is padded with zeros. Text never has two in a row.
    return data.startswith((b"PK\3\4", b"PK\5\6", b"\x1f\x8b")) or b"\0\0" in data[:512]


def unpack_chart(archive: bytes, into: Collector, settings: Settings) -> Files:
    """A packaged chart's files, without the one folder that they are in."""
    packed = Collector(settings)
    unpack(archive, packed, settings, sub_path="", folder="")
    for data in packed.files.values():
        into.count(len(data))
    return {path.partition("/")[2] or path: data for path, data in packed.files.items()}


def unpack(
    archive: bytes,
    into: Collector,
    settings: Settings,
    *,
    sub_path: str,
    folder: str,
    is_wanted: Callable[[str], bool] = lambda _: True,
) -> None:
    """Puts what the archive has under `sub_path` in `folder`."""
    sub_path, before = clean_path(sub_path), len(into.files)
    entries = _zip_entries if archive.startswith((b"PK\3\4", b"PK\5\6")) else _tar_entries
    try:
        for entry in entries(archive, settings):
            into.count(entry.size)
            name = inside(sub_path, clean_path(entry.name))
            if name is None or entry.kind == "folder" or not is_wanted(name):
                continue
            if entry.kind == "other":
                raise Problem(
                    "UnsafePath", f"{entry.name!r} is a link or a device. Replace it with a file."
                )
            into.add(folder, name, entry.read())
    except _BROKEN:
        raise Problem(
            "FetchFailed", "The download is not a sound tar, tar.gz or zip archive. Check the URL."
        ) from None
    if len(into.files) == before:
        raise Problem(
            "FetchFailed",
            f"There are no files in {sub_path or '.'!r}. Check subPath and the path filters.",
        )


def _tar_entries(archive: bytes, settings: Settings) -> Iterator[_Entry]:
    if archive.startswith(b"\x1f\x8b"):
        # Not left to tarfile, which would inflate a header of any size.
        most = settings.unpacked_bytes + _BYTES_PER_ENTRY * settings.entries + tarfile.RECORDSIZE
        archive = gzip.GzipFile(fileobj=io.BytesIO(archive)).read(most + 1)
        if len(archive) > most:
            raise over_limit("The unpacked size in bytes", settings.unpacked_bytes)
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:

        def read(member: tarfile.TarInfo) -> bytes:
            file = tar.extractfile(member)
            return file.read() if file else b""

        for member in tar:
            yield _Entry(
                member.name,
                "file" if member.isfile() else "folder" if member.isdir() else "other",
                member.size,
                functools.partial(read, member),
            )


def _zip_entries(archive: bytes, settings: Settings) -> Iterator[_Entry]:
    # zipfile loads the whole directory at once, so its records are counted first.
    if archive.count(b"PK\1\2") > settings.entries:
        raise over_limit("The number of files", settings.entries)
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:

        def read(member: zipfile.ZipInfo) -> bytes:
            # Only for these methods does zipfile stop inflating at the size that is asked for.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Problem("FetchFailed", "The zip archive must use deflate. Pack it again.")
            with zipped.open(member) as file:
                return file.read(member.file_size)

        for member in zipped.infolist():
            is_plain = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG)
            yield _Entry(
                member.filename,
                "folder" if member.filename.endswith("/") else "file" if is_plain else "other",
                member.file_size,
                functools.partial(read, member),
            )
