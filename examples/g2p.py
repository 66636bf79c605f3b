"""Learns to pronounce English words: an attention decoder from letters to phonemes.

    python examples/g2p.py cmudict.dict

The dictionary is at https://github.com/cmusphinx/cmudict. One step function is trained by `scan`
and decoded by `beam_search`, and it attends to each word's letters without padding or a mask.
The trained step is then frozen, saved and measured again in each precision.
"""

import argparse
import gzip
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import unpadded as up

BOUNDARY = 0  # starts and ends a pronunciation
BATCH = 128
PHONEME = re.compile(r"[A-Z]{1,2}[012]?")
Dictionary = dict[str, list[list[str]]]
State = tuple[Tensor, Tensor, Tensor]
Memory = tuple[up.Ragged, up.Ragged]
Step = Callable[[Tensor, State, Memory], tuple[Tensor, State]]


class Pronouncer(nn.Module):
    def __init__(self, letters: list[str], phonemes: list[str], width: int) -> None:
        super().__init__()
        self.letters, self.phonemes = letters, ["", *phonemes]
        self.embed_letter = nn.Embedding(len(letters), 48)
        self.embed_phoneme = nn.Embedding(len(self.phonemes), 48)
        self.encoder = up.nn.LSTM(48, width, bidirectional=True)
        self.key = nn.Linear(2 * width, 2 * width, bias=False)
        self.cell = nn.LSTMCell(48 + width, 2 * width)
        self.combine = nn.Linear(4 * width, width)
        self.output = nn.Linear(width, len(self.phonemes))

    def encode(self, letters: up.Ragged) -> tuple[State, Memory]:
        values, last = self.encoder(self.embed_letter(letters))
        h, c = (torch.cat(tuple(directions), dim=1) for directions in last)
        attended = h.new_zeros(len(letters), self.combine.out_features)
        return (h, c, attended), (self.key(values), values)

    def step(self, phoneme: Tensor, state: State, memory: Memory) -> tuple[Tensor, State]:
        (h, c, attended), (keys, values) = state, memory
        h, c = self.cell(torch.cat([self.embed_phoneme(phoneme), attended], dim=1), (h, c))
        weights = (keys * h.unsqueeze(1)).sum(dim=2, keepdim=True).softmax(dim=1)
        attended = self.combine(torch.cat([h, (weights * values).sum(dim=1)], dim=1)).tanh()
        return self.output(attended).log_softmax(dim=1), (h, c, attended)

    def loss(self, letters: up.Ragged, phonemes: up.Ragged) -> Tensor:
        state, memory = self.encode(letters)
        log_probs, _ = up.scan(self.step, phonemes[:, :-1], state, static=memory)
        return F.nll_loss(log_probs, phonemes[:, 1:])

    @torch.no_grad()
    def pronounce(self, step: Step, words: list[str], beam: int) -> list[list[str]]:
        state, memory = self.encode(self.spell(words))
        first = torch.full((len(words),), BOUNDARY)
        hypotheses, _ = up.beam_search(
            step, first, state, static=memory, eos=BOUNDARY, max_length=40, beam=beam
        )
        best = hypotheses[:, 0]
        return [[self.phonemes[at] for at in ids] for ids in best[best != BOUNDARY].tolist()]

    def spell(self, words: list[str]) -> up.Ragged:
        return up.Ragged.from_list([[*map(self.letters.index, word)] for word in words])


