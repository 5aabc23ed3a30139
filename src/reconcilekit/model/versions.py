"""Converts objects between the versions of a kind, through its hub, and loses nothing."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import msgspec

from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.constraints import Schema
from reconcilekit.model.conversion import Conversion
from reconcilekit.model.crd import schema_of
from reconcilekit.model.errors import DecodeError, as_exception, text_of
from reconcilekit.model.patch import is_same
from reconcilekit.model.stash import Loss, Lost, losses, restored, stash_annotations, take_stash
from reconcilekit.model.structural import HEADER, body_of, misfit, pruned

Wire = dict[str, Any]

_MOST_ANNOTATION_BYTES = 256 * 1024
# Each costs a conversion, and a user can write thousands of losses into the annotation.
_MOST_TRIALS = 64


class ConversionError(Exception):
    """An object cannot be converted. The message is complete."""


class EditableMetadata(msgspec.Struct):
    """The API server lets a conversion change nothing else in the metadata."""

    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


@functools.cache
def body_schema(cls: type) -> Schema:
    schema = schema_of(cls)
    return schema | {"properties": body_of(schema["properties"])}


@attrs.frozen
class _Hop:
    """One direction of a conversion."""

    source: type
    target: type
    forth: Callable[[Wire], object]
    back: Callable[[Wire], object]

    def reverse(self) -> "_Hop":
        return _Hop(self.target, self.source, self.back, self.forth)

    def plain(self, wire: Wire) -> Wire:
        """What the converter makes of a copy, as the API server would keep it."""
        name = getattr(self.forth, "__name__", "the converter")
        # Server-side apply sends a null for each object that it has emptied.
        edited = _copy({part: wire[part] for part in HEADER if part in wire})
        edited |= pruned(body_of(wire), body_schema(self.source))
        try:
            returned = self.forth(edited)
            result = _copy(edited)
        except BaseException as raised:
            error = as_exception(raised)
            problem = f"{name} raised {type(error).__name__}: {text_of(error)[:500]}"
            raise ConversionError(problem) from error
        if isinstance(returned, dict) and "apiVersion" in returned and returned is not edited:
            raise ConversionError(f"{name} returned a new object. Edit the given one in place")
        codec: Codec[Any] = codec_for(self.target)
        metadata = dict(wire.get("metadata") or {})
        try:
            editable = msgspec.convert(result.get("metadata") or {}, EditableMetadata)
        except msgspec.ValidationError:
            raise ConversionError(f"{name} must leave labels and annotations as texts") from None
        for part, found in msgspec.structs.asdict(editable).items():
            metadata.pop(part, None)
            if found:
                metadata[part] = found
        header = {"apiVersion": codec.api_version, "kind": codec.kind, "metadata": metadata}
        body: Wire = pruned(body_of(result), body_schema(self.target))
        return header | body

    def lossless(self, wire: Wire, lost: Lost) -> Wire:
        """Takes the target's losses out of `lost`, and puts the source's in."""
        result, reverse = self.plain(wire), self.reverse()
        if earlier := lost.pop(result["apiVersion"], None):
            result = self._restore(wire, result, earlier)
        schema = body_schema(self.source)
        original, back = pruned(body_of(wire), schema), body_of(reverse.plain(result))
        lost[wire["apiVersion"]] = list(losses(original, back, schema))
        return result

    def _restore(self, wire: Wire, plain: Wire, lost: list[Loss]) -> Wire:
        reverse, schema = self.reverse(), body_schema(self.target)
        header = {name: plain[name] for name in HEADER}
        views = body_of(wire), body_of(reverse.plain(plain))
        was_valid = problem_with(plain, self.target) is None

        def attempt(chosen: list[Loss]) -> Wire | None:
            result = header | restored(body_of(plain), chosen, schema)
            try:
                view = body_of(reverse.plain(result))
            except ConversionError:
                return None
            # If it shows in the version that was edited, it would undo that edit.
            is_hidden = any(is_same(view, one) for one in views)
            is_valid = not was_valid or problem_with(result, self.target) is None
            return result if is_hidden and is_valid else None

        # All at once, or else by halves, to keep as many as can be kept.
        best, kept, waiting = plain, list[Loss](), [lost]
        for _ in range(_MOST_TRIALS):
            if not waiting:
                break
            part = waiting.pop()
            if result := attempt(kept + part):
                best, kept = result, kept + part
            elif half := len(part) // 2:
                waiting += [part[half:], part[:half]]
        return best


class Versions:
    """The versions of one kind, and the ways between them."""

    def __init__(self, conversions: Sequence[Conversion]) -> None:
        self.hub: type = conversions[0].hub
        self._ups = {
            codec_for(one.spoke).api_version: _Hop(one.spoke, one.hub, one.up, one.down)
            for one in conversions
        }
        self.classes = {name: hop.source for name, hop in self._ups.items()}
        """By apiVersion."""
        self.classes[codec_for(self.hub).api_version] = self.hub

    def convert(self, wire: Wire, api_version: str, *, stash: bool = True) -> Wire:
        """The object in another version. It may be partial. Raises `ConversionError`."""
        if wire["apiVersion"] == api_version:
            return wire
        try:
            hops = self._hops(wire["apiVersion"], api_version)
            if stash:
                return self._losslessly(wire, hops)
            return functools.reduce(lambda made, hop: hop.plain(made), hops, wire)
        except (ConversionError, RecursionError) as error:
            problem = error if isinstance(error, ConversionError) else "it is nested too deeply"
            raise conversion_failure(wire, api_version, str(problem)) from error.__cause__

    def check(self, wire: Wire) -> None:
        """Raises `ConversionError` unless a whole object converts to every other version."""
        for api_version in self.classes:
            self.convert(wire, api_version)

    def _hops(self, source: str, target: str) -> list[_Hop]:
        if unknown := {source, target} - self.classes.keys():
            raise ConversionError(f"{min(unknown)} has no converter. Call manager.add_conversion")
        up, down = self._ups.get(source), self._ups.get(target)
        return [*([up] if up else []), *([down.reverse()] if down else [])]

    def _losslessly(self, wire: Wire, hops: list[_Hop]) -> Wire:
        metadata = dict(wire.get("metadata") or {})
        metadata["annotations"] = dict(metadata.get("annotations") or {})
        schemas = {name: body_schema(cls) for name, cls in self.classes.items()}
        lost = take_stash(metadata["annotations"], schemas)
        wire = wire | {"metadata": metadata}
        for hop in hops:
            wire = hop.lossless(wire, lost)
        if stash := stash_annotations(lost, schemas):
            annotations = wire["metadata"].setdefault("annotations", {})
            annotations |= stash
            size = sum(len(f"{name}{text}".encode()) for name, text in annotations.items())
            if size > _MOST_ANNOTATION_BYTES:
                raise ConversionError(
                    f"with what that version cannot hold, its annotations would take {size} "
                    f"bytes, and {_MOST_ANNOTATION_BYTES} are allowed. Make it smaller"
                )
        return wire


def versions_by_kind(conversions: Iterable[Conversion]) -> dict[tuple[str, str], Versions]:
    """By group and kind."""
    kinds: dict[tuple[str, str], list[Conversion]] = {}
    for one in conversions:
        codec = codec_for(one.hub)
        kinds.setdefault((codec.api_version.partition("/")[0], codec.kind), []).append(one)
    return {kind: Versions(found) for kind, found in kinds.items()}


def problem_with(wire: Wire, cls: type) -> str | None:
    """Why a whole object does not fit its class, if it does not."""
    try:
        codec_for(cls).decode(msgspec.json.encode(wire))
    except DecodeError as error:
        return str(error)
    path = misfit(body_of(wire), body_schema(cls))
    return None if path is None else f"{path[1:]} is beyond the limits of {cls.__name__}."


def name_of(wire: Wire) -> str:
    metadata = wire.get("metadata") or {}
    key = "/".join(str(metadata[part]) for part in ("namespace", "name") if metadata.get(part))
    return f"{wire.get('kind')} {key}".strip()


def conversion_failure(wire: Wire, api_version: str, problem: str) -> ConversionError:
    source, target = (name.rpartition("/")[2] for name in (wire["apiVersion"], api_version))
    return ConversionError(
        f"{name_of(wire)} cannot be converted from {source} to {target}: {problem.rstrip('.')}."
    )


def _copy(wire: Wire) -> Wire:
    copied: Wire = msgspec.json.decode(msgspec.json.encode(wire))
    return copied
