"""The record is stored on users' objects, so its text must stay readable."""

import attrs
import pytest

import reconcilekit as rk
from reconcilekit.runtime.batch.membership import BatchAnnotation

NAME = "example.com/cleanup"
FORMAT_1 = '{"v":1,"uid":"u-1","scope":"at=x","batches":["old","new"]}'
RECORD = BatchAnnotation(NAME, "at=x")
STORED = rk.ObjectMeta(uid="u-1", finalizers=[NAME], annotations={NAME: FORMAT_1})


def test_format_1_is_read():
    assert RECORD.batches(STORED) == ["old", "new"]


def test_format_1_is_written_with_the_newest_batch_last():
    metadata = rk.ObjectMeta(uid="u-1")
    for batch in ("new", "old", "new"):
        metadata = attrs.evolve(metadata, **RECORD.patch_to_join(metadata, batch)["metadata"])

    assert metadata == STORED


@pytest.mark.parametrize(
    ("ours", "theirs"), [("u-1", "u-2"), ("at=x", "at=y"), ('"v":1', '"v":2'), ("{", "")]
)
def test_a_record_of_another_object_scope_or_format_is_ignored(ours, theirs):
    annotations = {NAME: FORMAT_1.replace(ours, theirs)}

    assert RECORD.batches(attrs.evolve(STORED, annotations=annotations)) is None
