import gzip
import stat
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.app_controller.fetch.archives import unpack
from examples.app_controller.fetch.files import Collector
from examples.app_controller.problems import Problem
from examples.app_controller.settings import Settings
from tests.app_controller.servers import tar, zipped

SETTINGS = Settings(entries=10, unpacked_bytes=1000)


def unpacked(archive, sub_path=""):
    collector = Collector(SETTINGS)
    unpack(archive, collector, SETTINGS, sub_path=sub_path, folder="")
    return collector.files


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize("name", ["../a", "a/../../b", "/etc/a", "..\\a", "a\nb", "a/" * 40 + "b"])
def test_a_path_that_could_leave_the_folder_is_refused(pack, name):
    with pytest.raises(Problem) as problem:
        unpacked(pack({name: ""}))
    assert problem.value.reason == "UnsafePath"


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE])
def test_links_and_devices_are_refused(kind):
    with pytest.raises(Problem, match="'a' is a link or a device"):
        unpacked(tar({"a": {"type": kind, "linkname": "/etc"}}))


def test_a_link_in_a_zip_is_refused():
    link = zipfile.ZipInfo("a")
    link.external_attr = stat.S_IFLNK << 16
    with pytest.raises(Problem, match="'a' is a link"):
        unpacked(zipped({link: "/etc"}))


@pytest.mark.parametrize("pack", [tar, zipped])
def test_size_and_entries_are_limited(pack):
    assert len(unpacked(pack({str(number): "x" * 100 for number in range(10)}))) == 10
    with pytest.raises(Problem, match="number of files is over the limit of 10"):
        unpacked(pack({str(number): "" for number in range(11)}))
    with pytest.raises(Problem, match="unpacked size in bytes is over the limit of 1,000"):
        unpacked(pack({"a": "x" * 600, "b": "x" * 401}))


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        lambda data: tar({"a": data}),
        lambda data: zipped({"a": data}),
        lambda data: tar({"a": {"pax_headers": {"comment": data.decode()}}}),
    ],
)
def test_an_archive_that_is_too_large_is_never_inflated(pack):
    archive = pack(b"x" * 5_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(Problem, match="unpacked size"):
            unpacked(archive)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_zip_method_that_cannot_be_bounded_is_refused():
    with pytest.raises(Problem, match="must use deflate"):
        unpacked(zipped({"a": "x"}, method=zipfile.ZIP_BZIP2))


def test_a_sub_path_is_a_whole_folder():
    archive = tar({"app/a": "1", "apple/b": "2"})
    assert unpacked(archive, "./app") == {"a": b"1"}
    with pytest.raises(Problem, match="no files in 'ap'"):
        unpacked(archive, "ap")


@given(st.sampled_from([tar, zipped]), st.integers(0, 100), st.binary(max_size=4), st.booleans())
def test_a_damaged_archive_is_a_problem_or_has_files(pack, at, damage, is_cut):
    archive = pack({"a": "text"})
    try:
        assert unpacked(archive[:at] + damage + (b"" if is_cut else archive[at + len(damage) :]))
    except Problem:
        return
