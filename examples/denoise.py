"""Learns to take noise out of a signal, and then streams it a frame at a time.

    python examples/denoise.py

The signals are made up: tones that glide, under white noise. A two-layer LSTM is trained on whole
signals of different lengths. It is then frozen as one step, which serves each frame as it arrives.
"""

import argparse
import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import unpadded as up

FRAME, BATCH = 16, 32  # samples in a frame, and signals in a batch
State = tuple[Tensor, Tensor]


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.output = up.nn.LSTM(FRAME, width, num_layers=2), nn.Linear(width, FRAME)
        self.lstm_step = self.lstm.as_step()

    def forward(self, signals: up.Ragged) -> up.Ragged:
        return self.output(self.lstm(signals)[0])

    def step(self, frame: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = self.lstm_step(frame, state)
        return self.output(y), state


def tone(frames: int) -> Tensor:
    """`[frames, FRAME]`. Its period wanders between 10 and 40 samples."""
    start, pace, phase = (2 * math.pi * torch.rand(3, dtype=torch.float64)).tolist()
    wander = (start + 2e-4 * pace * torch.arange(frames * FRAME, dtype=torch.float64)).sin()
    return (phase + (2 * math.pi / (25 + 15 * wander)).cumsum(0)).sin().float().view(-1, FRAME)


def noisy(clean: Tensor) -> Tensor:
    return clean + 0.5 * torch.randn_like(clean)


def decibels(estimate: Tensor, clean: Tensor) -> float:
    return 10 * math.log10(clean.square().mean() / F.mse_loss(estimate, clean))


def train(model: Denoiser, batches: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, batches + 1)
    for _ in trange(batches, desc="training", unit="batch"):
        clean = up.Ragged.from_list([tone(n) for n in torch.randint(10, 80, (BATCH,)).tolist()])
        optimizer.zero_grad()
        F.mse_loss(model(noisy(clean)), clean).backward()
        optimizer.step()
        schedule.step()


def stream(step: up.FrozenStep, frames: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """The cleaned frames, and the microseconds that each took."""
    step(frames[:1], state)  # the first frame compiles
    cleaned, took = torch.empty_like(frames), []
    for at, frame in enumerate(frames.split(1)):
        start = time.perf_counter()
        y, state = step(frame, state)
        took.append(1e6 * (time.perf_counter() - start))
        cleaned[at] = y
    return cleaned, torch.tensor(took)


def main() -> None:
    parser = argparse.ArgumentParser(description="Denoise a signal as it streams.")
    parser.add_argument("--batches", type=int, default=1500, help="to train on")
    parser.add_argument("--frames", type=int, default=10_000, help="to stream")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.batches, args.frames, args.width) < 1:
        parser.error("--batches, --frames and --width must be at least 1")

    torch.manual_seed(args.seed)
    train(model := Denoiser(args.width), args.batches)
    frames, state = noisy(clean := tone(args.frames)), model.lstm_step.init_state(1)
    print(f"{'input':8} {decibels(frames, clean):5.2f} dB")
    compiled = up.compile(model.eval().step, frames[:1], state)
    for precision in ("float32", "bfloat16", "int8"):
        cleaned, took = stream(compiled.freeze(precision), frames, state)
        print(
            f"{precision:8} {decibels(cleaned, clean):5.2f} dB; a frame takes {took.median():.1f} "
            f"us at the median, {took.quantile(0.99):.1f} at 99%, and {took.max():.0f} at worst"
        )


if __name__ == "__main__":
    main()
