"""One change to one object, described apart from sending it."""

import re
from collections.abc import Mapping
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

_METHODS = {"create": "POST", "apply": "PATCH", "patch": "PATCH", "delete": "DELETE"}
# The server reads an apply as YAML, which refuses these characters or takes them for line ends.
_SPECIAL_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


@attrs.define(eq=False)
class Write:
    """A create, apply, patch or delete. The key's name is empty if the server is to generate it."""

    resource: ApiResource
    key: Key
    verb: Literal["create", "apply", "patch", "delete"]
    body: dict[str, Any] | list[Any] = attrs.field(repr=False)
    content_type: str = "application/json"
    subresource: str = ""
    params: Mapping[str, str] = attrs.Factory(dict)
    warnings: list[str] = attrs.Factory(list)
    """What the server warned of. Sending fills it in."""
    operations: list[Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    """A JSON patch to send in place of `body`, a merge patch that cannot say quite the same."""

    def __attrs_post_init__(self) -> None:
        check_storable(self.body)

    def to_status_of(self, resource: ApiResource) -> Self:
        """Points this write at the status subresource, or at the object if the kind has none."""
        self.resource, self.subresource = resource, "status" if resource.has_status else ""
        return self

    def encode(self) -> bytes:
        body = msgspec.json.encode(self.operations or self.body)
        if self.verb != "apply" or (body.isascii() and b"\x7f" not in body):
            return body
        return _SPECIAL_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode()).encode()

    @property
    def method(self) -> str:
        return _METHODS[self.verb]

    @property
    def path(self) -> str:
        if self.verb == "create":
            return self.resource.path(self.key.namespace)
        return self.resource.path(self.key.namespace, self.key.name, self.subresource)
