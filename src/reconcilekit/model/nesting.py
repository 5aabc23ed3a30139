"""Keeps one object that is nested too deeply for Python from making a whole list unreadable.

The API server accepts 10,000 levels. What is cut off leaves a mark, and decoding refuses that.
"""

import re

import msgspec

SAFE_DEPTH = 400
CUT_MARK = b'"\\u0000nested too deeply"'

# Room for the stack frames of whoever parses the text later.
_SPARE_LEVELS = 300
# A longer text, such as a page of a list, nearly always has more than SAFE_DEPTH brackets.
_WORTH_COUNTING = 100_000
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])')


def within_depth(text: bytes) -> bytes:
    """The same JSON, unless it is too deep to parse safely."""
    if len(text) < _WORTH_COUNTING and text.count(b"{") + text.count(b"[") <= SAFE_DEPTH:
        return text
    deeper = b"".join((b"[" * _SPARE_LEVELS, text, b"]" * _SPARE_LEVELS))
    try:
        msgspec.json.decode(deeper, type=msgspec.Raw)
    except RecursionError:
        return _cut(text)
    except msgspec.DecodeError:
        pass  # Its reader will say so.
    return text


def _cut(text: bytes) -> bytes:
    parts, depth, kept_from = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[1] and (depth := depth + 1) == SAFE_DEPTH + 1:
            parts += [text[kept_from : token.start()], CUT_MARK]
            kept_from = len(text)
        elif token[2] and (depth := depth - 1) == SAFE_DEPTH:
            kept_from = token.end()
    return b"".join([*parts, text[kept_from:]])
