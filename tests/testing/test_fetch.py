import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconcilekit.model.errors import SetupError
from reconcilekit.testing.binaries import fetch_packages


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)


def test_two_fetches_at_once_share_one_folder_and_a_third_does_nothing(capfd):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(fetch_packages, ["etcd 3.*"] * 2)
    assert first == second
    assert "etcd Version" in subprocess.check_output([first / "etcd", "--version"], text=True)
    assert "Fetching etcd" in capfd.readouterr().err

    assert fetch_packages("etcd 3.*") == first
    assert capfd.readouterr() == ("", "")


def test_a_version_that_does_not_exist_is_named():
    with pytest.raises(SetupError, match=r"Could not fetch etcd 0\.0\.1 from conda-forge: \S"):
        fetch_packages("etcd 0.0.1")
