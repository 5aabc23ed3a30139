"""Hashes shard keys to slots. Changing this would move every object."""

import hashlib

HASH_NAME = "blake2b-64"


def slot_of(key: str, slots: int) -> int:
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % slots
