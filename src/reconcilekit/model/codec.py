"""One way to read and write the three sorts of type: resources, models and untyped kinds."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import attrs
import msgspec

from reconcilekit.model import hints
from reconcilekit.model.builtin import builtin_kind, is_model, model_fields
from reconcilekit.model.decoding import Misfit, Reader, Readers
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import DecodeError, SetupError
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.nesting import CUT_MARK, SURE_DEPTH
from reconcilekit.model.resource import Resource, definition_of
from reconcilekit.model.untyped import Untyped

T = TypeVar("T")


class _Envelope(msgspec.Struct):
    """Lets the parser skip all but the metadata."""

    metadata: Any = None


class _Status(msgspec.Struct):
    status: Any = None


_OBJECT = msgspec.json.Decoder(dict)
_STATUS = msgspec.json.Decoder(_Status)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENVELOPE = msgspec.json.Decoder(_Envelope)
_read_metadata = Readers().reader(ObjectMeta, "metadata")
_fingerprint = msgspec.json.Encoder(enc_hook=to_json).encode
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
    _read: Reader = attrs.field(repr=False)
    _is_plain: bool = False
    _read_status: Reader | None = attrs.field(default=None, repr=False)

    def decode(self, body: bytes) -> T:
        """A new object. Raises `DecodeError` if `body` does not fit the class."""
        if CUT_MARK in body:
            raise DecodeError(f"The object is nested over {SURE_DEPTH} levels deep. Flatten it.")
        data = _parse(_OBJECT, body)
        # The items in a list of a built-in kind lack these.
        data["apiVersion"], data["kind"] = self.api_version, self.kind
        try:
            obj: T = self._read(data)
        except Misfit as misfit:
            raise _decode_error(self.cls.__name__, misfit) from None
        return obj

    def encode(self, obj: T) -> dict[str, Any]:
        """JSON data that shares nothing mutable with `obj`."""
        header = {"apiVersion": self.api_version, "kind": self.kind}
        return {**header, **to_json(obj), **header}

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
        return to_json({"status": before}), to_json({"status": obj.status})

    def refresh(self, obj: T, body: bytes) -> None:
        """Updates `obj` in place. References to its metadata, spec and status stay good."""
        _overwrite(obj, self.decode(body), depth=1)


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
        readers = Readers(definition.scope)
        return Codec(
            cls=cls,
            api_version=f"{definition.group}/{definition.version}",
            kind=definition.kind,
            plural=definition.plural,
            namespaced=definition.namespaced,
            read=readers.reader(cls, cls.__name__),
            is_plain=readers.is_plain,
            read_status=_status_reader(cls, definition.scope),
            tracks_generation=_tracks_generation(cls, definition.scope),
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


def _status_reader(cls: type, scope: hints.Scope) -> Reader | None:
    for member in hints.members_of(cls, scope):
        if member.name == member.attribute.name == "status":
            return Readers(scope).reader(member.hint, member.where)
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


def _overwrite(old: Any, new: Any, *, depth: int) -> Any:
    """Gives `old` the content of `new` if it can. Returns the one of them to keep."""

    def kept(old_part: Any, new_part: Any) -> Any:
        if depth and type(old_part) is type(new_part):
            return _overwrite(old_part, new_part, depth=depth - 1)
        return old_part if old_part == new_part else new_part

    if isinstance(old, dict) or is_model(type(old)):
        state, fresh = (old, new) if isinstance(old, dict) else (vars(old), vars(new))
        parts = {name: kept(state.get(name), part) for name, part in fresh.items()}
        state.clear()
        state.update(parts)
    elif attrs.has(type(old)):
        try:
            for name in (a.name for a in attrs.fields(type(old)) if a.init):
                setattr(old, name, kept(getattr(old, name), getattr(new, name)))
        except attrs.exceptions.FrozenError:
            return new
    else:
        return new
    return old
