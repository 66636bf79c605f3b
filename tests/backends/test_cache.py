"""The disk cache: a hit skips compiling, and anything wrong with it costs only a recompile."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from backends.harness import c_function, needs_posix
from unpadded.backends.cpu import cache, jit
from unpadded.backends.cpu.target import host


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "not yet" / "kernels"
    monkeypatch.setenv("UNPADDED_CACHE_DIR", str(path))
    return path


@pytest.fixture
def compiles(monkeypatch):
    """Loads a function that returns `number`, checks it, and says whether that took compiling."""
    optimized, sources = jit.optimized, []
    monkeypatch.setattr(jit, "optimized", lambda *args: sources.append(args) or optimized(*args))

    def load(number):
        sources.clear()
        library = jit.Library(f"define i64 @answer() {{ ret i64 {number} }}", ["answer"], {})
        assert c_function(library, "answer", 0)() == number
        return bool(sources)

    return load


def only_file(folder):
    (path,) = folder.iterdir()
    return path


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def refuse(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_hit_skips_compiling(folder, compiles):
    assert [compiles(1), compiles(1), compiles(2), compiles(1)] == [True, False, True, False]


def test_another_processor_or_llvm_misses(folder, compiles, monkeypatch):
    assert compiles(1)
    monkeypatch.setattr(jit, "host", lambda: host()._replace(features=""))
    assert compiles(1)
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    assert compiles(1)


DAMAGES = {
    "empty": lambda data: b"",
    "part of the digest": lambda data: data[:10],
    "only the digest": lambda data: data[:32],
    "half": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "one byte long": lambda data: data + b"\0",
    "a bit of the digest": lambda data: flipped(data, 3),
    "a bit of the code": lambda data: flipped(data, len(data) // 2),
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(folder, compiles, damage):
    compiles(1)
    path = only_file(folder)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [compiles(1), compiles(1)] == [True, False]


def test_a_kernel_under_the_name_of_another_is_not_run(folder, compiles):
    compiles(1)
    first = only_file(folder)
    compiles(2)
    (second,) = set(folder.iterdir()) - {first}
    second.replace(first)
    assert compiles(1)


@needs_posix
@pytest.mark.parametrize("mode", [0o620, 0o602, 0o666], ids=oct)
def test_a_file_that_others_can_write_is_replaced(folder, compiles, mode):
    compiles(1)
    only_file(folder).chmod(mode)
    assert [compiles(1), compiles(1)] == [True, False]


@needs_posix
def test_a_file_of_another_user_is_not_run(folder, compiles, monkeypatch):
    compiles(1)
    owner = only_file(folder).stat().st_uid
    monkeypatch.setattr(os, "getuid", lambda: owner + 1)
    assert compiles(1)


@needs_posix
@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
def test_what_is_not_a_file_is_not_read(folder, compiles, make):
    compiles(1)
    path = only_file(folder)
    path.unlink()
    getattr(os, make)(path)
    assert compiles(1)
    assert only_file(folder) == path


@needs_posix
def test_the_cache_is_private_whatever_the_umask(folder, compiles):
    usual = os.umask(0)
    try:
        compiles(1)
    finally:
        os.umask(usual)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, only_file(folder))] == [0o700, 0o600]


def test_a_folder_that_was_removed_is_made_again(folder, compiles):
    compiles(1)
    shutil.rmtree(folder.parent)
    assert [compiles(1), compiles(1)] == [True, False]


def test_a_folder_that_cannot_be_made_costs_a_recompile(folder, compiles):
    folder.parent.write_text("a file is in the way")
    assert [compiles(1), compiles(1)] == [True, True]


# Permissions do not bind root, so the refusals are simulated.
@pytest.mark.parametrize(("call", "code"), [("open", errno.EACCES), ("replace", errno.ENOSPC)])
def test_a_failed_write_leaves_nothing_behind(folder, compiles, monkeypatch, call, code):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse(code))
        assert [compiles(1), compiles(1)] == [True, True]
    assert not list(folder.iterdir())


def test_a_read_only_cache_still_hits(folder, compiles, monkeypatch):
    compiles(1)
    monkeypatch.setattr(os, "utime", refuse(errno.EROFS))
    assert not compiles(1)


def fill(folder, keys):
    """Kernels of about 1000 bytes, the first of them the oldest."""
    for age, key in enumerate(keys):
        cache.store(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age + 10, age + 10))


def test_the_least_recently_used_kernels_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    fill(folder, "abc")
    cache.load("a")
    cache.store("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


def test_eviction_takes_abandoned_writes_and_nothing_foreign(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1500)
    folder.mkdir(parents=True)
    for name in ("notes.txt", "crashed.partial-kernel"):
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (1, 1))
    cache.store("a", bytes(1000))
    assert sorted(path.name for path in folder.iterdir()) == ["a.kernel", "notes.txt"]


@needs_posix
def test_an_entry_that_cannot_be_evicted_does_not_lift_the_cap(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    folder.mkdir(parents=True)
    # It is listed and then not found, like a file that another process has just evicted.
    (folder / "gone.kernel").symlink_to(folder / "nowhere")
    fill(folder, "abcd")
    assert [key for key in "abcd" if cache.load(key)] == ["c", "d"]


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("UNPADDED_CACHE_DIR", "~/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_dir() == Path.home() / "chosen"
    monkeypatch.setenv("UNPADDED_CACHE_DIR", "")
    assert cache.cache_dir() == tmp_path / "unpadded"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(sys, "platform", "linux")
    assert cache.cache_dir() == Path.home() / ".cache" / "unpadded"


# By its path, since importing the package would spend seconds on torch.
RACER = """
import runpy, sys
cache = runpy.run_path(sys.argv[1])
print(flush=True)
sys.stdin.read()
for turn in range(200):
    key = str(turn % 3)
    cache["store"](key, key.encode() * 200_000)
    assert cache["load"](key) == key.encode() * 200_000
"""


@needs_posix  # on Windows a file that is being replaced may fail to open, which is a miss
def test_two_processes_never_see_half_of_each_others_writes(folder):
    command, pipe = [sys.executable, "-c", RACER, cache.__file__], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as first,
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as second,
    ):
        for racer in (first, second):
            racer.stdout.readline()
        for racer in (first, second):
            racer.stdin.close()
    assert [first.returncode, second.returncode] == [0, 0]
    assert sorted(path.name for path in folder.iterdir()) == ["0.kernel", "1.kernel", "2.kernel"]
