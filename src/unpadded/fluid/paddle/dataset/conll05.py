"""Semantic roles. A sample is a sentence with one of its predicates, as nine lists of ids:

the words, the five words around the predicate, the predicate, a mark on those five, and the roles.
"""

from __future__ import annotations

import gzip
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from unpadded.fluid.decorators import Reader
from unpadded.fluid.paddle.dataset.common import cached, members

UNK_IDX = 0


def get_dict() -> tuple[dict[str, int], ...]:
    """The ids of words, predicates and labels. Paddle numbers the labels anew in each process."""
    words, verbs, labels = (
        [
            line.strip()
            for line in Path(_file(f"{kind}Dict.txt")).read_text("utf-8-sig").splitlines()
        ]
        for kind in ("word", "verb", "target")
    )
    roles = sorted({label[2:] for label in labels if label.startswith(("B-", "I-"))})
    labels = [*(f"{tag}-{role}" for role in roles for tag in "BI"), "O"]
    return tuple({name: at for at, name in enumerate(names)} for names in (words, verbs, labels))


def get_embedding() -> str:
    return _file("emb")


def test() -> Reader:
    word_ids, verb_ids, label_ids = get_dict()

    def samples() -> Iterator[tuple[list[Any], ...]]:
        for words, verb, labels in _propositions():
            at, length = labels.index("B-V"), len(words)
            around = ["bos", "bos", *words, "eos", "eos"][at : at + 5]
            yield (
                [word_ids.get(word, UNK_IDX) for word in words],
                *([word_ids.get(word, UNK_IDX)] * length for word in around),
                [verb_ids.get(verb)] * length,
                [int(abs(place - at) <= 2) for place in range(length)],
                [label_ids.get(label) for label in labels],
            )

    return samples


def _file(name: str) -> str:
    return cached("conll05st", f"conll05st%2F{name}")


def _propositions() -> Iterator[tuple[list[str], str, list[str]]]:
    archive = cached("conll05st", "conll05st-tests.tar.gz")
    texts = (next(members(archive, rf"test\.wsj\.{kind}\.gz")) for kind in ("words", "props"))
    tokens = zip(*(gzip.decompress(text).decode().splitlines() for text in texts), strict=False)
    for is_sentence, group in groupby(tokens, lambda token: bool(token[1].strip())):
        if is_sentence:
            words, rows = zip(*((word.strip(), row.split()) for word, row in group), strict=True)
            verbs, *columns = zip(*rows, strict=True)
            for verb, column in zip((v for v in verbs if v != "-"), columns, strict=False):
                yield list(words), verb, list(_labels(column))


def _labels(brackets: Sequence[str]) -> Iterator[str]:
    """From `(A0*`, `*`, `*)`, `*` to `B-A0`, `I-A0`, `I-A0`, `O`."""
    role = ""
    for mark in brackets:
        if mark.startswith("("):
            role = mark[1:].partition("*")[0]
            yield f"B-{role}"
        else:
            yield f"I-{role}" if role else "O"
        role = "" if mark.endswith(")") else role
