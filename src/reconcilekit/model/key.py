"""The name of an object within its kind."""

from typing import NamedTuple


class Key(NamedTuple):
    """Names one object. The namespace of a cluster-scoped object is `""`."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name
