"""The cache folder, and what the data sets share."""

from __future__ import annotations

import os
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

DATA_HOME = os.path.expanduser(os.path.join("~", ".cache", "paddle", "dataset"))


def download(
    url: str, module_name: str, md5sum: str | None = None, save_name: str | None = None
) -> str:
    """The path at which Paddle keeps the file of this address. The checksum is not compared."""
    return cached(module_name, save_name or url.rpartition("/")[2])


def cached(folder: str, name: str) -> str:
    """Paddle's `imdb%2FaclImdb_v1.tar.gz` is also found under its own name, `aclImdb_v1.tar.gz`."""
    paths = [Path(DATA_HOME, folder, given) for given in (name, unquote(name).rpartition("/")[2])]
    for path in paths:
        if path.is_file():
            return str(path)
    raise FileNotFoundError(
        f"{paths[0]} is missing, and unpadded.fluid downloads nothing. Copy it from a machine "
        "where Paddle has fetched it, or set paddle.dataset.common.DATA_HOME to another folder."
    )


def members(archive: str, pattern: str) -> Iterator[bytes]:
    """The content of each file of a tar archive whose path ends in `pattern`."""
    is_found = False
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if re.search(f"(?:{pattern})$", member.name) and (file := tar.extractfile(member)):
                    is_found = True
                    yield file.read()
    except (tarfile.TarError, EOFError) as error:
        raise ValueError(f"{archive} is not a whole tar archive: {error}") from None
    if not is_found:
        raise ValueError(f"{archive} holds no file like {pattern}.")


def lines(archive: str, pattern: str) -> Iterator[bytes]:
    return (line for content in members(archive, pattern) for line in content.splitlines())


def pairs(archive: str, pattern: str) -> Iterator[list[list[str]]]:
    """The words of both sentences, from each line that has two with a tab between them."""
    split = (line.decode().strip().split("\t") for line in lines(archive, pattern))
    return ([sentence.split() for sentence in pair] for pair in split if len(pair) == 2)


def vocabulary(counts: Counter[Any], cutoff: int) -> dict[Any, int]:
    """Ids by falling count, then `"<unk>"`. Words are bytes, as Paddle's were under Python 3."""
    words = [word for word, count in counts.items() if count > cutoff]
    words.sort(key=lambda word: (-counts[word], os.fsencode(word)))
    return {word: at for at, word in enumerate([*words, "<unk>"])}
