"""French and English. A sample is the source's ids, the target's, and the target's next ids."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached, lines, pairs

START, END, UNK, UNK_IDX = "<s>", "<e>", "<unk>", 2
_LONGEST = 80


def get_dict(dict_size: int, reverse: bool = True) -> tuple[dict[Any, Any], ...]:
    """The source's and the target's. Unless told otherwise, they map ids to words."""
    sides = [
        {
            at: line.decode().strip()
            for at, line in enumerate(islice(lines(_archive(), name), dict_size))
        }
        for name in (r"src\.dict", r"trg\.dict")
    ]
    return tuple(side if reverse else {word: at for at, word in side.items()} for side in sides)


def _reader(part: str, dict_size: int) -> Reader:
    sources, targets = get_dict(dict_size, reverse=False)

    def samples() -> Iterator[tuple[list[int], ...]]:
        for first, second in pairs(_archive(), f"{part}/{part}"):
            source = [sources.get(word, UNK_IDX) for word in (START, *first, END)]
            target = [targets.get(word, UNK_IDX) for word in second]
            if max(len(source), len(target)) <= _LONGEST:
                yield source, [targets[START], *target], [*target, targets[END]]

    return samples


train, test, gen = (partial(_reader, part) for part in ("train", "test", "gen"))


def _archive() -> str:
    return cached("wmt14", "wmt14.tgz")
