"""Objects as plain JSON, for kinds that have no class of their own."""

import functools
import re
import types
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from reconcilekit.model.errors import SetupError


class Untyped(dict[str, Any]):
    """An object as plain JSON. A subclass names a kind:

    `class Thing(Untyped, api_version="example.com/v1", kind="Thing"): ...`
    """

    api_version: ClassVar[str]
    kind: ClassVar[str]
    _codec: ClassVar[Any]

    def __init_subclass__(
        cls, *, api_version: str | None = None, kind: str | None = None, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if api_version is not None or kind is not None:
            cls.api_version, cls.kind = _checked(api_version, kind)

    @staticmethod
    def of(api_version: str, kind: str) -> "type[Untyped]":
        """The class for a kind. The same arguments give the same class."""
        return _class_for(*_checked(api_version, kind))


# Kinds may come from anybody's manifests, so a class lives only while it is in use, or recent.
_classes: WeakValueDictionary[tuple[str, str], type[Untyped]] = WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _class_for(api_version: str, kind: str) -> type[Untyped]:
    options = {"api_version": api_version, "kind": kind}
    new = types.new_class(kind, (Untyped,), options, lambda body: body.update(__module__=__name__))
    return _classes.setdefault((api_version, kind), new)


def _checked(api_version: object, kind: object) -> tuple[str, str]:
    if not isinstance(api_version, str) or not re.fullmatch(
        r"([a-z0-9][-a-z0-9.]*/)?[a-z][-a-z0-9]*", api_version
    ):
        raise SetupError(
            f"{api_version!r} is not an apiVersion. Give one such as 'v1' or 'example.com/v1'."
        )
    if not isinstance(kind, str) or not re.fullmatch(r"[A-Za-z][-A-Za-z0-9]*", kind):
        raise SetupError(f"{kind!r} is not a kind. Give one such as 'ConfigMap'.")
    return api_version, kind
