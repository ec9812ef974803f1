import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from lcerank.errors import InputError
from lcerank.storage import cache, hashing
from lcerank.storage.hashing import compute_cache_key
from lcerank.storage.resume import open_cache_resume_directory, open_resume_directory


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))


def get_value(key, text):
    def read_value(directory):
        if not (directory / "value").exists():
            raise InputError("damaged")
        return (directory / "value").read_text()

    return cache.get_or_create_entry(
        "test", key, lambda directory: (directory / "value").write_text(text() if callable(text) else text), read_value
    )


def test_cache_reuses_entry_only_for_equal_key():
    assert [
        get_value({"a": 1, "b": 2}, "first"),
        get_value({"b": 2, "a": 1}, "second"),
        get_value({"a": 2}, "third"),
    ] == [
        "first",
        "first",
        "third",
    ]


def test_cache_key_accepts_numpy_scalars():
    assert [get_value({"d": np.int64(grade)}, text) for grade, text in ((1, "a"), (1, "b"), (2, "c"))] == [
        "a",
        "a",
        "c",
    ]


def test_cache_does_not_scan_entries_on_every_small_write(monkeypatch):
    measured_entries, measure_size = [], cache._measure_directory_bytes
    monkeypatch.setattr(
        cache, "_measure_directory_bytes", lambda entry: measured_entries.append(entry) or measure_size(entry)
    )
    for key in range(50):
        get_value(key, "small")
    assert len(measured_entries) < 100


def test_cache_recreates_failed_or_corrupt_entry():
    with pytest.raises(ZeroDivisionError):
        get_value(1, lambda: 1 / 0)
    assert get_value(1, "second") == "second"
    next(cache.get_cache_directory().glob("*/value")).unlink()
    assert get_value(1, "third") == "third"


def test_cache_removes_staging_directory_of_killed_process():
    script = "import os, lcerank.storage.cache as c; c.get_or_create_entry('test', 1, lambda _: os._exit(0), None)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(cache.get_cache_directory().glob(".*"))

    assert get_value(1, "second") == "second"
    assert not list(cache.get_cache_directory().glob(".*"))


def test_cache_creates_entry_once_for_concurrent_callers():
    calls = []
    threads = [threading.Thread(target=get_value, args=(1, lambda: calls.append(1) or "x")) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert calls == [1]


def test_cache_evicts_least_recently_used_entry_and_keeps_foreign_files(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", 150)
    (cache.get_cache_directory() / "notes.txt").write_text("x" * 500)
    for key in "old", "used":
        get_value(key, "x" * 100)
        os.utime(cache.get_cache_directory() / f"test-{compute_cache_key(key)}", (0, 0))
    get_value("used", "")
    get_value("new", "x" * 100)

    assert (get_value("used", "again"), get_value("old", "again")) == ("x" * 100, "again")
    assert (cache.get_cache_directory() / "notes.txt").exists()


def test_cache_directory_is_private():
    assert cache.get_cache_directory().stat().st_mode & 0o077 == 0


def test_resume_directory_is_reused_only_by_same_job_and_removed_on_success(tmp_path):
    output = tmp_path / "out" / "model"
    with pytest.raises(KeyboardInterrupt), open_resume_directory(output, "job") as directory:
        (directory / "progress").touch()
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), open_resume_directory(output, "other job") as directory:
        assert not any(directory.iterdir())
        raise KeyboardInterrupt
    with open_resume_directory(output, "job") as directory:
        assert (directory / "progress").exists()
    assert not any(output.parent.iterdir())


def test_resume_directory_raises_when_output_is_locked(tmp_path):
    with open_resume_directory(tmp_path / "model", 1), pytest.raises(InputError, match="Another run is writing"):
        open_resume_directory(tmp_path / "model", 2).__enter__()


def test_new_release_invalidates_cache_entries_but_not_resume_directories(tmp_path, monkeypatch):
    get_value("key", "first")
    with pytest.raises(KeyboardInterrupt), open_resume_directory(tmp_path / "model", "job") as directory:
        (directory / "progress").touch()
        raise KeyboardInterrupt
    monkeypatch.setattr(hashing, "__version__", "99.0.0")

    assert get_value("key", "second") == "second"
    with open_resume_directory(tmp_path / "model", "job") as directory:
        assert (directory / "progress").exists()


def test_cache_evicts_abandoned_resume_directory_but_not_locked_one(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", 50)
    with pytest.raises(KeyboardInterrupt), open_cache_resume_directory("test", "abandoned") as abandoned_directory:
        (abandoned_directory / "state").write_text("x" * 100)
        raise KeyboardInterrupt

    with open_cache_resume_directory("test", "running") as locked_directory:
        (locked_directory / "state").write_text("x" * 100)
        get_value("new", "x" * 100)

        assert (locked_directory / "state").exists()
        assert not abandoned_directory.exists()
