import gzip
import itertools
import re

import pytest
import torch

from examples import g2p

SOUNDS = {"a": "AE1", "b": "B", "e": "", "x": "K S", "o": "OW0"}


def run(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["g2p.py", *map(str, arguments)])
    g2p.main()


def made_up_words():
    words = (
        "".join(letters) for n in (1, 2, 3, 4) for letters in itertools.product(SOUNDS, repeat=n)
    )
    return {word: " ".join(map(SOUNDS.get, word)) for word in words if word.strip("e")}


def test_it_learns_to_pronounce_words_that_it_has_not_seen(tmp_path, monkeypatch, capsys):
    path = tmp_path / "small.dict.gz"
    lines = [f"{word} {said}\n" for word, said in made_up_words().items()]
    path.write_bytes(gzip.compress("".join(lines).encode()))
    run(monkeypatch, path, "--epochs", 40, "--width", 24)
    errors = [*map(float, re.findall(r"word error ([\d.]+)%", capsys.readouterr().out))]
    assert len(errors) == 4 and max(errors) < 25 and errors[0] == errors[1]


def test_variants_are_merged_and_stress_and_notes_dropped(tmp_path):
    path = tmp_path / "small.dict"
    path.write_bytes(b"\xef\xbb\xbf# a title\r\nread R EH1 D\r\n\r\nREAD(2)\tR IY1 D # present\r\n")
    assert g2p.read(path) == {"read": [["R", "EH", "D"], ["R", "IY", "D"]]}


def test_the_test_words_are_a_fixed_tenth_that_validation_never_sees():
    words = made_up_words()
    training, test = g2p.split(words, validate=False)
    assert sorted([*training, *test]) == sorted(words)
    assert len(test) / len(words) == pytest.approx(0.1, abs=0.03)
    assert g2p.split(dict(reversed(words.items())), validate=False)[1] == test
    smaller, validation = g2p.split(words, validate=True)
    assert validation and sorted([*smaller, *validation]) == sorted(training)


def test_any_of_a_words_pronunciations_is_right():
    model = g2p.Pronouncer(["a", "b"], ["AE", "B"], width=4)
    with torch.no_grad():
        model.output.bias[g2p.BOUNDARY] = 100
    dictionary = {"a": [["AE"], []], "b": [["B"]], "ab": [["AE", "B"]], "bb": [["B"]]}
    assert g2p.word_error(model, model.step, dictionary, beam=2) == 0.75


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.dict", None, "No such file"),
        ("bare.dict", b"a AH0\nword\n", r"bare.dict:2 is 'word'"),
        ("prose.dict", b"this is prose\n", "a word and its phonemes"),
        ("empty.dict", b"", "has 0 words"),
        ("latin.dict", b"caf\xe9 K AE F EY\n", "must be UTF-8"),
        ("cut.dict.gz", gzip.compress(b"a AH0\n", mtime=0)[:-6], "gzipped"),
    ],
)
def test_a_bad_file_ends_with_one_line(name, content, message, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message) as raised:
        run(monkeypatch, tmp_path / name)
    assert name in raised.value.code and "\n" not in raised.value.code
