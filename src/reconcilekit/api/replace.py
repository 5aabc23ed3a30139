"""Prepares the PUT of a whole object, which must keep the fields that its class cannot see."""

from typing import Any

import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import Conflict
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.model.codec import decode_metadata, metadata_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.patch import is_same, rebased


async def replacement(rest: RestClient, obj: object, *, dry_run: bool) -> Write:
    """Makes the changes in `obj` on the stored JSON of the version that it was read from."""
    codec, resource, key = await rest.locate(obj, None, None)
    if not (version := metadata_of(obj).resource_version):
        raise SetupError(
            f"Cannot replace {resource.kind} {key}: it has no resourceVersion to check. "
            "Change an object that you have read, or use apply()."
        )

    async def as_sent(one: object) -> Any:
        _, document = rest.intent(resource, codec.encode(one))
        if resource.has_status:
            document.pop("status", None)
        return await rest.storable(resource, document)

    after = await as_sent(obj)
    parts = [one for one in rest.cached_parts(resource, key) if _version_of(one) == version]
    stored = await _stored_at(rest, resource, key, version)
    before = await as_sent(codec.decode(stored))
    for part in parts:
        if _repeats_a_cut(before, await as_sent(codec.salvaging().decode(part)), after):
            raise SetupError(
                f"Cannot replace {resource.kind} {key}: that would erase what the cache leaves "
                "out of it. Read it with ctx.client.get, not from ctx.cache, or use patch()."
            )
    body = rebased(before, after, msgspec.json.decode(stored))
    return Write(resource, key, "replace", body, dry_run=dry_run)


async def _stored_at(rest: RestClient, resource: ApiResource, key: Key, version: str) -> bytes:
    stored = await rest.read(resource, key, live=False)
    if _version_of(stored) != version:
        stored = await rest.read(resource, key, live=True)  # A cache may be behind the caller.
    if _version_of(stored) != version:
        raise Conflict(
            f"Cannot replace {resource.kind} {key}: it has changed since it was read. "
            "Read it again, and repeat your change."
        )
    return stored


def _version_of(body: bytes) -> str:
    return decode_metadata(body).resource_version


def _repeats_a_cut(whole: Any, part: Any, sent: Any) -> bool:
    """Whether `sent` is like `part` in some place where that differs from `whole`."""
    if is_same(whole, part):
        return False
    sides = whole, part, sent
    if all(isinstance(one, dict) for one in sides):
        return any(_repeats_a_cut(*(one.get(name) for one in sides)) for name in whole | part)
    if all(isinstance(one, list) for one in sides) and not is_same(part, sent):
        return any(_repeats_a_cut(*items) for items in zip(*sides, strict=False))
    return is_same(part, sent)
