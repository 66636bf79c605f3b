"""`paddle.dataset`, on tiny files in the formats of the real ones."""

import gzip
import io
import tarfile
import zipfile

import pytest

from unpadded.fluid.paddle import dataset


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset.common, "DATA_HOME", str(tmp_path))
    return tmp_path


def write_tar(path, files):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_a_missing_or_damaged_file_is_named(home):
    with pytest.raises(FileNotFoundError, match=r"aclImdb_v1\.tar\.gz is missing"):
        dataset.imdb.word_dict()
    (home / "imdb").mkdir()
    (home / "imdb" / "aclImdb_v1.tar.gz").write_text("<html>")
    with pytest.raises(ValueError, match="not a whole tar archive"):
        dataset.imdb.word_dict()


def test_imdb(home):
    reviews = {
        "train/neg/0": b"Bad, bad film.",
        "train/pos/1": b"good",
        "test/pos/2": b"film " * 160 + b"bad " * 149,
    }
    files = {f"aclImdb/{name}.txt": text for name, text in reviews.items()}
    write_tar(home / "imdb" / "imdb%2FaclImdb_v1.tar.gz", files)
    ids = dataset.imdb.word_dict()
    assert ids == {b"film": 0, b"bad": 1, "<unk>": 2}
    assert list(dataset.imdb.train(ids)()) == [([2], 0), ([1, 1, 0], 1)]


def test_imikolov(home):
    files = {
        "./simple-examples/data/ptb.train.txt": b" a b a \r\n",
        "./simple-examples/data/ptb.valid.txt": b" a \n",
    }
    write_tar(home / "imikolov" / "simple-examples.tgz", files)
    ids = dataset.imikolov.build_dict(1)
    assert ids == {b"a": 0, "<e>": 1, "<s>": 2, "<unk>": 3}
    assert list(dataset.imikolov.train(ids, 4)()) == [(2, 0, 3, 0), (0, 3, 0, 1)]
    assert list(dataset.imikolov.test(ids, 0, dataset.imikolov.DataType.SEQ)()) == [
        ([2, 0], [0, 1])
    ]


def test_conll05(home):
    columns = {"words": b"the\ncat\nsat\ndown\n\n", "props": b"- (A0*\n- *)\nsit (V*)\n- *\n\n"}
    files = {f"release/test.wsj.{kind}.gz": gzip.compress(text) for kind, text in columns.items()}
    write_tar(home / "conll05st" / "conll05st-tests.tar.gz", files)
    for kind, names in {
        "word": "unk the cat sat eos",
        "verb": "go sit",
        "target": "B-V I-A0 O",
    }.items():
        (home / "conll05st" / f"conll05st%2F{kind}Dict.txt").write_text(names.replace(" ", "\n"))
    ((words, *around, verb, marks, labels),) = dataset.conll05.test()()
    assert (words, verb, marks, labels) == ([1, 2, 3, 0], [1] * 4, [1] * 4, [0, 1, 2, 4])
    assert around == [[word] * 4 for word in (1, 2, 3, 0, 4)]


def test_movielens(home):
    (home / "movielens").mkdir()
    with zipfile.ZipFile(home / "movielens" / "ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/movies.dat", "7::Toy Café (1995)::Drama|Comedy\n".encode("latin1"))
        archive.writestr("ml-1m/users.dat", "3::F::25::10::48067\n")
        archive.writestr("ml-1m/ratings.dat", "3::7::4::978300760\n")
    assert list(dataset.movielens.train()()) == [[3, 1, 2, 10, 7, [1, 0], [1, 0], [3.0]]]
    assert list(dataset.movielens.test()()) == []


def test_wmt(home):
    text = b"a b b\tx y\nno tab\n"
    write_tar(home / "wmt16" / "wmt16.tar.gz", {"wmt16/train": text})
    assert list(dataset.wmt16.train(4, 9)()) == [([0, 2, 3, 3, 1], [0, 3, 4], [3, 4, 1])]
    words = b"<s>\n<e>\n<unk>\nb\nx\n"
    write_tar(
        home / "wmt14" / "wmt14.tgz", {"src.dict": words, "trg.dict": words, "train/train": text}
    )
    assert list(dataset.wmt14.train(5)()) == [([0, 2, 3, 3, 1], [0, 4, 2], [4, 2, 1])]
