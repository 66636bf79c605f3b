"""Compiled kernels on disk. Whatever goes wrong here costs a recompile, and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

MAX_BYTES = 256 * 2**20
_SUFFIX, _PARTIAL = ".kernel", ".partial-kernel"
_DIGEST_BYTES = 32


def cache_dir() -> Path:
    """`UNPADDED_CACHE_DIR`, or a folder in the user's own cache."""
    if chosen := os.environ.get("UNPADDED_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(
        sys.platform
    )
    root = os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache"
    return Path(os.path.expanduser(root)) / "unpadded"


def load(key: str) -> bytes | None:
    path = cache_dir() / f"{key}{_SUFFIX}"
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read(MAX_BYTES)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that the kernels in use are the last to be evicted
    # The loader would crash on a damaged object file.
    return code if digest == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    folder = cache_dir()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Not `mkstemp`, which on Windows tries billions of names in a folder that refuses it.
        partial = folder / f"{uuid.uuid4().hex}{_PARTIAL}"
        try:
            with open(partial, "xb", opener=lambda path, how: os.open(path, how, 0o600)) as file:
                file.write(_digest(key, code) + code)
            os.replace(partial, folder / f"{key}{_SUFFIX}")
        finally:
            partial.unlink(missing_ok=True)
        _evict(folder)


def _digest(key: str, code: bytes) -> bytes:
    """Covers the key too, so that a file is of no use under another name."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether nobody else can have written the file. Its contents are about to be executed."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _evict(folder: Path) -> None:
    """Any file may vanish meanwhile, since other processes write and evict too."""
    files = []
    for path in folder.iterdir():
        if path.suffix in (_SUFFIX, _PARTIAL):
            with contextlib.suppress(OSError):
                files.append((path.stat(), path))
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        kept += status.st_size
        if kept > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
