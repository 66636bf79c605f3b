"""Film reviews. A sample is its word ids, and 0 if it is positive or 1 if it is negative."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached, members, vocabulary


def word_dict() -> dict[Any, int]:
    reviews = _reviews("(train|test)/(pos|neg)")
    return vocabulary(Counter(word for review in reviews for word in review), 150)


def train(word_idx: dict[Any, int]) -> Reader:
    return _reader("train", word_idx)


def test(word_idx: dict[Any, int]) -> Reader:
    return _reader("test", word_idx)


def _reader(part: str, ids: dict[Any, int]) -> Reader:
    return [
        ([ids.get(word, ids["<unk>"]) for word in review], label)
        for label, mood in enumerate(("pos", "neg"))
        for review in _reviews(f"{part}/{mood}")
    ].__iter__


def _reviews(folder: str) -> Iterator[list[bytes]]:
    for text in members(cached("imdb", "imdb%2FaclImdb_v1.tar.gz"), rf"aclImdb/{folder}/.*\.txt"):
        yield text.translate(None, string.punctuation.encode()).lower().split()
