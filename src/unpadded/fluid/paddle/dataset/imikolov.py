"""The Penn Treebank, as n-grams or as sentences with their next words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached, lines, vocabulary


class DataType(IntEnum):
    NGRAM = 1
    SEQ = 2


def build_dict(min_word_freq: int = 50) -> dict[Any, int]:
    return vocabulary(
        Counter(w for words in _sentences("train|valid") for w in words), min_word_freq
    )


def train(word_idx: dict[Any, int], n: int, data_type: int = DataType.NGRAM) -> Reader:
    return lambda: _samples("train", word_idx, n, DataType(data_type))


def test(word_idx: dict[Any, int], n: int, data_type: int = DataType.NGRAM) -> Reader:
    return lambda: _samples("valid", word_idx, n, DataType(data_type))


def _samples(part: str, known: dict[Any, int], n: int, kind: DataType) -> Iterator[tuple[Any, ...]]:
    for words in _sentences(part):
        ids = [known.get(word, known["<unk>"]) for word in words]
        if kind == DataType.NGRAM:
            yield from (tuple(ids[at : at + n]) for at in range(len(ids) - n + 1))
        elif n <= 0 or len(ids) - 1 <= n:
            yield ids[:-1], ids[1:]


def _sentences(part: str) -> Iterator[list[Any]]:
    archive = cached("imikolov", "imikolov%2Fsimple-examples.tgz")
    return (["<s>", *line.split(), "<e>"] for line in lines(archive, rf"data/ptb\.({part})\.txt"))
