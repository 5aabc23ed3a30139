import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reconcilekit.api.lines import LineSplitter, LineTooLong

chunk_lists = st.lists(st.lists(st.sampled_from(b"ab\r\n\xc3"), max_size=12).map(bytes))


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
