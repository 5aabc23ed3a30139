"""Declares a custom resource as a class."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar, dataclass_transform

import attrs

from reconcilekit.model.errors import SetupError
from reconcilekit.model.fields import Rule, field, wire_name
from reconcilekit.model.hints import TypeResolver
from reconcilekit.model.metadata import ObjectMeta

T = TypeVar("T")
R = TypeVar("R", bound="Resource")

_LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_DOMAIN = r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)+"


@attrs.frozen
class Column:
    """A column of `kubectl get`. `path` is a JSONPath of wire names, such as `.spec.size`.

    `type` defaults to that of the field. A `priority` above 0 shows only with `-o wide`.
    """

    name: str
    path: str
    type: Literal["string", "integer", "number", "boolean", "date"] | None = attrs.field(
        default=None, kw_only=True
    )
    description: str | None = attrs.field(default=None, kw_only=True)
    priority: int = attrs.field(default=0, kw_only=True)


@attrs.frozen(kw_only=True)
class Scale:
    """The scale subresource, for `kubectl scale` and autoscalers. Each is a path of wire names.

    `selector` leads to a label selector as text, which a HorizontalPodAutoscaler needs.
    """

    spec: str = ".spec.replicas"
    status: str = ".status.replicas"
    selector: str | None = None


@attrs.frozen(kw_only=True)
class Definition:
    """What `@resource` was told about a class."""

    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool
    short_names: tuple[str, ...]
    columns: tuple[Column, ...]
    rules: tuple[Rule, ...]
    resolver: TypeResolver
    external: bool | None
    strict: bool
    scale: Scale | None
    categories: tuple[str, ...]
    selectable_fields: tuple[str, ...]
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    served: bool
    storage: bool
    deprecated: bool | str

    @property
    def crd_name(self) -> str:
        return f"{self.plural}.{self.group}"

    @property
    def is_in_protected_group(self) -> bool:
        """Whether the group is one that Kubernetes keeps for the APIs that it has approved."""
        return f".{self.group}".endswith((".k8s.io", ".kubernetes.io"))


# Type checkers inherit fields only from a base that was itself made by a dataclass transform.
@dataclass_transform(kw_only_default=True, field_specifiers=(attrs.field, field))
def _define(cls: type[T]) -> type[T]:
    return cls if "__attrs_attrs__" in vars(cls) else attrs.define(cls, kw_only=True)


@_define
class Resource:
    """The base of `@resource` classes."""

    metadata: ObjectMeta = attrs.field(factory=ObjectMeta)


@dataclass_transform(kw_only_default=True, field_specifiers=(attrs.field, field))
def resource(
    *,
    group: str,
    version: str,
    kind: str | None = None,
    plural: str | None = None,
    namespaced: bool = True,
    short_names: Sequence[str] = (),
    columns: Sequence[Column] = (),
    rules: Sequence[Rule] = (),
    external: bool | None = None,
    strict: bool = False,
    scale: Scale | None = None,
    categories: Sequence[str] = (),
    selectable_fields: Sequence[str] = (),
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    served: bool = True,
    storage: bool = False,
    deprecated: bool | str = False,
) -> Callable[[type[R]], type[R]]:
    """Makes a subclass of `Resource` a keyword-only attrs class, and names its kind.

    `kind` defaults to the name of the class, and `plural` to its regular English plural.

    `external=True` is for a kind that another project defines: no CRD is ever printed or installed
    for it. `external=False` says that the kind is yours although you do not reconcile it, which
    ends the warning about its CRD.

    With `strict`, embedded built-in models and conditions have Kubernetes' own required fields,
    list types and integer widths, as in controller-gen. `labels` and `annotations` are the CRD's.

    Classes of one kind are the versions of one CRD, if one of them has `storage=True`. Clients of
    a version that is `deprecated` get a warning, which is this text if it is one.
    """

    def decorate(cls: type[R]) -> type[R]:
        if not issubclass(cls, Resource):
            raise SetupError(f"{cls.__name__} has no metadata. Derive it from Resource.")
        lists = {
            "short_names": short_names,
            "categories": categories,
            "selectable_fields": selectable_fields,
        }
        for option, given in lists.items():
            if isinstance(given, str):
                raise SetupError(f"{cls.__name__}: {option}= takes a list: [{given!r}].")
        if not isinstance(scale, Scale | None):
            raise SetupError(f"{cls.__name__}: scale= takes rk.Scale(), not {scale!r}.")
        if not isinstance(external, bool | None):
            raise SetupError(f"{cls.__name__}: external= takes True or False, not {external!r}.")
        definition = Definition(
            group=group,
            version=version,
            kind=kind or cls.__name__,
            plural=plural or plural_of(kind or cls.__name__),
            namespaced=namespaced,
            short_names=tuple(short_names),
            columns=tuple(columns),
            rules=tuple(rules),
            resolver=TypeResolver.of(sys._getframe(1)),
            external=external,
            strict=strict,
            scale=scale,
            categories=tuple(categories),
            selectable_fields=tuple(selectable_fields),
            labels=dict(labels or {}),
            annotations=dict(annotations or {}),
            served=served,
            storage=storage,
            deprecated=deprecated,
        )
        _check_version(cls, definition)
        _check_names(cls, definition)
        cls = _define(cls)
        _check_fields(cls)
        cls.__resource__ = definition  # type: ignore[attr-defined]
        return cls

    return decorate


def definition_of(cls: object) -> Definition | None:
    """The definition of a `@resource` class. Its subclasses do not inherit it."""
    return vars(cls).get("__resource__") if isinstance(cls, type) else None


def require_definition(cls: object) -> Definition:
    if definition := definition_of(cls):
        return definition
    raise SetupError(
        f"{getattr(cls, '__name__', cls)} has no CRD. Only a class decorated with "
        "@resource(group=..., version=...) has one."
    )


def plural_of(kind: str) -> str:
    word = kind.lower()
    if re.search("[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")


def _check_names(cls: type, definition: Definition) -> None:
    checks = [
        ("group", definition.group, _DOMAIN, "a lowercase domain with a dot, like 'example.com'"),
        ("version", definition.version, _LABEL, "a lowercase word, like 'v1' or 'v1alpha1'"),
        ("kind", definition.kind, f"(?ai){_LABEL}", "letters and digits, like 'Widget'"),
        ("plural", definition.plural, _LABEL, "a lowercase word, like 'widgets'"),
        *(("short name", name, _LABEL, "a lowercase word") for name in definition.short_names),
        *(("category", name, _LABEL, "a lowercase word") for name in definition.categories),
    ]
    if definition.external and re.fullmatch("[a-z]*", definition.group):
        del checks[0]  # A built-in group, such as "apps" or the core's "", has no dot.
    for what, value, pattern, advice in checks:
        if not re.fullmatch(pattern, value):
            raise SetupError(f"{cls.__name__}: {value!r} is not a valid {what}. Use {advice}.")


def _check_version(cls: type, definition: Definition) -> None:
    for option, given in {"served": definition.served, "storage": definition.storage}.items():
        if not isinstance(given, bool):
            raise SetupError(f"{cls.__name__}: {option}= takes True or False, not {given!r}.")
    warning = definition.deprecated
    is_line = isinstance(warning, str) and warning.isprintable() and len(warning.encode()) <= 256
    if not (is_line or isinstance(warning, bool)):
        raise SetupError(f"{cls.__name__}: deprecated= takes True, or one line of up to 256 bytes.")


def _check_fields(cls: type) -> None:
    for attribute in attrs.fields(cls):
        name = wire_name(attribute)
        if name in ("apiVersion", "kind"):
            raise SetupError(
                f"{cls.__name__}.{attribute.name} is filled in from @resource. Remove the field."
            )
        if name == "status" and attribute.default is attrs.NOTHING:
            raise SetupError(
                f"{cls.__name__}.{attribute.name} needs a default, because a new object has no "
                "status. Add `= attrs.Factory(YourStatus)`."
            )
