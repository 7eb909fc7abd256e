import os
import subprocess
import sys

import pytest

from enginebay.common.cache import SUFFIX, cache_key, read_entry, write_entry
from enginebay.common.errors import LoadError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_key_follows_its_files_and_settings(tmp_path):
    (path := tmp_path / "weights").write_text("a")
    keys = [cache_key("k", [path]), cache_key("k", [path], "int4")]
    assert cache_key("k", [path]) == keys[0]
    os.utime(path, ns=(0, 1))
    assert len({*keys, cache_key("k", [path])}) == 3


def test_the_least_recently_used_entries_go_and_a_users_files_stay(folder, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_BYTES", "25")
    for age, key in enumerate("ab"):
        write_entry(key, bytes(10))
        os.utime(folder / f"{key}{SUFFIX}", (age, age))
    (folder / "notes.txt").write_bytes(bytes(100))
    mapped = read_entry("a")
    write_entry("c", bytes(10))
    write_entry("too large", bytes(26))
    assert [key for key in ("a", "b", "c", "too large") if read_entry(key)] == ["a", "c"]
    assert (folder / "notes.txt").exists()
    write_entry("a", b"new")
    assert (mapped[:], read_entry("a")[:]) == (bytes(10), b"new")


def test_a_folder_that_cannot_be_written_only_slows_the_next_load(folder, caplog):
    folder.write_text("a file, which stops root too")
    with caplog.at_level("INFO", "enginebay"):
        write_entry("a", b"content")
    assert read_entry("a") is None
    assert "ENGINEBAY_CACHE_DIR" in caplog.text


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_BYTES", "10 GB")
    with pytest.raises(LoadError, match="ENGINEBAY_CACHE_BYTES"):
        write_entry("a", b"content")


def test_writers_that_race_and_are_killed_never_leave_a_torn_entry(folder):
    code = """
import sys
from enginebay.common.cache import write_entry
for count in range(10_000):
    write_entry("a", sys.argv[1].encode() * 300_000)
    if count == 3:
        print(flush=True)
"""
    command = [sys.executable, "-c", code]
    writers = [subprocess.Popen([*command, letter], stdout=subprocess.PIPE) for letter in "xy"]
    for writer in writers:
        writer.stdout.readline()
    seen = {read_entry("a")[:] for _ in range(200)}
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert seen | {read_entry("a")[:]} <= {b"x" * 300_000, b"y" * 300_000}
    write_entry("b", b"content")
    assert sorted(os.listdir(folder)) == [f"a{SUFFIX}", f"b{SUFFIX}", "lock"]
