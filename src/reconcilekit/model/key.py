"""The name of an object within its kind."""

from typing import NamedTuple

from reconcilekit.model.codec import metadata_of


class Key(NamedTuple):
    """Names one object. The namespace of a cluster-scoped object is `""`."""

    namespace: str
    name: str

    @classmethod
    def of(cls, obj: object, /) -> "Key":
        """The key of a resource, a kubernetes-asyncio model or an untyped object."""
        metadata = metadata_of(obj)
        return cls(metadata.namespace, metadata.name)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name
