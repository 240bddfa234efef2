import os
import sys

import pytest

from tactica.autotune.timing_cache import TimingCache
from tactica.backends import code_cache
from tactica.backends.tactics import Compiled
from tactica.report import BuildReport
from tactica.runtime.files import cache_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("TACTICA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_where_the_cache_is(home, monkeypatch):
    assert cache_folder() == home / ".cache/tactica"
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "xdg"))
    assert cache_folder() == home / "xdg/tactica"
    monkeypatch.setenv("TACTICA_CACHE", "~/x")
    code_cache.keep("key", Compiled(b"code"))
    timings = TimingCache("~/y/times.json", BuildReport())
    timings.record("problem", "tactic", 1.0)
    timings.save()
    assert sorted(os.listdir()) == ["x", "y"] and (home / "x").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("exposed", ["", "kernels", "kernels/*"])
def test_code_that_another_user_could_have_written_is_not_loaded(exposed):
    code_cache.keep("key", Compiled(b"code"))
    assert code_cache.find("key").blob == b"code"
    path = next(cache_folder().glob(exposed)) if exposed else cache_folder()
    path.chmod(path.stat().st_mode | 0o002)
    assert code_cache.find("key") is None


def test_a_chosen_folder_that_is_open_gives_way_to_the_users_own(home, monkeypatch, caplog):
    (home / "open").mkdir()
    (home / "open").chmod(0o1777)
    monkeypatch.setenv("TACTICA_CACHE", str(home / "open"))
    code_cache.keep("key", Compiled(b"code"))
    assert code_cache.find("key").blob == b"code" and not os.listdir("open")
    assert "Another user can write to TACTICA_CACHE" in caplog.text


def test_a_lax_umask_does_not_open_the_cache():
    before = os.umask(0)
    try:
        code_cache.keep("key", Compiled(b"code"))
    finally:
        os.umask(before)
    assert code_cache.find("key").blob == b"code"
