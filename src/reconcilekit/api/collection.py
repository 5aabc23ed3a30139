"""The request that deletes a collection, and its reply."""

from typing import NamedTuple

import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.model.errors import SetupError
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector


class Deleted(NamedTuple):
    """An object as it was just before its deletion was asked for."""

    key: Key
    uid: str
    body: msgspec.Raw


class _Metadata(msgspec.Struct):
    """What identifies an object."""

    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Item(msgspec.Struct):
    """Any object, for its metadata."""

    metadata: _Metadata


class _List(msgspec.Struct):
    """A list, whose `items` may be null but not missing."""

    items: list[msgspec.Raw] | None


def scope_of(resource: ApiResource, namespace: str | None, *, default: str) -> Key:
    """A namespace that cannot be honoured is refused, since the deletion would go elsewhere."""
    if not resource.namespaced and namespace:
        raise SetupError(
            f"{resource.kind} is cluster-scoped, so namespace={namespace!r} would not limit what "
            "is deleted. Remove it, and narrow the selector."
        )
    if resource.namespaced and namespace == "":
        raise SetupError(
            f"The server deletes each {resource.kind} collection in one namespace. Name one."
        )
    return Key((namespace or default) if resource.namespaced else "", "")


def query_of(labels: Selector, fields: FieldSelector) -> dict[str, str]:
    given = {"labelSelector": labels, "fieldSelector": fields}
    return {name: str(one) for name, one in given.items() if one}


def deleted_in(reply: bytes) -> list[Deleted] | None:
    """None if the reply does not say, as when an aggregated API answers with a Status."""
    try:
        items = msgspec.json.decode(reply, type=_List).items or []
        named = [(msgspec.json.decode(item, type=_Item).metadata, item) for item in items]
    except msgspec.MsgspecError:
        return None
    return [Deleted(Key(one.namespace, one.name), one.uid, item) for one, item in named]
