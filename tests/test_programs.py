"""A program or a commit that the tests cannot have is an error that names the remedy."""

import pytest

from tests.support import programs, releases
from tests.support.programs import Missing, cached


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "CACHE", tmp_path / "cache")


def test_a_fetch_that_broke_off_starts_afresh_and_a_whole_one_is_kept():
    def break_off(folder):
        (folder / "half").mkdir(parents=True)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        cached("tool", break_off)
    folder = cached("tool", lambda folder: folder.mkdir())
    assert cached("tool", break_off) == folder
    assert list(folder.iterdir()) == []


def test_a_program_that_cannot_be_fetched(monkeypatch):
    monkeypatch.setattr(programs.shutil, "which", lambda *_, **__: None)
    with pytest.raises(Missing, match=r"pgbouncer is not on PATH.*install it.*has no apt-get"):
        programs.program.__wrapped__("pgbouncer")


@pytest.mark.long
def test_a_commit_that_is_not_in_the_history():
    with pytest.raises(Missing, match="git fetch --unshallow"):
        releases.in_history("0123456789")
