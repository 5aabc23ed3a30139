"""One way to read and write the three sorts of type: resources, models and untyped kinds."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import attrs
import msgspec

from reconcilekit.model import hints
from reconcilekit.model.builtin import builtin_kind, is_model, is_wholly_typed, model_fields
from reconcilekit.model.decoding import Misfit, Reader, Readers
from reconcilekit.model.defaults import Layouts, StandIns, layouts_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.nesting import CUT_MARK, SURE_DEPTH
from reconcilekit.model.patch import is_same
from reconcilekit.model.resource import Resource, definition_of
from reconcilekit.model.salvage import Salvager
from reconcilekit.model.untyped import Untyped

T = TypeVar("T")


class _Envelope(msgspec.Struct):
    """Lets the parser skip all but the metadata."""

    metadata: Any = None


class _Status(msgspec.Struct):
    status: Any = None


_OBJECT = msgspec.json.Decoder(dict)
_STATUS = msgspec.json.Decoder(_Status)
_FIELDS = msgspec.msgpack.Decoder(dict[str, msgspec.Raw])
_ENVELOPE = msgspec.json.Decoder(_Envelope)
_read_metadata = Readers().reader(ObjectMeta, "metadata")
# Not JSON, in which NaN looks like None.
_fingerprint = msgspec.msgpack.Encoder(enc_hook=functools.partial(to_json, nulls=True)).encode
_UNSET: Any = object()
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
    is_external: bool = False
    may_hold_nulls: bool = attrs.field(init=False)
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
        obj, data = self._decode(body)
        return obj, self._stand_ins(obj, data.get("status"))

    def salvaging(self) -> "Codec[T]":
        """A codec that leaves unset the attributes that do not fit, if the type has attributes."""
        if not (definition := definition_of(self.cls)):
            return self
        read = functools.partial(Salvager(definition.scope).read, self.cls)
        return attrs.evolve(self, read=read, is_plain=False)

    def _stand_ins(self, obj: T, stored: Any) -> StandIns | None:
        return StandIns.find(self._status_layouts, getattr(obj, "status", None), stored)

    def _decode(self, body: bytes) -> tuple[T, dict[str, Any]]:
        if CUT_MARK in body:
            raise DecodeError(f"The object is nested over {SURE_DEPTH} levels deep. Flatten it.")
        data = _parse(_OBJECT, body)
        # The items in a list of a built-in kind lack these.
        data["apiVersion"], data["kind"] = self.api_version, self.kind
        try:
            obj: T = self._read(data)
        except Misfit as misfit:
            raise _decode_error(self.cls.__name__, misfit) from None
        return obj, data

    def encode(self, obj: T) -> dict[str, Any]:
        """JSON data that shares nothing mutable with `obj`.

        It has each null that may be a value. `Shape.without_stray_nulls` tells which of them are.
        """
        header = {"apiVersion": self.api_version, "kind": self.kind}
        document = {**header, **to_json(obj, self.may_hold_nulls), **header}
        if self.may_hold_nulls:
            for name in ("metadata", "spec", "status"):
                if document.get(name, _UNSET) is None:
                    del document[name]
            if "metadata" in document:
                document["metadata"] = to_json(document["metadata"])
        return document

    def fingerprint(self, obj: T) -> bytes | None:
        """Shows whether `obj` has changed, far faster than encoding it.

        `None` unless the type's fields all show in it, and decoding twice gives the same twice.
        """
        try:
            return _fingerprint(obj) if self._is_plain else None
        except (TypeError, ValueError, OverflowError, RecursionError):
            return None  # Encoding it will say what is wrong.

    def differ_in_status_alone(self, one: bytes, other: bytes) -> bool:
        """Of two fingerprints. If so, `status_change` shows all that has changed."""
        if self._read_status is None:
            return False
        return {**_FIELDS.decode(one), "status": 0} == {**_FIELDS.decode(other), "status": 0}

    def status_change(self, body: bytes, obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `encode` gives for `body`'s object and for `obj`, less all but their statuses."""
        stored: Any = _STATUS.decode(body).status
        if stored is None or self._read_status is None:
            before = cast(Any, self.decode(body)).status
        else:
            before = self._read_status(stored)
        return self._with_status(before), self._with_status(obj.status)

    def _with_status(self, status: Any) -> dict[str, Any]:
        return {} if status is None else {"status": to_json(status, self.may_hold_nulls)}

    def refresh(self, obj: T, body: bytes) -> StandIns | None:
        """Updates `obj` in place. References to its metadata, spec and status stay good.

        Returns what `decode_for_editing` gives beside an object.
        """
        new, data = self._decode(body)
        _overwrite(obj, new, depth=1)
        return self._stand_ins(obj, data.get("status"))


