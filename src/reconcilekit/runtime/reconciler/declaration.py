"""Reads and checks what a reconciler declares, before anything is started."""

import inspect
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from reconcilekit.cache.index import Index, codec_of_index, is_of_kind
from reconcilekit.model.builtin import builtin_scopes
from reconcilekit.model.checks import not_negative, optional, whole
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import LABEL_KEY
from reconcilekit.runtime.reconciler.base import BaseReconciler, BatchReconciler, Reconciler
from reconcilekit.runtime.reconciler.permissions import Grant, Permission, grant_of
from reconcilekit.runtime.reconciler.spelling import warn_of_misspellings
from reconcilekit.runtime.reconciler.watch import (
    Predicate,
    Watch,
    WatchSpec,
    check_function,
    checked_predicates,
    watch_spec_of,
)
from reconcilekit.telemetry.logs import get_logger


@attrs.frozen(kw_only=True)
class Declaration:
    """What a reconciler declares, read and checked once."""

    name: str
    codec: Codec[Any]
    when: tuple[Predicate, ...]
    watches: tuple[WatchSpec, ...]
    """Children too: those have no `to`."""
    indexes: tuple[Index[Any], ...]
    finalizer: str | None
    takes_over: frozenset[str]
    prunes: frozenset[tuple[str, str]]
    """The apiVersion and kind of each."""
    permissions: tuple[Grant, ...]
    fleet_children: tuple[WatchSpec, ...] = ()
    """The types that it owns in the members of the fleet. They are not in `watches`."""
    in_fleet: bool = False
    """Whether it runs on the objects of the members, and not on those at home."""

    def codecs(self) -> list[Codec[Any]]:
        return [self.codec, *(watch.codec for watch in self.watches)]

    def may_delete(self, watch: WatchSpec) -> bool:
        """Whether these children may be pruned, or have to be deleted with their owner."""
        is_pruned = (watch.codec.api_version, watch.codec.kind) in self.prunes
        return watch.to is None and (is_pruned or watch.anywhere or watch.in_fleet)

    def required_codecs(self) -> list[Codec[Any]]:
        """Those that the home cluster must serve."""
        required = [self.codec, *(watch.codec for watch in self.watches if not watch.optional)]
        return [] if self.in_fleet else required

    def named_codecs(self) -> list[Codec[Any]]:
        """With those of its children in the fleet, and those only named in `permissions`."""
        permitted = (one.codec for one in self.permissions if one.codec)
        return [*self.codecs(), *(one.codec for one in self.fleet_children), *permitted]


def declaration_of(reconciler: object, *, in_fleet: bool = False) -> Declaration:
    if isinstance(reconciler, type):
        raise SetupError(f"Pass an instance, not the class: manager.add({reconciler.__name__}()).")
    if not isinstance(reconciler, Reconciler | BatchReconciler):
        raise SetupError(f"{type(reconciler).__name__} must subclass rk.Reconciler[YourType].")
    title = type(reconciler).__name__
    warn_of_misspellings(reconciler)
    codec = codec_for(_reconciled_type(reconciler))
    if isinstance(reconciler, BatchReconciler):
        _check_batch_methods(reconciler, title)
    else:
        _check_methods(reconciler, title)
    _check_lifespan(reconciler, title)
    if not inspect.iscoroutinefunction(reconciler.released):
        raise SetupError(f"{title}.released is not async. Write: async def released(self, keys)")
    watches = *_children(reconciler, title), *_watches(reconciler, title)
    declaration = Declaration(
        name=reconciler.name or codec.kind.lower(),
        codec=codec,
        # Read statically, or a function assigned in the class body would come back as a method.
        when=checked_predicates(f"{title}.when", _unbound(reconciler, "when")),
        watches=tuple(one for one in watches if not one.in_fleet),
        fleet_children=tuple(one for one in watches if one.in_fleet),
        in_fleet=in_fleet,
        indexes=tuple(_items(reconciler.indexes, f"{title}.indexes", Index)),
        finalizer=reconciler.finalizer,
        prunes=frozenset(
            (one.api_version, one.kind)
            for one in map(codec_for, _items_if_meant(reconciler, "prunes", type))
        ),
        takes_over=frozenset(_items_if_meant(reconciler, "takes_over", str)),
        permissions=tuple(
            map(grant_of, _items(reconciler.permissions, f"{title}.permissions", Permission))
        ),
    )
    _check_fleet(reconciler, declaration, title)
    _check_children(reconciler, declaration, title)
    _check_names(declaration, title)
    _check_indexes(declaration, title)
    return declaration


