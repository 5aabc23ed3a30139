"""One change to one object, described apart from sending it."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from reconcilekit.api.discovery import ApiResource
from reconcilekit.model.key import Key

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_METHODS = {"create": "POST", "apply": "PATCH", "patch": "PATCH", "delete": "DELETE"}


@attrs.define(eq=False)
class Write:
    """The key's name is `""` when the server is to generate one."""

    resource: ApiResource
    key: Key
    verb: Literal["create", "apply", "patch", "delete"]
    body: dict[str, Any] | list[Any] = attrs.field(repr=False)
    content_type: str = "application/json"
    subresource: str = ""
    params: Mapping[str, str] = attrs.Factory(dict)

    @property
    def method(self) -> str:
        return _METHODS[self.verb]

    @property
    def path(self) -> str:
        if self.verb == "create":
            return self.resource.path(self.key.namespace)
        return self.resource.path(self.key.namespace, self.key.name, self.subresource)