def read(path: Path) -> Dictionary:
    """Each word's pronunciations, without stress, from lines like `read(2) R IY1 D # a note`."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            lines = list(file)
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} must be UTF-8 text, gzipped if it ends in .gz: {error}") from None
    dictionary: Dictionary = {}
    for number, line in enumerate(lines, 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        word, *phonemes = fields
        if not phonemes or not all(map(PHONEME.fullmatch, phonemes)):
            raise ValueError(
                f"{path}:{number} is {line.strip()[:60]!r}, but must be a word and its phonemes, "
                "as in 'read R IY1 D'."
            )
        word = re.sub(r"(?<=.)\(\d+\)$", "", word.lower())
        dictionary.setdefault(word, []).append([phoneme.rstrip("012") for phoneme in phonemes])
    return dictionary


def split(dictionary: Dictionary, validate: bool) -> tuple[Dictionary, Dictionary]:
    """The words to train on and to measure on. A word's spelling alone decides its tenth."""
    tenths: list[Dictionary] = [{} for _ in range(10)]
    for word, pronunciations in dictionary.items():
        tenths[zlib.crc32(word.encode()) % 10][word] = pronunciations
    held_out, *rest = tenths[1:] if validate else tenths
    return {word: known for tenth in rest for word, known in tenth.items()}, held_out


def train(model: Pronouncer, dictionary: Dictionary, epochs: int) -> None:
    pairs = [(word, ["", *said, ""]) for word, known in dictionary.items() for said in known]
    letters = model.spell([word for word, _ in pairs])
    phonemes = up.Ragged.from_list([[*map(model.phonemes.index, said)] for _, said in pairs])
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(pairs)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, len(batches) + 1, pct_start=0.15
    )
    for rows in (progress := tqdm(batches, "training", unit="batch")):
        optimizer.zero_grad()
        loss = model.loss(letters[rows], phonemes[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)


def word_error(model: Pronouncer, step: Step, dictionary: Dictionary, beam: int) -> float:
    """The share of words for which the best hypothesis is none of their pronunciations."""
    words, wrong = list(dictionary), 0
    for start in tqdm(range(0, len(words), BATCH), "decoding", unit="batch"):
        batch = words[start : start + BATCH]
        guesses = zip(batch, model.pronounce(step, batch, beam), strict=True)
        wrong += sum(guess not in dictionary[word] for word, guess in guesses)
    return wrong / len(words)


def report(model: Pronouncer, dictionary: Dictionary, beam: int) -> None:
    def measure(name: str, step: Step, note: str = "") -> None:
        model.pronounce(step, list(dictionary)[:BATCH], beam)  # so that compiling is not timed
        start = time.perf_counter()
        error = word_error(model, step, dictionary, beam)
        print(f"{name:10} word error {error:.2%} in {time.perf_counter() - start:.2f} s{note}")

    measure("as trained", model.step)
    examples = model.encode(model.spell(list(dictionary)[:1]))
    compiled = up.compile(model.step, torch.tensor([BOUNDARY]), *examples)
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("float32", "bfloat16", "int8"):
            compiled.freeze(precision).save(path := Path(folder, "decoder.step"))
            measure(precision, up.load(path), f", from a file of {path.stat().st_size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn to pronounce English words.")
    parser.add_argument("dictionary", type=Path, help="cmudict.dict, which may be gzipped")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--width", type=int, default=96, help="of each direction of the encoder")
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validate", action="store_true", help="measure on a tenth other than the test words"
    )
    args = parser.parse_args()
    if min(args.epochs, args.width, args.beam) < 1:
        parser.error("--epochs, --width and --beam must be at least 1")
    try:
        dictionary = read(args.dictionary)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    training, held_out = split(dictionary, args.validate)
    if not training or not held_out:
        sys.exit(f"{args.dictionary} has {len(dictionary)} words: too few to hold a tenth out.")

    torch.manual_seed(args.seed)
    phonemes = {phoneme for known in dictionary.values() for said in known for phoneme in said}
    model = Pronouncer(sorted(set("".join(dictionary))), sorted(phonemes), args.width)
    start = time.perf_counter()
    train(model, training, args.epochs)
    print(f"trained on {len(training):,} words in {time.perf_counter() - start:.0f} s")
    print(f"measuring on {len(held_out):,} held-out words")
    report(model, held_out, args.beam)


if __name__ == "__main__":
    main()
