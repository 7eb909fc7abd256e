import os
import subprocess
import sys
import time
from pathlib import Path
from stat import S_IFREG, S_IMODE
from unittest.mock import Mock

import pytest

from enginebay.common import cache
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


@pytest.mark.parametrize("keeps_ctime", [True, False], ids=["layer", "squashfs"])
def test_a_key_tells_files_of_one_size_and_mtime_apart(tmp_path, monkeypatch, keeps_ctime):
    path, keys = tmp_path / "weights", set()
    for text in "ab":
        time.sleep(0.02)  # The kernel's clock for files moves in ticks.
        path.write_text(text)
        os.utime(path, (1, 1))
        with monkeypatch.context() as patch:
            if not keeps_ctime:
                fixed = {"st_size": 1, "st_mtime_ns": 0, "st_ctime_ns": 0}
                patch.setattr(Path, "stat", Mock(return_value=Mock(st_mode=S_IFREG, **fixed)))
            keys.add(cache_key("k", [path]))
        cache._hash_file.cache_clear()  # An image is mounted anew only for a new process.
    assert len(keys) == 2


def test_the_least_recently_used_entries_go_and_a_users_files_stay(folder, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_BYTES", "2500")
    for age, key in enumerate("ab"):
        write_entry(key, bytes(1000))
        os.utime(folder / f"{key}{SUFFIX}", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    mapped = read_entry("a")
    write_entry("c", bytes(1000))
    write_entry("too large", bytes(2501))
    assert [key for key in ("a", "b", "c", "too large") if read_entry(key)] == ["a", "c"]
    assert (folder / "notes.txt").exists()
    write_entry("a", b"new")
    assert (mapped[:], read_entry("a")[:]) == (bytes(1000), b"new")


def test_a_full_cache_keeps_its_limit_and_is_seldom_scanned(folder, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_BYTES", "10000")
    monkeypatch.setattr(cache, "_evict", scan := Mock(wraps=cache._evict))
    for key in range(300):
        write_entry(str(key), bytes(84))
    assert 9000 <= sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}")) <= 10000
    assert scan.call_count < 30


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:500] + b"x" + data[501:],
        lambda data: data[:-1],
        lambda data: data[:16],
        lambda data: b"",
    ],
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    write_entry("a", bytes(1000))
    path = folder / f"a{SUFFIX}"
    path.write_bytes(damage(path.read_bytes()))
    assert read_entry("a") is None


def test_entries_are_private_and_so_become_those_that_were_there(folder):
    folder.mkdir()
    (folder / f"old{SUFFIX}").touch(0o644)
    write_entry("a", b"content")
    assert {S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_a_failed_write_leaves_no_draft(folder):
    code = """
import resource
from enginebay.common.cache import write_entry
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_entry("a", bytes(100_000))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert os.listdir(folder) == ["lock"]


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
