"""English and German. A sample is the source's ids, the target's, and the target's next ids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached, pairs

START_MARK, END_MARK, UNK_MARK = "<s>", "<e>", "<unk>"
_MOST_WORDS = {"en": 11250, "de": 19220}  # in the order of the file's columns


def get_dict(lang: str, dict_size: int, reverse: bool = False) -> dict[Any, Any]:
    column = _column(lang)
    counts = Counter(word for pair in _pairs("train") for word in pair[column])
    words = [START_MARK, END_MARK, UNK_MARK, *(word for word, _ in counts.most_common())]
    numbered = dict(enumerate(words[: min(dict_size, _MOST_WORDS[lang])]))
    return numbered if reverse else {word: at for at, word in numbered.items()}


def _reader(part: str, src_dict_size: int, trg_dict_size: int, src_lang: str = "en") -> Reader:
    column = _column(src_lang)
    sources = get_dict(src_lang, src_dict_size)
    targets = get_dict([*_MOST_WORDS][1 - column], trg_dict_size)
    start, end, unknown = (sources[mark] for mark in (START_MARK, END_MARK, UNK_MARK))

    def samples() -> Iterator[tuple[list[int], ...]]:
        for pair in _pairs(part):
            source = [sources.get(word, unknown) for word in pair[column]]
            target = [targets.get(word, unknown) for word in pair[1 - column]]
            yield [start, *source, end], [start, *target], [*target, end]

    return samples


train, test, validation = (partial(_reader, part) for part in ("train", "test", "val"))


def _column(lang: str) -> int:
    if lang not in _MOST_WORDS:
        raise ValueError(f"The language must be 'en' or 'de', not {lang!r}.")
    return [*_MOST_WORDS].index(lang)


def _pairs(part: str) -> Iterator[list[list[str]]]:
    return pairs(cached("wmt16", "wmt16.tar.gz"), f"wmt16/{part}")
