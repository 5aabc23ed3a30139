"""Admission for a converted kind.

It refuses a write that another version could not show, since that would fail every list there.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.conversion import Conversion
from reconcilekit.model.crd import storage_class
from reconcilekit.model.resource import require_definition
from reconcilekit.model.versions import ConversionError, Versions, Wire, versions_by_kind
from reconcilekit.runtime.webhooks.base import Admission, Denied, T, Webhook
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration, webhook_declaration_of


class _Convertible(Webhook[T]):
    """The validator of one kind. It is given the wire form, as converters are."""

    def __init__(self, name: str, versions: Versions) -> None:
        self.name, self.versions = name, versions

    async def validate(self, obj: Any, request: Admission[Any], /) -> None:
        if problem := self._problem_with(obj):
            # One that is stored like this already must stay open to repair, step by step.
            if not (request.old and self._problem_with(request.old)):
                raise Denied(problem)
            request.warn(problem)

    def _problem_with(self, wire: Wire) -> str | None:
        try:
            self.versions.check(wire)
        except ConversionError as error:
            return str(error)
        return None


def with_conversion_checks(
    webhooks: Sequence[WebhookDeclaration], conversions: Sequence[Conversion]
) -> list[WebhookDeclaration]:
    """The user's own webhooks, and one for each converted kind."""
    kinds = versions_by_kind(conversions)
    result = [_for_all(one, kinds) for one in webhooks if not isinstance(one.webhook, _Convertible)]
    for versions in kinds.values():
        result.append(_check_of(versions, taken={one.name for one in result}))
    return result


def _for_all(one: WebhookDeclaration, kinds: dict[tuple[str, str], Versions]) -> WebhookDeclaration:
    """Keeps the API server from converting an object for a review.

    It does so before the exemptions, which would block a finalizer's removal while we are down. It
    does so before the schema too, and an invalid value would be lost on the way, not refused.
    """
    versions = kinds.get((one.codec.api_version.partition("/")[0], one.codec.kind))
    is_known = versions is not None and one.codec.api_version in versions.classes
    return attrs.evolve(one, versions=versions) if is_known else one


def _check_of(versions: Versions, *, taken: set[str]) -> WebhookDeclaration:
    # In any other version, the API server would have to convert a broken object to have it mended.
    cls = storage_class(versions.classes.values()) or versions.hub
    name = first = f"{require_definition(cls).kind.lower()[:40]}-versions"
    for number in range(2, len(taken) + 2):  # Two groups can have a kind of one name.
        name = f"{first}-{number}" if name in taken else name
    webhook = _Convertible[cls](name, versions)  # type: ignore[valid-type]
    as_wire: Codec[Any] = attrs.evolve(codec_for(cls), read=dict, is_plain=False)
    return attrs.evolve(webhook_declaration_of(webhook), codec=as_wire)