def overrides(reconciler: object, base: type, method: str) -> bool:
    return _unbound(reconciler, method) is not getattr(base, method)


def _unbound(reconciler: object, name: str) -> Any:
    value = inspect.getattr_static(reconciler, name)
    return value if inspect.isfunction(value) else getattr(reconciler, name)


def _reconciled_type(reconciler: BaseReconciler[Any]) -> type[Any]:
    cls = type(reconciler)
    # A generic subclass can be given its type as it is made: Copier[V1Secret]().
    found = type_argument(getattr(reconciler, "__orig_class__", cls), BaseReconciler)
    if not isinstance(found, type):
        raise SetupError(
            f"{cls.__name__} does not say what it reconciles. "
            f"Write: class {cls.__name__}(rk.Reconciler[YourType])."
        )
    return found


def type_argument(alias: Any, generic: type) -> Any:
    """What `alias` gives, through any generic bases, as the argument of `generic`."""
    cls = typing.get_origin(alias) or alias
    if cls is generic:
        return next(iter(typing.get_args(alias)), None)
    given = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(alias), strict=False))
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = typing.get_origin(base) or base
        inherits = isinstance(origin, type) and issubclass(origin, generic)
        if inherits and (found := type_argument(base, generic)):
            return given.get(found, found)
    return None


def _check_batch_methods(reconciler: BatchReconciler[Any], title: str) -> None:
    _check_async(reconciler, BatchReconciler, "reconcile_batch", "batch", required=True)
    if not overrides(reconciler, BatchReconciler, "batch_key"):
        raise SetupError(f"{title} has no batch_key method. Add: def batch_key(self, obj)")
    check_function(f"{title}.batch_key", reconciler.batch_key, "obj")
    optional(whole(1))(f"{title}.batch_limit", reconciler.batch_limit)
    not_negative(f"{title}.batch_window", reconciler.batch_window)
    for method in ("finalize", "deleted"):
        if hasattr(reconciler, method):
            raise SetupError(f"{title}.{method} would never be called. Handle `batch.removed`.")


def _check_methods(reconciler: Reconciler[Any], title: str) -> None:
    _check_async(reconciler, Reconciler, "reconcile", "obj", required=True)
    _check_async(reconciler, Reconciler, "finalize", "obj")
    _check_async(reconciler, Reconciler, "deleted", "key")


def _check_fleet(
    reconciler: Reconciler[Any] | BatchReconciler[Any], declaration: Declaration, title: str
) -> None:
    is_batch = isinstance(reconciler, BatchReconciler)
    if declaration.fleet_children and (is_batch or declaration.in_fleet):
        raise SetupError(
            f"{title}: rk.Watch(in_fleet=True) is only for an rk.Reconciler of objects at home. "
            "With manager.add(in_fleet=True), plain `owns` means children in the same member."
        )
    base = BatchReconciler if is_batch else Reconciler
    if declaration.in_fleet and overrides(reconciler, base, "released"):
        try:
            inspect.signature(reconciler.released).bind("keys", cluster="")
        except TypeError:
            raise SetupError(
                f"{title}.released must tell the members of the fleet apart. "
                'Write: async def released(self, keys, cluster="")'
            ) from None


def _check_children(reconciler: BaseReconciler[Any], declaration: Declaration, title: str) -> None:
    watches = *declaration.watches, *declaration.fleet_children
    owned = {(one.codec.api_version, one.codec.kind) for one in watches if not one.to}
    for _, kind in sorted(declaration.prunes - owned):
        raise SetupError(f"{title}.prunes has {kind}, which it does not own. Add it to `owns` too.")
    anywhere = [watch for watch in watches if watch.anywhere or watch.in_fleet]
    if any(watch.to for watch in anywhere) or (
        anywhere and isinstance(reconciler, BatchReconciler)
    ):
        raise SetupError(f"{title}: anywhere=True is only for the `owns` of an rk.Reconciler.")
    if anywhere and not declaration.finalizer:
        where = "in the fleet" if anywhere[0].in_fleet else "anywhere"
        raise SetupError(
            f"{title} owns {anywhere[0].codec.kind} {where}, and Kubernetes cannot delete such "
            'children with their owner. Add `finalizer = "example.com/cleanup"`, so that we can.'
        )
    if (
        isinstance(reconciler, Reconciler)
        and not anywhere
        and bool(declaration.finalizer) != overrides(reconciler, Reconciler, "finalize")
    ):
        raise SetupError(
            f'{title} needs both or neither of `finalizer = "example.com/cleanup"` and '
            "`async def finalize(self, obj, ctx)`."
        )


