"""Declares that changes to one type concern the objects of another."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from reconcilekit.cache.reader import Cache
from reconcilekit.model.codec import codec_for
from reconcilekit.model.key import Key
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.runtime.authoring.predicates import When, check_function, checked_predicates

T = TypeVar("T")


class Watch(Generic[T]):
    """Wakes the keys that `to(obj, cache)` gives for the old and new state of a changed object.

    For a `BatchReconciler` it may give batch keys too. In `owns`, leave `to` out: a child wakes its
    owner. `selector` is applied by the server. With `metadata_only`, only metadata is fetched and
    kept, and `to` sees nothing else. An `optional` type counts as empty while its CRD is missing.
    """

    def __init__(
        self,
        cls: type[T],
        /,
        *,
        to: Callable[[T, Cache], Iterable[Key | str] | None] | None = None,
        selector: SelectorLike = None,
        when: When = (),
        metadata_only: bool = False,
        optional: bool = False,
    ) -> None:
        self._codec = codec_for(cls)
        if to is not None:
            check_function(f"Watch({self._codec.kind}, to=)", to, "obj", "cache")
        self._to = to
        self._selector = Selector.parse(selector)
        self._when = checked_predicates(f"Watch({self._codec.kind}, when=)", when)
        self._metadata_only = metadata_only
        self._optional = optional

    def __repr__(self) -> str:
        return f"Watch({self._codec.kind})"
