"""Declares which changes wake a reconciler: watches, and the predicates that filter updates."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import attrs

from reconcilekit.cache.narrowing import Narrowing, checked_transform
from reconcilekit.cache.store import Entry
from reconcilekit.cache.typed import Cache
from reconcilekit.model.codec import Codec, codec_for, decode_metadata, metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.field_selector import FieldSelector, FieldSelectorLike
from reconcilekit.model.key import Key
from reconcilekit.model.metadata import ObjectMeta
from reconcilekit.model.selector import Selector, SelectorLike

Predicate: TypeAlias = Callable[[Any, Any], bool]
When: TypeAlias = Predicate | Sequence[Predicate]


@attrs.frozen(repr=False)
class MetadataChanged:
    """A predicate that can judge cached entries without decoding the objects."""

    _field: str

    def __call__(self, old: Any, new: Any) -> bool:
        return self._differs(metadata_of(old), metadata_of(new))

    def _between(self, old: Entry, new: Entry) -> bool:
        if self._field == "generation":
            # Some kinds have no generation. Dropping all their updates would make us deaf.
            return old.generation != new.generation or not new.generation
        return self._differs(decode_metadata(old.body), decode_metadata(new.body))

    def _differs(self, old: ObjectMeta, new: ObjectMeta) -> bool:
        return bool(getattr(old, self._field) != getattr(new, self._field))

    def __repr__(self) -> str:
        return f"{self._field}_changed"


# Not `Predicate`: in a class body, a type checker would take that for a method.
generation_changed: MetadataChanged = MetadataChanged("generation")
"""For `when`: the spec changed. For a kind that has no generation, every update gets through."""
labels_changed: MetadataChanged = MetadataChanged("labels")
"""For `when`: the labels changed."""
annotations_changed: MetadataChanged = MetadataChanged("annotations")
"""For `when`: the annotations changed."""


def checked_predicates(name: str, when: When) -> tuple[Predicate, ...]:
    predicates = tuple(when) if isinstance(when, list | tuple) else (when,)
    for predicate in predicates:
        check_function(name, predicate, "old", "new")
    return predicates


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuses what is not a synchronous function of these parameters."""
    try:
        inspect.signature(function).bind(*parameters)
        fits = not inspect.iscoroutinefunction(function)
    except TypeError:
        fits = False
    except ValueError:
        fits = True  # Some built-in functions have no signature.
    if not fits:
        raise SetupError(
            f"{name} must be a plain (not async) function of ({', '.join(parameters)}), "
            f"not {function!r}."
        )


T = TypeVar("T")


class Watch(Generic[T]):
    """Wakes the keys that `to(obj, cache)` gives for the old and new state of a changed object.

    For a `BatchReconciler` it may give batch keys too. In `owns`, leave `to` out: a child wakes its
    owner. `selector` is applied by the server. With `metadata_only`, only metadata is fetched and
    kept, and `to` sees nothing else. An `optional` type counts as empty while its CRD is missing.
    In `owns`, `anywhere` allows children outside the owner's namespace, which needs a `finalizer`.
    So does `in_fleet`, which is for children in the members of the fleet, and not at home.

    Three more options save memory. `field_selector` is applied by the server. `transform` takes an
    object's JSON as a dict, and returns what to keep. In `owns`, `children_only` keeps only the
    objects that the reconciled kind controls. `ctx.client` asks the server for what they leave out.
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
        anywhere: bool = False,
        field_selector: FieldSelectorLike = None,
        transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        children_only: bool = False,
        in_fleet: bool = False,
    ) -> None:
        codec = codec_for(cls)
        if to is not None:
            check_function(f"Watch({codec.kind}, to=)", to, "obj", "cache")
        predicates = checked_predicates(f"Watch({codec.kind}, when=)", when)
        if children_only and to is not None:
            raise SetupError(
                f"Watch({codec.kind}) has both `to` and children_only=True, which is only for "
                "`owns`. To watch fewer objects, give a `selector` or a `field_selector`."
            )
        if in_fleet and to is not None:
            raise SetupError(
                f"Watch({codec.kind}) has both `to` and in_fleet=True, which is only for `owns`. "
                "To react to the objects of members, add a reconciler with in_fleet=True."
            )
        narrowing = Narrowing(
            fields=FieldSelector.parse(field_selector),
            transform=checked_transform(f"Watch({codec.kind}, transform=)", transform),
        )
        self._spec = WatchSpec(
            codec,
            to,
            Selector.parse(selector),
            predicates,
            metadata_only,
            optional,
            anywhere,
            narrowing,
            children_only,
            in_fleet,
        )

    def __repr__(self) -> str:
        return f"Watch({self._spec.codec.kind})"


class WatchSpec(NamedTuple):
    """What a `Watch` was given. One without `to` is for children."""

    codec: Codec[Any]
    to: Callable[[Any, Cache], Iterable[Key | str] | None] | None
    selector: Selector
    when: tuple[Predicate, ...]
    metadata_only: bool
    optional: bool
    anywhere: bool
    narrowing: Narrowing
    children_only: bool
    in_fleet: bool

    def narrowing_for(self, group: str, kind: str) -> Narrowing:
        """For a reconciler of that kind."""
        owner = (group, kind) if self.children_only else None
        return attrs.evolve(self.narrowing, children_of=owner)


def watch_spec_of(watch: Watch[Any]) -> WatchSpec:
    return watch._spec  # noqa: SLF001


def lets_through(
    predicate: Predicate, old: Entry, new: Entry, read: Callable[[Entry], Any]
) -> bool:
    """Applies a predicate to cached entries. The built-in ones decode no object."""
    if isinstance(predicate, MetadataChanged):
        return predicate._between(old, new)  # noqa: SLF001
    return predicate(read(old), read(new))
