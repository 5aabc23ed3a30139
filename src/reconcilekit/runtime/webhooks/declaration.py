"""Reads and checks what a webhook declares, before anything is started."""

import inspect
import re
from typing import Any

import attrs

from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector
from reconcilekit.model.versions import Versions
from reconcilekit.runtime.reconciler.declaration import overrides, type_argument
from reconcilekit.runtime.reconciler.permissions import Grant, Permission, grant_of
from reconcilekit.runtime.reconciler.spelling import warn_of_misspellings
from reconcilekit.runtime.webhooks.base import Webhook
from reconcilekit.runtime.webhooks.spelling import OF_WEBHOOKS

OPERATIONS = ("CREATE", "UPDATE", "DELETE")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,52}[a-z0-9])?")


@attrs.frozen(kw_only=True)
class WebhookDeclaration:
    """What a webhook declares, read and checked once."""

    webhook: Webhook[Any]
    name: str
    codec: Codec[Any]
    mutate_operations: tuple[str, ...]
    validate_operations: tuple[str, ...]
    """A mutator has these too: its validator refuses what did not fit, and so was not mutated."""
    calls_validate: bool
    """Whether the user wrote a `validate`."""
    object_selector: Selector
    namespace_selector: Selector
    failure_policy: str
    timeout: int
    side_effects: str
    """`None` or `NoneOnDryRun`."""
    cached: tuple[Codec[Any], ...]
    """These need get, list and watch."""
    permissions: tuple[Grant, ...]
    versions: Versions | None = None
    """If given, it takes reviews in each of these, and converts them itself."""

    @property
    def api_versions(self) -> list[str]:
        return sorted(self.versions.classes) if self.versions else [self.codec.api_version]

    @property
    def has_mutate(self) -> bool:
        return bool(self.mutate_operations)

    @property
    def mutate_path(self) -> str:
        return f"/mutate-{self.name}"

    @property
    def validate_path(self) -> str:
        return f"/validate-{self.name}"

    @property
    def unmutated_mark(self) -> str:
        """The annotation by which the mutator tells the validator to refuse an object."""
        return f"unmutated.reconcilekit/{self.name}"

    @property
    def validate_condition(self) -> str | None:
        """A match condition that spares a webhook without `validate` the second call."""
        if self.calls_validate:
            return None
        annotations = "object.metadata.annotations"
        return f"has({annotations}) && '{self.unmutated_mark}' in {annotations}"

    def named_codecs(self) -> list[Codec[Any]]:
        return [self.codec, *self.cached, *(one.codec for one in self.permissions if one.codec)]


def webhook_declaration_of(webhook: object) -> WebhookDeclaration:
    if isinstance(webhook, type):
        raise SetupError(f"Pass an instance, not the class: add_webhook({webhook.__name__}()).")
    title = type(webhook).__name__
    reviewed = type_argument(getattr(webhook, "__orig_class__", type(webhook)), Webhook)
    if not (isinstance(webhook, Webhook) and isinstance(reviewed, type)):
        raise SetupError(f"{title} does not say what it reviews. Subclass rk.Webhook[YourType].")
    warn_of_misspellings(webhook, OF_WEBHOOKS)
    codec: Codec[Any] = codec_for(reviewed)
    name = webhook.name or codec.kind.lower()
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise SetupError(f"{title}.name is {name!r}. Use up to 54 lower-case letters, digits or -.")
    mutates, validates = _has(webhook, "mutate"), _has(webhook, "validate")
    if not (mutates or validates):
        raise SetupError(f"{title} reviews nothing. Add: async def validate(self, obj, request)")
    operations = _operations(webhook, validates=validates)
    if webhook.failure_policy not in ("Fail", "Ignore"):
        raise SetupError(f"{title}.failure_policy must be 'Fail' or 'Ignore'.")
    if type(webhook.timeout) is not int or not 1 <= webhook.timeout <= 30:
        raise SetupError(f"{title}.timeout must be a whole number of seconds from 1 to 30.")
    return WebhookDeclaration(
        webhook=webhook,
        name=name,
        codec=codec,
        mutate_operations=tuple(one for one in operations if mutates and one != "DELETE"),
        validate_operations=operations,
        calls_validate=validates,
        object_selector=_selector(webhook, "selector"),
        namespace_selector=_selector(webhook, "namespace_selector"),
        failure_policy=webhook.failure_policy,
        timeout=webhook.timeout,
        side_effects="NoneOnDryRun" if webhook.side_effects else "None",
        cached=tuple(map(codec_for, _items(webhook, "caches", type))),
        permissions=tuple(map(grant_of, _items(webhook, "permissions", Permission))),
    )


def _has(webhook: Webhook[Any], method: str) -> bool:
    if not overrides(webhook, Webhook, method):
        return False
    function = getattr(webhook, method)
    try:
        inspect.signature(function).bind("obj", "request")
        if inspect.iscoroutinefunction(function):
            return True
    except TypeError:
        pass
    raise SetupError(
        f"{type(webhook).__name__}.{method} cannot be called. "
        f"Write: async def {method}(self, obj, request)"
    )


def _operations(webhook: Webhook[Any], *, validates: bool) -> tuple[str, ...]:
    title, given = type(webhook).__name__, _items(webhook, "operations", str)
    if not given or not set(given) <= set(OPERATIONS):
        raise SetupError(f"{title}.operations is {given!r}. Choose from {OPERATIONS!r}.")
    if "DELETE" in given and not validates:
        raise SetupError(f"{title}: a delete cannot be mutated. Add `validate`, or drop 'DELETE'.")
    if set(given) == {"DELETE"} and overrides(webhook, Webhook, "mutate"):
        raise SetupError(f"{title}.mutate would never be called. Add 'CREATE' to `operations`.")
    return tuple(one for one in OPERATIONS if one in given)


def _selector(webhook: Webhook[Any], name: str) -> Selector:
    selector = Selector.parse(getattr(webhook, name))
    if any(term.operator in ("<", ">") for term in selector.terms):
        raise SetupError(
            f"{type(webhook).__name__}.{name}: a webhook cannot select with < or >. Use `in`."
        )
    return selector


def _items(webhook: Webhook[Any], name: str, kind: type) -> tuple[Any, ...]:
    value = getattr(webhook, name)
    if not (isinstance(value, list | tuple) and all(isinstance(one, kind) for one in value)):
        raise SetupError(
            f"{type(webhook).__name__}.{name} must be a tuple of {kind.__name__}. "
            "One item needs its comma: (item,)."
        )
    return tuple(value)