def _check_lifespan(reconciler: BaseReconciler[Any], title: str) -> None:
    lifespan = reconciler.lifespan
    if inspect.iscoroutinefunction(lifespan) or inspect.isasyncgenfunction(lifespan):
        raise SetupError(
            f"{title}.lifespan must give an async context manager. "
            "Decorate it with @contextlib.asynccontextmanager, and `yield` once."
        )


def _check_async(
    reconciler: object, base: type, method: str, subject: str, *, required: bool = False
) -> None:
    title, wanted = type(reconciler).__name__, f"async def {method}(self, {subject}, ctx)"
    if not overrides(reconciler, base, method):
        if required:
            raise SetupError(f"{title} has no {method} method. Add: {wanted}")
        return
    function = getattr(reconciler, method)
    if not inspect.iscoroutinefunction(function):
        raise SetupError(
            f"{title}.{method} is not async. Write `{wanted}`, "
            "and call blocking code with `await ctx.run_blocking(fn, ...)`."
        )
    try:
        inspect.signature(function).bind(subject, "ctx")
    except TypeError:
        raise SetupError(f"{title}.{method} has the wrong parameters. Write: {wanted}") from None


def _items(value: Any, name: str, *kinds: type) -> Iterator[Any]:
    if not isinstance(value, list | tuple):
        raise SetupError(f"{name} must be a tuple. One item needs its comma: (item,).")
    for item in value:
        if not isinstance(item, kinds):
            raise SetupError(f"{name} holds {item!r}. It takes rk.{kinds[0].__name__}(...).")
        yield item


def _items_if_meant(reconciler: object, name: str, kind: type) -> Sequence[Any]:
    """For a name that a subclass may have used for something else, before it had a meaning here."""
    value = getattr(reconciler, name, None)
    if isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value):
        return value
    get_logger().warning(
        f"{type(reconciler).__name__}.{name} is ignored",
        hint=f"It takes a tuple of {kind.__name__}. One item needs its comma: (item,).",
    )
    return ()


def _children(reconciler: BaseReconciler[Any], title: str) -> Iterator[WatchSpec]:
    for item in _items(reconciler.owns, f"{title}.owns", Watch, type):
        watch = item if isinstance(item, Watch) else Watch(item)
        if watch_spec_of(watch).to is not None:
            raise SetupError(f"{title}.owns: {watch!r} has a `to`. Move it to `watches`.")
        yield watch_spec_of(watch)


def _watches(reconciler: BaseReconciler[Any], title: str) -> Iterator[WatchSpec]:
    for watch in _items(reconciler.watches, f"{title}.watches", Watch):
        if watch_spec_of(watch).to is None:
            raise SetupError(
                f"{title}.watches: {watch!r} needs `to=`, a function (obj, cache) that gives the "
                "keys to wake. If these are its children, move it to `owns`."
            )
        yield watch_spec_of(watch)


def _check_names(declaration: Declaration, title: str) -> None:
    if not _is_name(declaration.name, with_domain=False):
        raise SetupError(
            f"{title}.name is {declaration.name!r}. Use up to 63 letters, digits, '-', '_' and '.'."
        )
    finalizer = declaration.finalizer
    # For a custom kind the server only warns of a bare name, and a predecessor may have used one.
    is_builtin = builtin_scopes(declaration.codec.api_version.rpartition("/")[0])
    may_be_bare = not is_builtin and finalizer not in ("orphan", "foregroundDeletion")
    is_valid = _is_name(finalizer, with_domain=True) or (
        may_be_bare and _is_name(finalizer, with_domain=False)
    )
    if finalizer is not None and not is_valid:
        raise SetupError(
            f"{title}.finalizer is {finalizer!r}. Use a domain and a name: 'example.com/cleanup'."
        )


def _is_name(text: object, *, with_domain: bool) -> bool:
    return (
        isinstance(text, str) and bool(LABEL_KEY.fullmatch(text)) and ("/" in text) == with_domain
    )


def _check_indexes(declaration: Declaration, title: str) -> None:
    for index in declaration.indexes:
        if not any(is_of_kind(index, one.api_version, one.kind) for one in declaration.codecs()):
            raise SetupError(
                f"{title}.indexes has {index!r}, but {codec_of_index(index).kind} is not cached. "
                "Add it to `owns` or `watches`."
            )
