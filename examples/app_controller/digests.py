"""Hashes that are fit for the status, which more people may read than a Secret."""

import functools
import hashlib
import json
from collections.abc import Mapping

import reconcilekit as rk

from .resources import App


async def digest_of(
    data: object, app: App, ctx: rk.Context, files: Mapping[str, bytes] | None = None
) -> str:
    hashes = {path: hashlib.sha256(content).hexdigest() for path, content in (files or {}).items()}
    digest = hashlib.sha256(json.dumps([data, hashes], sort_keys=True).encode()).digest()
    if app.spec.is_confidential:
        digest = await ctx.run_blocking(_hard_to_guess, digest, app.metadata.uid)
    return digest.hex()[:20]


@functools.lru_cache(maxsize=20_000)
def _hard_to_guess(digest: bytes, salt: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", digest, salt.encode(), 50_000)
