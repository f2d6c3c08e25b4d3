import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tolk_mlir.cache.disk import Disk


def name(number):
    return f"programs-{number:064x}"


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_folder_is_private_and_entries_come_back(tmp_path):
    disk = Disk(tmp_path / "a/b", 0)
    assert disk.get(name(1)) is None
    disk.put(name(1), b"code")
    assert disk.get(name(1)) == b"code" and disk.folder.stat().st_mode & 0o777 == 0o700


def test_any_damage_is_a_miss(tmp_path):
    disk, entry = Disk(tmp_path, 0), tmp_path / name(1)
    disk.put(name(1), b"code")
    good = entry.read_bytes()
    for position in range(len(good)):
        for damaged in (
            good[:position],
            good[:position] + bytes([good[position] ^ 4]) + good[position + 1 :],
        ):
            entry.write_bytes(damaged)
            assert disk.get(name(1)) is None
    (tmp_path / name(2)).write_bytes(good)
    assert disk.get(name(2)) is None


def test_the_least_recently_used_go_and_the_bound_holds(tmp_path):
    disk = Disk(tmp_path, 3500)
    for number in range(20):
        disk.put(name(number), bytes(1000))
        assert disk.get(name(0)) is not None and bytes_in(tmp_path) <= 3500
        if number == 7:
            (tmp_path / "tolk.size").write_text("damaged")
    disk.put(name(20), bytes(4000))
    assert [number for number in range(21) if disk.get(name(number))] == [0, 18, 19]
    Disk(tmp_path, 1500).put(name(21), bytes(1000))
    assert bytes_in(tmp_path) <= 1500


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    disk = Disk(tmp_path, 0)
    disk.put(name(1), b"code")
    tmp_path.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users") as warned:
        disk.put(name(2), b"code")
        assert disk.get(name(1)) is None
    assert len(warned) == 1 and not (tmp_path / name(2)).exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_one_warning(tmp_path, monkeypatch, code):
    def refuse(path, content):
        with path.open("wb") as stream:
            stream.write(content[:10])
        raise OSError(code, os.strerror(code))

    disk = Disk(tmp_path, 0)
    disk.put(name(1), b"code")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)) as warned:
        disk.put(name(2), b"more")
        disk.put(name(3), b"more")
    assert len(warned) == 1 and (disk.get(name(1)), disk.get(name(2))) == (b"code", None)
    assert not (tmp_path / "tolk.partial").exists()


def test_a_writer_that_is_killed_leaves_no_entry_and_no_lock(tmp_path):
    code = f"""
import resource, signal
from pathlib import Path
from tolk_mlir.cache.disk import Disk
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
Disk(Path({str(tmp_path)!r}), 0).put({name(1)!r}, bytes(10000))
"""
    assert subprocess.run([sys.executable, "-B", "-c", code]).returncode == -signal.SIGXFSZ
    disk = Disk(tmp_path, 2000)
    assert bytes_in(tmp_path) >= 5000 and disk.get(name(1)) is None
    disk.put(name(1), b"code")
    assert disk.get(name(1)) == b"code" and bytes_in(tmp_path) <= 2000


def test_clearing_removes_only_entries(tmp_path):
    disk = Disk(tmp_path, 0)
    disk.put(name(1), b"code")
    (tmp_path / "notes.txt").write_text("mine")
    assert "programs: 1 entries, 36 bytes" in disk.describe()
    assert disk.clear() == 1 and "total: 0 entries" in disk.describe() and (tmp_path / "notes.txt").exists()


def test_a_users_files_in_the_folder_are_left_alone(tmp_path):
    files = [tmp_path / word for word in ("size", "partial", "lock")]
    for file in files:
        file.write_text("mine")
    disk = Disk(tmp_path, 0)
    disk.put("programs-" + "0" * 64, b"payload")
    assert disk.clear() == 1 and {file.read_text() for file in files} == {"mine"}
