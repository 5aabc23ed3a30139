"""Converts between JSON and objects: resources, kubernetes-asyncio models and untyped kinds."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import attrs
import msgspec

from reconcilekit.model import hints
from reconcilekit.model.builtin import builtin_kind, is_model, is_wholly_typed, schema_hints
from reconcilekit.model.decoding import FieldError, Reader, ReaderBuilder
from reconcilekit.model.defaults import Layouts, StandIns, layouts_of
from reconcilekit.model.encoding import extra_of, to_json
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.nesting import CUT_MARK, SAFE_DEPTH
from reconcilekit.model.patch import is_same
from reconcilekit.model.resource import Resource, definition_of
from reconcilekit.model.untyped import Untyped

T = TypeVar("T")


def _decoder_of_field(name: str) -> "msgspec.json.Decoder[Any]":
    """Parses one top-level field, and skips the rest of the object."""
    return msgspec.json.Decoder(msgspec.defstruct(name, [(name, Any, None)]))


_OBJECT = msgspec.json.Decoder(dict)
_STATUS = _decoder_of_field("status")
_FIELDS = msgspec.msgpack.Decoder(dict[str, msgspec.Raw])
_METADATA = _decoder_of_field("metadata")
_read_metadata = ReaderBuilder().reader(ObjectMeta, "metadata")
# Not JSON, in which NaN looks like None.
_fingerprint = msgspec.msgpack.Encoder(enc_hook=functools.partial(to_json, nulls=True)).encode
_UNSET: Any = object()
UNCONVERTIBLE = "\0unconvertible"
"""The field in which a cache says why it holds only the metadata of an object."""
_codecs: dict[type, "Codec[Any]"] = {}


@attrs.frozen(kw_only=True, eq=False)
class Codec(Generic[T]):
    """Reads and writes one type. Only discovery knows an untyped kind's plural and scope."""

    cls: type[T]
    api_version: str
    kind: str
    plural: str | None = None
    namespaced: bool | None = None
    tracks_generation: bool = False
    """Whether its status has `observedGeneration`."""
    is_external: bool = False
    may_hold_nulls: bool = attrs.field(init=False)
    """False for the built-in kinds that have no free-form part."""
    _read: Reader = attrs.field(repr=False)
    _status_layouts: Layouts = attrs.field(factory=dict, repr=False)
    _is_plain: bool = False
    _read_status: Reader | None = attrs.field(default=None, repr=False)

    @may_hold_nulls.default
    def _has_free_form_parts(self) -> bool:
        return not is_wholly_typed(self.api_version, self.kind)

    def decode(self, body: bytes) -> T:
        """A new object. Raises `DecodeError` if `body` does not fit the class."""
        return self._decode(body)[0]

    def decode_for_editing(self, body: bytes) -> tuple[T, StandIns | None]:
        """A new object, and the defaults in its status that stand in for missing fields."""
        obj, stored = self._decode(body)
        return obj, StandIns.find(self._status_layouts, getattr(obj, "status", None), stored)

    def salvaging(self) -> "Codec[T]":
        """A codec that leaves unset the attributes that do not fit, if the type has attributes."""
        if not (definition := definition_of(self.cls)):
            return self
        readers = ReaderBuilder(definition.resolver, verbatim=self.is_external)
        read = functools.partial(readers.salvage, self.cls)
        return attrs.evolve(self, read=read, is_plain=False)

    def _decode(self, body: bytes) -> tuple[T, Any]:
        """The object, and its status as JSON data."""
        if CUT_MARK in body:
            raise DecodeError(f"The object is nested over {SAFE_DEPTH} levels deep. Flatten it.")
        data = _parse(_OBJECT, body)
        if UNCONVERTIBLE in data:
            raise DecodeError(data[UNCONVERTIBLE])
        return self.read(data), data.get("status")

    def read(self, data: dict[str, Any]) -> T:
        """Like `decode`, for JSON data that the new object may keep."""
        # The items in a list of a built-in kind lack these.
        data["apiVersion"], data["kind"] = self.api_version, self.kind
        try:
            obj: T = self._read(data)
        except FieldError as error:
            raise decode_error(self.cls.__name__, error) from None
        return obj

    def encode(self, obj: T) -> dict[str, Any]:
        """JSON data that shares nothing mutable with `obj`.

        It has each null that may be a value. `Shape.without_stray_nulls` tells which of them are.
        """
        header = {"apiVersion": self.api_version, "kind": self.kind}
        document = {**header, **to_json(obj, self.may_hold_nulls), **header}
        if self.may_hold_nulls:
            for name in ("metadata", "spec", "status"):
                if document.get(name, _UNSET) is None and name not in extra_of(obj):
                    del document[name]
            if "metadata" in document:
                document["metadata"] = to_json(document["metadata"])
        return document

    def fingerprint(self, obj: T) -> bytes | None:
        """Bytes that change when `obj` does, and are far faster to make than its JSON.

        `None` for a type with private fields, converters or hooks, whose changes they could miss.
        """
        try:
            return _fingerprint(obj) if self._is_plain else None
        except (TypeError, ValueError, OverflowError, RecursionError):
            return None  # Encoding it will say what is wrong.

    def differ_in_status_alone(self, one: bytes, other: bytes) -> bool:
        """Whether two fingerprints differ only in status, so that `status_change` shows it all."""
        if self._read_status is None:
            return False
        return {**_FIELDS.decode(one), "status": 0} == {**_FIELDS.decode(other), "status": 0}

    def status_change(self, body: bytes, obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The status in `body` and that of `obj`, each encoded as `{"status": ...}` or `{}`."""
        stored: Any = _STATUS.decode(body).status
        if stored is None or self._read_status is None:
            before = cast(Any, self.decode(body)).status
        else:
            before = self._read_status(stored)
        old, new = to_json([before, obj.status], self.may_hold_nulls)
        return {} if old is None else {"status": old}, {} if new is None else {"status": new}

    def refresh(self, obj: T, body: bytes) -> StandIns | None:
        """Updates `obj` in place. References to its metadata, spec and status stay good.

        Returns what `decode_for_editing` gives beside an object.
        """
        new, stored = self._decode(body)
        _overwrite(obj, new, depth=1)
        return StandIns.find(self._status_layouts, getattr(obj, "status", None), stored)


def codec_for(cls: type[T]) -> Codec[T]:
    """The codec of a `@resource` class, a kubernetes-asyncio model or an `Untyped` kind."""
    if not isinstance(cls, type):
        raise SetupError(
            f"Expected a class, but got a {type(cls).__name__}. Pass the class itself, "
            "or name a kind with Untyped.of(api_version, kind)."
        )
    if issubclass(cls, Untyped):
        # Kept on the class, because `_codecs` would keep the class alive for ever.
        if "_codec" not in vars(cls):
            cls._codec = _new_codec(cls)
        return cast(Codec[T], cls._codec)
    if cls not in _codecs:
        _codecs[cls] = _new_codec(cls)
    return _codecs[cls]


def codec_of(obj: T) -> Codec[T]:
    """The codec for an object, which may be a plain dict with apiVersion and kind."""
    cls: Any = type(obj)
    if isinstance(obj, type):
        raise SetupError(f"Expected an object, but got the class {obj.__name__}. Make one first.")
    if isinstance(obj, dict) and not hasattr(cls, "api_version"):
        if not obj.get("apiVersion") or not obj.get("kind"):
            raise SetupError("An object given as a dict needs 'apiVersion' and 'kind'. Add them.")
        cls = Untyped.of(obj["apiVersion"], obj["kind"])
    return codec_for(cls)


def decode_metadata(body: bytes) -> ObjectMeta:
    """The metadata in a whole object's JSON."""
    return _metadata_from(_parse(_METADATA, body).metadata)


def metadata_of(obj: object) -> ObjectMeta:
    """The metadata of any object: a resource's own, and a copy for the other sorts."""
    metadata = obj.get("metadata") if isinstance(obj, Mapping) else getattr(obj, "metadata", None)
    return metadata if isinstance(metadata, ObjectMeta) else _metadata_from(to_json(metadata))


def _metadata_from(data: Any) -> ObjectMeta:
    try:
        return ObjectMeta() if data is None else _read_metadata(data)
    except FieldError as error:
        raise decode_error("ObjectMeta", error.under(".metadata")) from None


def _parse(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise DecodeError("The body is not a JSON object.") from None


def decode_error(class_name: str, error: FieldError) -> DecodeError:
    return DecodeError(
        f"{error.path.removeprefix('.') or 'The object'} {error.problem}. "
        f"Correct the object, or change {class_name} to accept it."
    )


def _new_codec(cls: type[T]) -> Codec[T]:
    if definition := definition_of(cls):
        resolver = definition.resolver
        readers = ReaderBuilder(resolver, verbatim=bool(definition.external))
        fields = hints.wire_fields(cls, resolver)
        status = next((f for f in fields if f.name == f.attribute.name == "status"), None)
        return Codec(
            cls=cls,
            api_version=f"{definition.group}/{definition.version}".removeprefix("/"),
            kind=definition.kind,
            plural=definition.plural,
            namespaced=definition.namespaced,
            read=readers.reader(cls, cls.__name__),
            is_plain=readers.is_plain,
            is_external=bool(definition.external),
            read_status=readers.reader(status.hint, status.where) if status else None,
            status_layouts=layouts_of(status.hint, resolver) if status else {},
            tracks_generation=_tracks_generation(cls, resolver),
        )
    if builtin := builtin_kind(cls):
        return Codec(
            cls=cls,
            **builtin._asdict(),
            read=ReaderBuilder().reader(cls, cls.__name__),
            tracks_generation=_tracks_generation(cls, hints.TypeResolver()),
        )
    if issubclass(cls, Untyped) and hasattr(cls, "kind"):
        return Codec(cls=cls, api_version=cls.api_version, kind=cls.kind, read=cls)
    raise SetupError(f"{cls.__name__} is not a kind of Kubernetes object. {_advice(cls)}")


def _advice(cls: type) -> str:
    if issubclass(cls, Resource):
        return "Decorate it with @resource(group=..., version=...)."
    if is_model(cls):
        return (
            "Use the model of a whole object, such as V1Deployment, "
            "or name the kind with Untyped.of(api_version, kind)."
        )
    return (
        "Use a @resource class, a kubernetes-asyncio model such as V1ConfigMap, "
        "or Untyped.of(api_version, kind)."
    )


def _field_types(owner: Any, resolver: hints.TypeResolver) -> dict[str, Any]:
    if is_model(owner):
        return schema_hints(owner)
    fields = hints.wire_fields(owner, resolver) if hints.is_attrs_class(owner) else ()
    return {field.name: hints.unwrap(field.hint)[0] for field in fields}


def _tracks_generation(cls: type, resolver: hints.TypeResolver) -> bool:
    return "observedGeneration" in _field_types(_field_types(cls, resolver).get("status"), resolver)


def _is_equal(one: Any, other: Any) -> bool:
    """Unlike `==`, tells True from 1. Salvaged objects, which lack attributes, are never equal."""
    with contextlib.suppress(AttributeError):
        return one is other or (one == other and is_same(*to_json([one, other], nulls=True)))
    return False


def _overwrite(old: Any, new: Any, *, depth: int) -> Any:
    """Gives `old` the content of `new` if it can. Returns the one of them to keep."""

    def kept(old_part: Any, new_part: Any) -> Any:
        if depth and type(old_part) is type(new_part):
            return _overwrite(old_part, new_part, depth=depth - 1)
        return old_part if _is_equal(old_part, new_part) else new_part

    if isinstance(old, dict) or is_model(type(old)):
        state, fresh = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
        parts = {name: kept(state.get(name), part) for name, part in fresh.items()}
        state.clear()
        state.update(parts)
    elif attrs.has(type(old)):
        try:
            for name in (a.name for a in attrs.fields(type(old)) if a.init):
                if (part := getattr(new, name, _UNSET)) is not _UNSET:
                    setattr(old, name, kept(getattr(old, name, _UNSET), part))
        except attrs.exceptions.FrozenError:
            return new
    else:
        return new
    return old
