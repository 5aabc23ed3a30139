"""One change to one object, and what the server left out of it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.model.key import Key
from reconcilekit.model.storable import check_storable

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_METHODS = {
    "create": "POST",
    "apply": "PATCH",
    "patch": "PATCH",
    "replace": "PUT",
    "delete": "DELETE",
}
# The server reads an apply as YAML, which refuses these characters or takes them for line ends.
_SPECIAL_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


@attrs.define(eq=False)
class Write:
    """One request that writes.

    The key has no name if the server is to generate it, or if a collection is deleted.
    """

    resource: ApiResource
    key: Key
    verb: Literal["create", "apply", "patch", "replace", "delete"]
    body: dict[str, Any] | list[Any] = attrs.field(repr=False)
    content_type: str = "application/json"
    subresource: str = ""
    params: Mapping[str, str] = attrs.Factory(dict)
    warnings: list[str] = attrs.Factory(list)
    """What the server warned of. Sending fills it in."""
    operations: list[Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    """A JSON patch to send in place of `body`, a merge patch that cannot say quite the same."""
    dry_run: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_storable(self.body)

    def to_status_of(self, resource: ApiResource) -> Self:
        """Points this write at the status subresource, or at the object if the kind has none."""
        self.resource, self.subresource = resource, "status" if resource.has_status else ""
        return self

    def encode(self) -> bytes:
        if self.dry_run and self.verb == "delete":
            # The server ignores the query of a delete that has a body.
            return msgspec.json.encode(dict(self.body, dryRun=["All"]))
        body = msgspec.json.encode(self.operations or self.body)
        if self.verb != "apply" or (body.isascii() and b"\x7f" not in body):
            return body
        return _SPECIAL_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode()).encode()

    @property
    def method(self) -> str:
        return _METHODS[self.verb]

    @property
    def path(self) -> str:
        if self.verb == "create" and not self.subresource:
            return self.resource.path(self.key.namespace)
        return self.resource.path(self.key.namespace, self.key.name, self.subresource)


_ABSENT: Any = object()


def shows_status(reply: bytes, sent: Any, *, loosely: bool = False) -> bool:
    """Whether the object in `reply` has the status that was sent as a merge patch."""
    return _holds(msgspec.json.decode(reply).get("status"), sent, loosely=loosely)


def _holds(stored: Any, sent: Any, *, loosely: bool = False) -> bool:
    """Whether `stored` shows all of a merge patch. `loosely` allows for the server's defaults."""
    if isinstance(sent, dict):
        fields = stored if isinstance(stored, dict) else {}
        return all(_holds(fields.get(name), one, loosely=loosely) for name, one in sent.items())
    if isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        return all(_holds(*pair, loosely=loosely) for pair in zip(stored, sent, strict=True))
    return bool(stored == sent) or (loosely and sent is None)


def pruned_fields(sent: Any, stored: Any, as_read: Any, warnings: list[str]) -> list[str]:
    """The paths of the status fields that were sent and not stored.

    `as_read` is the stored status as its class reads it. A field that the class fills in with the
    very value that was sent is not lost.
    """

    def walk(path: str, sent: Any, stored: Any, as_read: Any) -> Iterator[str]:
        if isinstance(sent, dict) and (isinstance(stored, dict) or stored is _ABSENT):
            for name, value in sent.items():
                yield from walk(f"{path}.{name}", value, _at(stored, name), _at(as_read, name))
        elif isinstance(sent, list) and isinstance(stored, list):
            for index, item in enumerate(sent):
                yield from walk(f"{path}[{index}]", item, _at(stored, index), _at(as_read, index))
        elif stored is _ABSENT and sent is not None and sent != as_read:
            # Built-in kinds leave out empty values and may reorder lists, so there we need a
            # warning to be sure.
            is_plain = bool(sent) and "[" not in path
            if is_plain or any(f"{path}.".startswith(f"{field}.") for field in unknown):
                yield path

    unknown = [text.removeprefix("unknown field ").strip('"') for text in warnings]
    return list(walk("status", sent, _ABSENT if stored is None else stored, as_read))


def _at(container: Any, step: Any) -> Any:
    try:
        return container[step]
    except (LookupError, TypeError):
        return _ABSENT
