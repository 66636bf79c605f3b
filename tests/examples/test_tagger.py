import gzip
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import unpadded as up

ROOT = Path(__file__).parents[2]
SENTENCES = [
    "The/DET dog/NOUN barks/VERB",
    "A/DET cat/NOUN sees/VERB the/DET café/NOUN ./PUNCT",
    "Run/VERB !/PUNCT",
]
# The tagger, but one worker dies in the middle of the second epoch, the first time round.
DOOMED = """
import os, signal, tagger

class Doomed(tagger.Tagger):
    def forward(self, *inputs):
        is_doomed = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        self.calls = getattr(self, "calls", 0) + 1
        if is_doomed and self.calls == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(*inputs)

tagger.main(make_model=Doomed)
"""


def row(index, word, tag):
    return "\t".join([str(index), word, "_", tag, *"______"])


def block(sentence):
    tokens = enumerate(sentence.split(), 1)
    return "".join(row(index, *token.split("/")) + "\n" for index, token in tokens) + "\n"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def treebank(tmp_path):
    path = tmp_path / "tiny.conllu"
    path.write_text("".join(map(block, SENTENCES)), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("layers", ["unpadded", "torch"])
def test_tagger_learns_a_tiny_treebank(load, treebank, capsys, layers):
    load("benchmarks.tagger").main(["--layers", layers, treebank, treebank, "--epochs", "30"])
    scores = re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)
    assert len(scores) == 30 and float(scores[0]) < float(scores[-1]) == 100


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_tagger_is_as_accurate_in_onnx(load, treebank, capsys, tmp_path):
    load("tagger").main([treebank, treebank, "--epochs", "3", "--onnx", str(tmp_path / "t.onnx")])
    *_, trained, exported = re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)
    assert trained == exported and 20 < float(trained) < 100


def torchrun(*arguments):
    """Runs two workers that meet on loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "examples")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*launcher, *arguments], env=os.environ | env, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.terminate()  # unlike a kill, this lets it stop its workers
    assert process.returncode == 0, output
    return output


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_run_that_loses_a_worker_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    treebank, doomed = tmp_path / "four.conllu", tmp_path / "doomed.py"
    treebank.write_text("".join(map(block, SENTENCES[1:2] * 3 + SENTENCES[:1])), encoding="utf-8")
    doomed.write_text(DOOMED)
    options = [treebank, treebank, "--epochs=3", "--max-tokens=6", "--checkpoint"]
    torchrun(ROOT / "examples" / "tagger.py", *options, tmp_path / "unbroken.pt")
    output = torchrun("--max-restarts=1", doomed, *options, tmp_path / "resumed.pt")
    assert "exitcode: -9" in output
    assert re.findall(r"epoch (\d): [\d.]+ s, test", output) == ["1", "2", "3"]
    unbroken, resumed = (torch.load(tmp_path / name) for name in ("unbroken.pt", "resumed.pt"))
    torch.testing.assert_close(resumed["model"], unbroken["model"])


def test_baseline_is_the_same_model(load, treebank):
    tagger, baseline = load("tagger"), load("benchmarks.tagger")
    sentences = load("conllu").read(treebank)
    known = tagger.Vocabulary(sentences)
    samples = [known.encode(sentence) for sentence in sentences]
    ours, theirs = (
        kind(known.word_counts, 30, 6).eval() for kind in (tagger.Tagger, baseline.PackedTagger)
    )
    theirs.load_state_dict(ours.state_dict())
    assert type(theirs.read_word) is type(theirs.read_sentence) is torch.nn.LSTM
    logits = ours(*up.data.collate(samples)[:-1])
    torch.testing.assert_close(logits.values, theirs(*baseline.collate_padded(samples)[:-1]))


def test_missing_file_ends_with_a_message(load, tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.conllu"):
        load("tagger").main([str(tmp_path / "absent.conllu")] * 2)


def test_reader_keeps_words_and_documents(load, tmp_path):
    lines = [
        "\ufeff# newdoc id = first",
        *[row("1-2", "don't", "_"), row(1, "do", "AUX"), row(2, "n't", "PART"), ""],
        *[row(1, "#", "SYM"), row("1.1", "is", "AUX"), row(2, "10 000", "NUM"), "", ""],
        *["# newdoc", row(1, "é", "X")],
    ]
    path = tmp_path / "windows.conllu.gz"
    path.write_bytes(gzip.compress("\r\n".join(lines).encode()))
    assert load("conllu").read(path) == [
        (["do", "n't"], ["AUX", "PART"], "first"),
        (["#", "10 000"], ["SYM", "NUM"], "first"),
        (["é"], ["X"], "windows.conllu.gz:11"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no sentences"),
        (b"1 dog _ NOUN", ":1 has 1 columns"),
        (f"{row(1, 'a', 'X')}\n{row(1, 'b', 'X')}".encode(), ":2 has the word index '1', where 2"),
        (row(1, "", "X").encode(), "empty word"),
        (row(1, "é", "X").encode("latin-1"), "must be UTF-8"),
    ],
)
def test_reader_names_the_fault(load, tmp_path, content, message):
    path = tmp_path / "bad.conllu"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load("conllu").read(path)
