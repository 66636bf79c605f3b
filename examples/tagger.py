"""Trains a part-of-speech tagger: a BiLSTM over words, fed by a BiLSTM over their characters.

    python examples/tagger.py en_ewt-ud-train.conllu en_ewt-ud-test.conllu

Any Universal Dependencies treebank will do. These two files are at
https://github.com/UniversalDependencies/UD_English-EWT. For several processes, replace `python`
with `torchrun --standalone --nproc-per-node 2`.
"""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import conllu
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader
from tqdm import tqdm

import unpadded as up

UNKNOWN = 0
Sample = tuple[Tensor, list[list[int]], Tensor]  # the ids of words, characters and tags


class Tagger(nn.Module):
    def __init__(self, word_counts: Tensor, characters: int, tags: int) -> None:
        super().__init__()
        # Rare words are often hidden in training, which teaches the model to read spellings.
        self.word_dropout = nn.Buffer(0.25 / (0.25 + word_counts))
        self.embed_word = nn.Embedding(len(word_counts), 64)
        nn.init.normal_(self.embed_word.weight, std=0.1)  # or a rare word stays mostly noise
        self.embed_character = nn.Embedding(characters, 32)
        self.read_word = up.nn.LSTM(32, 48, bidirectional=True)
        self.read_sentence = up.nn.LSTM(64 + 2 * 48, 100, bidirectional=True)
        self.dropout = nn.Dropout(0.25)
        self.classify = nn.Linear(2 * 100, tags)

    def forward(self, words: up.Ragged, characters: up.Ragged) -> up.Ragged:
        """From `[batch, word*]` and `[batch, word*, character*]` to `[batch, word*, tags]`."""
        if self.training:
            chance = F.embedding(words, self.word_dropout[:, None]).squeeze(-1)
            words = words.masked_fill(torch.rand_like(chance) < chance, UNKNOWN)
        rightward, leftward = self.read_word(self.embed_character(characters))[0].chunk(2, dim=-1)
        vectors = torch.cat([self.embed_word(words), rightward.last(), leftward.first()], dim=-1)
        in_context, _ = self.read_sentence(self.dropout(vectors))
        return self.classify(self.dropout(in_context))


class Vocabulary:
    def __init__(self, sentences: list[conllu.Sentence]) -> None:
        words = [word for sentence in sentences for word in sentence.words]
        counts = Counter(word.lower() for word in words)
        self.word_counts = torch.tensor([0, *counts.values()])
        self.words, self.characters = number(counts), number("".join(words))
        self.tags = number(tag for sentence in sentences for tag in sentence.tags)

    def encode(self, sentence: conllu.Sentence) -> Sample:
        return (
            torch.tensor([self.words.get(word.lower(), UNKNOWN) for word in sentence.words]),
            [[self.characters.get(letter, UNKNOWN) for letter in word] for word in sentence.words],
            torch.tensor([self.tags.get(tag, UNKNOWN) for tag in sentence.tags]),
        )


def number(items: Iterable[str]) -> dict[str, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items), UNKNOWN + 1)}


def train_epoch(model: nn.Module, schedule: LinearLR, batches: Iterable[Any]) -> None:
    model.train()
    for *inputs, tags in batches:
        model.zero_grad()
        losses = F.cross_entropy(model(*inputs), tags, reduction="none")
        up.data.global_token_mean(losses).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        schedule.optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, batches: Iterable[Any]) -> float:
    model.eval()
    hits = [(model(*inputs).argmax(-1) == tags) & (tags != UNKNOWN) for *inputs, tags in batches]
    return torch.cat(hits).float().mean().item()


class OnnxTagger(nn.Module):
    """Exports a tagger, and runs the file. A `Ragged` goes in as its tokens and its offsets."""

    def __init__(self, model: nn.Module, example: tuple[up.Ragged, up.Ragged], path: Path) -> None:
        import onnxruntime

        super().__init__()
        any_size = {0: torch.export.Dim.DYNAMIC}
        shapes = ([any_size, any_size], [[any_size, any_size], any_size])
        torch.onnx.export(model.eval(), example, path, dynamic_shapes=shapes, verbose=False)
        self.session = onnxruntime.InferenceSession(path)

    def forward(self, words: up.Ragged, characters: up.Ragged) -> up.Ragged:
        parts = words.values, words.offsets, characters.flat_values, characters.values.offsets
        pairs = zip(self.session.get_inputs(), (*parts, characters.offsets), strict=True)
        scores, offsets = self.session.run(None, {given.name: t.numpy() for given, t in pairs})
        return up.Ragged.from_offsets(scores, offsets)


def save(path: Path, epoch: int, parts: dict[str, Any]) -> None:
    # Written aside first, so that a crash cannot leave half a checkpoint.
    torch.save({"epoch": epoch} | {k: part.state_dict() for k, part in parts.items()}, f"{path}~")
    os.replace(f"{path}~", path)


def resume(path: Path, parts: dict[str, Any]) -> int:
    saved = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["epoch"]


def join_workers() -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and would hand out the addresses of dead workers.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def main(
    argv: list[str] | None = None,
    make_model: Callable[..., nn.Module] = Tagger,
    collate: Callable[..., Any] = up.data.collate,
) -> None:
    parser = argparse.ArgumentParser(description="Train a part-of-speech tagger.")
    parser.add_argument("train", help="a .conllu or .conllu.gz file to learn from")
    parser.add_argument("test", help="one to measure accuracy on")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=512, help="in one process's batch")
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from")
    parser.add_argument("--onnx", type=Path, help="export to this file, and measure that too")
    args = parser.parse_args(argv)
    try:
        train, test = conllu.read(args.train), conllu.read(args.test)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    if dist.is_torchelastic_launched():
        join_workers()
    torch.manual_seed(args.seed)
    known = Vocabulary(train)
    lengths = [len(sentence.words) for sentence in train]
    sampler = up.data.TokenBatchSampler(lengths, args.max_tokens, seed=args.seed)
    batches = DataLoader([*map(known.encode, train)], batch_sampler=sampler, collate_fn=collate)
    test_batches = DataLoader([*map(known.encode, test)], 256, collate_fn=collate)
    model = make_model(known.word_counts, len(known.characters) + 1, len(known.tags) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    schedule = LinearLR(optimizer, 1.0, 0.0, total_iters=args.epochs * len(batches))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    done = resume(args.checkpoint, parts) if args.checkpoint and args.checkpoint.exists() else 0
    replica = DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(done + 1, args.epochs + 1):
        sampler.set_epoch(epoch)
        # Each rank has its own dropout, and a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((args.seed, epoch, sampler.rank)))
        start = time.perf_counter()
        progress = tqdm(batches, f"epoch {epoch}", leave=False, disable=sampler.rank > 0)
        train_epoch(replica, schedule, progress)
        seconds = time.perf_counter() - start
        if sampler.rank == 0:
            if args.checkpoint:
                save(args.checkpoint, epoch, parts)
            score = accuracy(model, test_batches)
            print(f"epoch {epoch}: {seconds:.1f} s, test accuracy {score:.2%}", flush=True)
    if args.onnx and sampler.rank == 0:
        exported = OnnxTagger(model, tuple(collate([known.encode(train[0])] * 2)[:2]), args.onnx)
        print(f"in ONNX Runtime: test accuracy {accuracy(exported, test_batches):.2%}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
