"""Decides whether a child whose update was refused should be deleted and made anew.

A 422 alone proves nothing: a typo gets one too, and so does a clash with somebody else's field.
"""

import re
import uuid
from typing import Any

import attrs

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import AlreadyExists, ApiError, Invalid
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.cache.store import Entry
from reconcilekit.model.fieldset import FieldSet
from reconcilekit.model.key import Key
from reconcilekit.runtime.passes.children.ownership import Ownership

# The server has no code for this cause, only these words. `oldSelf` is from a CRD's rule.
_SAYS_IMMUTABLE = re.compile(
    r"(?i)immutable|oldSelf|updates (may not|to .* are forbidden)"
    r"|(may|can|must) ?not (be )?(change|modif|update)"
)


def is_about_immutable_field(error: Invalid) -> bool:
    """An admission policy's refusal names no field."""
    return bool(error.fields and _SAYS_IMMUTABLE.search(error.message))


async def check_creatable(
    ownership: Ownership, kind: ApiResource, key: Key, document: dict[str, Any], error: Invalid
) -> None:
    """Raises unless only its name keeps the server from creating the child."""
    params = {"dryRun": "All", "fieldValidation": "Strict"}
    try:
        await _past_the_cache(ownership).write(Write(kind, key, "create", document, params=params))
    except AlreadyExists:
        pass  # The name is checked last, once all else has passed.
    except ApiError as refusal:
        raise Invalid(
            f"{kind.kind} {key} must be made anew for this change, but it is not deleted while "
            f"the server would refuse the new one. {refusal.message}",
            causes=error.causes,
            fields=refusal.fields or error.fields,
        ) from None


async def would_come_out_the_same(
    ownership: Ownership, kind: ApiResource, document: dict[str, Any], child: Entry
) -> bool:
    """Admission may alter a new object's immutable field, so that each later apply is refused."""
    client, key = _past_the_cache(ownership), Key(child.key.namespace, f"a{uuid.uuid4().hex[:12]}")
    renamed = {**document, "metadata": {**document["metadata"], "name": key.name}}
    write = client.apply_write(kind, key, renamed)
    write.params = {**write.params, "dryRun": "All"}
    try:
        new = ownership.parse(kind, await client.write(write))
    except ApiError as error:
        if error.status in (400, 403, 422):
            return False  # Only its own name will do, as for a CRD.
        raise

    def ours_in(entry: Entry | None) -> object:
        applied = entry and ownership.applied_fields(entry)
        return entry and applied and (applied, FieldSet(applied.fields, entry.body, uid).values())

    uid = ownership.owner.uid
    return ours_in(new) == ours_in(child)


def _past_the_cache(ownership: Ownership) -> RestClient:
    """The cache must not learn of an object that is not stored."""
    return attrs.evolve(ownership.deps.cluster.client, field_manager=ownership.deps.name)
