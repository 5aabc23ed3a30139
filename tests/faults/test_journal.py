"""The checker finds each kind of violation, and only those."""

import itertools
from unittest import mock

import pytest

from tests.support.journal import Journal, violations

_FIELDS = {"start": {"key": "one", "seen": 0}, "stored": {"count": 1}}


@pytest.mark.parametrize(
    ("story", "kinds"),
    [
        ("a start, a send, a end, a send, b start, b end", []),
        ("a start, b start, a end, b end", ["overlap"]),
        ("a start, b start, b end, c start", ["overlap", "overlap"]),
        ("a start, a end, b start, a send", ["overlap"]),
        ("a start, a killed, b start", []),
        ("a start, b start, a killed", ["overlap"]),
        ("a start, a send, a frozen, b start, a end", []),
        ("a start, a frozen, b start, a send, a end", ["write after waking"]),
        ("a start, a frozen, b start, a end, a send", ["write after waking"]),
        ("a start, a frozen, a end, b start, a start", ["overlap"]),
        ("a start, a stored, a end, b start", ["stale read"]),
    ],
)
def test_a_story_is_judged(tmp_path, story, kinds):
    journals = {name: Journal(tmp_path / name) for name in "abc"}
    passes = dict.fromkeys(journals, 0)
    with mock.patch("time.clock_gettime", side_effect=itertools.count()):
        for name, event in map(str.split, story.split(", ")):
            passes[name] += event == "start"
            journals[name].note(event, id=passes[name], **_FIELDS.get(event, {}))
    assert [line.split(":")[0] for line in violations(journals.values())] == kinds