def codec_for(cls: type[T]) -> Codec[T]:
    """The codec of a `@resource` class, a kubernetes-asyncio model or an `Untyped` kind."""
    if not isinstance(cls, type):
        raise SetupError(
            f"Expected a class, but got a {type(cls).__name__}. Pass the class itself, "
            "or name a kind with Untyped.of(api_version, kind)."
        )
    if issubclass(cls, Untyped):
        # In `_codecs`, it would keep the class for ever.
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
    return _metadata_from(_parse(_ENVELOPE, body).metadata)


def metadata_of(obj: object) -> ObjectMeta:
    """The metadata of any object: a resource's own, and a copy for the other sorts."""
    metadata = obj.get("metadata") if isinstance(obj, Mapping) else getattr(obj, "metadata", None)
    return metadata if isinstance(metadata, ObjectMeta) else _metadata_from(to_json(metadata))


def _metadata_from(data: Any) -> ObjectMeta:
    try:
        return ObjectMeta() if data is None else _read_metadata(data)
    except Misfit as misfit:
        raise _decode_error("ObjectMeta", misfit.under(".metadata")) from None


def _parse(decoder: "msgspec.json.Decoder[T]", body: bytes) -> T:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise DecodeError("The body is not a JSON object.") from None


def _decode_error(class_name: str, misfit: Misfit) -> DecodeError:
    return DecodeError(
        f"{misfit.path.removeprefix('.') or 'The object'} {misfit.problem}. "
        f"Correct the object, or change {class_name} to accept it."
    )


def _new_codec(cls: type[T]) -> Codec[T]:
    if definition := definition_of(cls):
        scope = definition.scope
        readers, status = Readers(scope), _status_member(cls, scope)
        return Codec(
            cls=cls,
            api_version=f"{definition.group}/{definition.version}",
            kind=definition.kind,
            plural=definition.plural,
            namespaced=definition.namespaced,
            read=readers.reader(cls, cls.__name__),
            is_plain=readers.is_plain,
            is_external=bool(definition.external),
            read_status=Readers(scope).reader(status.hint, status.where) if status else None,
            status_layouts=layouts_of(status.hint, scope) if status else {},
            tracks_generation=_tracks_generation(cls, scope),
        )
    if builtin := builtin_kind(cls):
        return Codec(
            cls=cls,
            **builtin._asdict(),
            read=Readers().reader(cls, cls.__name__),
            tracks_generation=_tracks_generation(cls, hints.Scope()),
        )
    if issubclass(cls, Untyped) and hasattr(cls, "kind"):
        return Codec(cls=cls, api_version=cls.api_version, kind=cls.kind, read=cls)
    raise SetupError(f"{cls.__name__} is not a kind of Kubernetes object. {_advice(cls)}")


def _status_member(cls: type, scope: hints.Scope) -> hints.Member | None:
    for member in hints.members_of(cls, scope):
        if member.name == member.attribute.name == "status":
            return member
    return None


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


def _tracks_generation(cls: type, scope: hints.Scope) -> bool:
    def fields(owner: Any) -> dict[str, Any]:
        if is_model(owner):
            return {field.name: field.hint for field in model_fields(owner)}
        if isinstance(owner, type) and attrs.has(owner):
            return {m.name: hints.unwrap(m.hint)[0] for m in hints.members_of(owner, scope)}
        return {}

    return "observedGeneration" in fields(fields(cls).get("status"))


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
