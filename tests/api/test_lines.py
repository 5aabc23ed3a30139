import io
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.api.errors import ApiError, Gone, Unreachable
from reconcilekit.api.listwatch import LineSplitter, LineTooLong, _batches

chunk_lists = st.lists(st.lists(st.sampled_from(b"ab\r\n\xc3"), max_size=12).map(bytes))

events = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]),
        "object": st.dictionaries(st.just("text"), st.text('\n\r\u2028"\\}é😀')),
    }
)
EXPIRED = b'{"type":"ERROR","object":{"kind":"Status","code":410,"reason":"Expired"}}\n'


@given(chunk_lists)
def test_lines_do_not_depend_on_where_the_stream_is_cut(chunks):
    splitter = LineSplitter()
    lines = list(itertools.chain.from_iterable(map(splitter.feed, chunks)))

    *complete, rest = b"".join(chunks).split(b"\n")
    assert lines == [line for line in complete if line]
    assert splitter.is_mid_line == bool(rest)


@given(chunk_lists)
def test_exactly_the_streams_with_a_line_over_the_limit_are_refused(chunks):
    splitter = LineSplitter(limit=5)
    try:
        for chunk in chunks:
            splitter.feed(chunk)
        refused = False
    except LineTooLong:
        refused = True
    assert refused == any(len(line) > 5 for line in b"".join(chunks).split(b"\n"))


@pytest.mark.timeout(20)
def test_a_long_line_in_small_chunks_takes_linear_time():
    splitter = LineSplitter()
    for _ in range(200_000):
        splitter.feed(b"x" * 100)
    assert [len(line) for line in splitter.feed(b"\n")] == [20_000_000]


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        (b"", None),
        (b'{"type":"ADDED","object":{}}', Unreachable),
        (b"<html>\n", Unreachable),
        (EXPIRED + b'{"type":"ADDED","object":{}}\n', Gone),
    ],
    ids=["clean", "cut", "page", "error event"],
)
@given(sent=st.lists(events, max_size=4), sizes=st.lists(st.integers(1, 200), min_size=1))
async def test_a_watch_gives_every_whole_event_before_its_end(ending, failure, sent, sizes):
    lines = [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in sent]
    stream, next_sizes = io.BytesIO(b"".join(lines) + ending), itertools.cycle(sizes)

    async def read():
        return stream.read(next(next_sizes))

    heard, raised = [], None
    try:
        async for batch in _batches(read, "/api/v1/pods", "the server"):
            heard += [{"type": e.type, "object": json.loads(bytes(e.object))} for e in batch]
    except ApiError as error:
        raised = type(error)
    assert (heard, raised) == (sent, failure)
