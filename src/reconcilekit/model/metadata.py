"""The metadata that every object has."""

from datetime import UTC, datetime

import attrs


@attrs.define(kw_only=True)
class OwnerReference:
    """Names an owner. An object is garbage-collected once all its owners are gone."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False


@attrs.define(kw_only=True)
class ObjectMeta:
    """An object's identity, labels and lifecycle. Empty values are left off the wire."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generate_name: str = ""
    generation: int = 0
    labels: dict[str, str] = attrs.Factory(dict)
    annotations: dict[str, str] = attrs.Factory(dict)
    finalizers: list[str] = attrs.Factory(list)
    owner_references: list[OwnerReference] = attrs.Factory(list)
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


def micro_time_now() -> str:
    """The time as a MicroTime. That needs six decimals, which `isoformat` omits if they are 0."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
