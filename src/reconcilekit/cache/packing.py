"""Holds a second state of an object as its difference from the first, while a relist lasts."""

import copy
import zlib

import msgspec

from reconcilekit.cache.store import Entry

# zlib looks back 32 KB. So a long text goes in blocks, each against the same part of the other
# text, with a margin for what an edit has shifted.
_BLOCK, _MARGIN = 16 * 1024, 4 * 1024
_NO_HEADER = -zlib.MAX_WBITS


class Packed(msgspec.Struct, gc=False):
    """An entry whose body is compressed with that of `base` as the dictionary."""

    shell: Entry
    base: Entry


def pack(entry: Entry, base: Entry) -> Packed:
    """Leaves `entry` as it is, since a pass may be reading it."""
    blocks: list[bytes] = []
    for at in range(0, len(entry.body), _BLOCK):
        deflate = zlib.compressobj(1, wbits=_NO_HEADER, memLevel=5, zdict=_around(base, at))
        blocks += deflate.compress(entry.body[at : at + _BLOCK]), deflate.flush()
    return Packed(_with_body(entry, b"".join(blocks)), base)


def unpack(held: Entry | Packed | None) -> Entry | None:
    if not isinstance(held, Packed):
        return held
    blocks: list[bytes] = []
    rest = held.shell.body
    while rest:
        inflate = zlib.decompressobj(_NO_HEADER, zdict=_around(held.base, len(blocks) * _BLOCK))
        blocks.append(inflate.decompress(rest))
        rest = inflate.unused_data
    return _with_body(held.shell, b"".join(blocks))


def _around(base: Entry, at: int) -> bytes:
    return base.body[max(0, at - _MARGIN) : at + _BLOCK + _MARGIN]


def _with_body(entry: Entry, body: bytes) -> Entry:
    other = copy.copy(entry)
    other.body = body
    return other
