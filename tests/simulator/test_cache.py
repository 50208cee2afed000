"""A cached file is made once, and never seen unfinished."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulator import cache


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDER", tmp_path / "simulator")


def test_simultaneous_requests_share_one_build():
    builds = []

    def build(path):
        builds.append(path)
        path.write_text("half")
        time.sleep(0.05)
        path.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: cache.cached(b"key", ".txt", build).read_text(), range(4))
    assert list(texts) == ["whole"] * 4
    assert len(builds) == 1


def test_failed_build_is_not_kept():
    def fail(path):
        path.write_text("half")
        raise OSError("interrupted")

    with pytest.raises(OSError, match="interrupted"):
        cache.cached(b"key", ".txt", fail)
    assert (
        cache.cached(b"key", ".txt", lambda path: path.write_text("whole")).read_text() == "whole"
    )
