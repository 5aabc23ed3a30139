"""Reads ConfigMaps and Secrets.

No call here names a namespace, so each goes to the namespace of the object being reconciled.
"""

import base64

import reconcilekit as rk

from ..problems import Problem
from ..sources import Reference
from .files import Files

SOURCE_MISSING = "SourceMissing"

# Plain dicts cost much less to decode than the models do.
ConfigMap = rk.Untyped.of("v1", "ConfigMap")
Secret = rk.Untyped.of("v1", "Secret")


async def read_keys(
    ctx: rk.Context, kind: type[rk.Untyped], name: str, *, only: str | None = None
) -> Files:
    try:
        found = await ctx.client.get(kind, name)
    except rk.NotFound:
        raise Problem(SOURCE_MISSING, f"There is no {kind.kind} {name}. Create it.") from None
    except rk.ApiError as error:
        raise Problem("FetchFailed", error.message) from None
    encoded = found.get("data" if kind is Secret else "binaryData") or {}
    keys = {key: base64.b64decode(value) for key, value in encoded.items()}
    if kind is ConfigMap:
        keys |= {key: value.encode() for key, value in (found.get("data") or {}).items()}
    if only is None:
        return keys
    if only not in keys:
        raise Problem(SOURCE_MISSING, f"The {kind.kind} {name} has no key {only!r}. Add it.")
    return {only: keys[only]}


async def read_authorization(ctx: rk.Context, secret: Reference | None) -> str | None:
    """The Authorization header for a Secret's username and password."""
    if secret is None:
        return None
    keys = await read_keys(ctx, Secret, secret.name)
    if not {"username", "password"} <= keys.keys():
        raise Problem(
            SOURCE_MISSING, f"The Secret {secret.name} needs the keys username and password."
        )
    # A Secret made with `echo` or from a file ends in a line break.
    pair = b":".join(keys[key].rstrip(b"\r\n") for key in ("username", "password"))
    return f"Basic {base64.b64encode(pair).decode()}"
