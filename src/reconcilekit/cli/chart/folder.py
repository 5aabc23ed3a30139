"""Writes a chart's files into a folder, and loses nothing that the user has put there."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import load_documents

RECORD = ".reconcilekit.json"
# Users are meant to edit these, so they are updated value by value.
_SHARED = ("Chart.yaml", "values.yaml")
_ABSENT = object()


class _Record(msgspec.Struct):
    """What was written last, by which the user's edits are known. A stored format."""

    v: int = 1
    digests: dict[str, str] = {}
    defaults: dict[str, dict[str, Any]] = {}


def write_chart(folder: Path, files: dict[str, str]) -> list[str]:
    """Returns notes for the user. It writes nothing if an edit would be lost."""
    try:
        return _write(folder, files)
    except OSError as error:
        raise SetupError(f"Cannot write the chart: {error}. Give --chart a folder.") from None


def _write(folder: Path, files: dict[str, str]) -> list[str]:
    last = _read_record(folder)
    record = _Record(
        digests={path: _digest(text) for path, text in files.items()},
        defaults={path: _mapping_in(files[path], path) for path in _SHARED},
    )
    changes: dict[str, str | None] = {}
    notes: list[str] = []
    clashes = []
    # The record may be anybody's, so it can name no file outside the templates.
    dropped = [f"templates/{one.name}" for one in (folder / "templates").glob("*.yaml")]
    for path in sorted({*files, *(one for one in dropped if one in last.digests)}):
        found, new = _read(folder / path), files.get(path)
        if found is None or found == new or _digest(found) == last.digests.get(path):
            changes[path] = new
        elif path in _SHARED and path in last.defaults:
            changes[path] = _updated(found, last.defaults[path], files[path], path, notes)
        elif record.digests.get(path) == last.digests.get(path):
            notes.append(f"{path} is kept as you edited it.")
        else:
            clashes.append(path)
    if clashes:
        raise SetupError(
            f"Nothing was written, since {folder} has changes of yours in {', '.join(clashes)}. "
            "Move those files away, run this again, and carry your changes over."
        )
    (folder / "templates").mkdir(parents=True, exist_ok=True)
    for path, text in changes.items():
        if text is None:
            (folder / path).unlink()
        elif text != _read(folder / path):
            (folder / path).write_text(text, encoding="utf-8")
    (folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    return notes


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as that.") from None


def _read_record(folder: Path) -> _Record:
    try:
        record = msgspec.json.decode(_read(folder / RECORD) or "{}", type=_Record)
    except msgspec.DecodeError:
        record = None
    if record is None or record.v != 1:
        raise SetupError(
            f"{folder / RECORD} is damaged, or from a newer reconcilekit. Restore it, upgrade, or "
            "give --chart a new folder."
        )
    return record


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _mapping_in(text: str, path: str) -> dict[str, Any]:
    match load_documents(text, source=path):
        case [dict() as mapping]:
            return mapping
        case []:
            return {}
    raise SetupError(
        f"{path} must hold one mapping. Mend it, or delete it to have it written anew."
    )


def _updated(text: str, old: dict[str, Any], new_text: str, path: str, notes: list[str]) -> str:
    """The user's text, with each new default where they had left the old one."""
    for keys, was, now in _differences(old, _mapping_in(new_text, path)):
        theirs = _mapping_in(text, path)
        if len(keys) == 1 and was is _ABSENT and keys[0] not in theirs:
            edited = f"{text.rstrip()}\n\n{keys[0]}: {json.dumps(now)}\n"
        elif _at(theirs, keys) == was and (span := _span(text, keys)):
            edited = f"{text[: span[0]]} {json.dumps(now)}{text[span[1] :]}"
        else:
            edited = text
        # An anchor, for one, could carry the edit further than it was meant to go.
        if edited != text and _changed_keys(theirs, edited, path, below=len(keys)) == {keys}:
            text = edited
        elif _at(theirs, keys) != now:
            name = ".".join(keys)
            notes.append(f"{path} keeps your {name}, though the default is now {json.dumps(now)}.")
    return text


def _changed_keys(
    before: dict[str, Any], text: str, path: str, *, below: int
) -> set[tuple[str, ...]]:
    try:
        after = _mapping_in(text, path)
    except SetupError:
        return set()
    return {keys[:below] for keys, _, _ in _differences(before, after)}


def _differences(
    old: Any, new: Any, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Below the top, a mapping whose keys have changed counts as one value."""
    if isinstance(old, dict) and isinstance(new, dict) and (not keys or old.keys() == new.keys()):
        for key, value in new.items():
            yield from _differences(old.get(key, _ABSENT), value, (*keys, key))
    elif old != new:
        yield keys, old, new


def _at(node: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        node = node.get(key, _ABSENT) if isinstance(node, dict) else _ABSENT
    return node


def _span(text: str, keys: tuple[str, ...]) -> tuple[int, int] | None:
    """From the key's colon to the end of its value."""
    node: Any = yaml.compose(text, yaml.SafeLoader)
    start = 0
    for key in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        if not (pair := next((one for one in pairs if one[0].value == key), None)):
            return None
        start, node = pair[0].end_mark.index + 1, pair[1]
    # A block ends only where the next key starts, which is after that key's comments.
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    end = node.end_mark.index
    return None if "#" in text[start:end] else (start, end)
