"""Paddle's names for devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CPUPlace:
    @property
    def device(self) -> torch.device:
        return torch.device("cpu")


@dataclass(frozen=True)
class CUDAPlace:
    index: int

    def __post_init__(self) -> None:
        if not 0 <= self.index < torch.cuda.device_count():
            raise ValueError(
                f"CUDAPlace({self.index}) does not exist: torch sees {torch.cuda.device_count()} "
                "CUDA devices. Use fluid.CPUPlace()."
            )

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.index)


Place = CPUPlace | CUDAPlace


def device_of(place: Place) -> torch.device:
    if not isinstance(place, Place):
        raise TypeError(f"place must be a CPUPlace or a CUDAPlace, not {type(place).__name__}.")
    return place.device


def cpu_places(device_count: int | None = None) -> list[CPUPlace]:
    """One place unless more are asked for: torch spreads each op over the cores by itself."""
    return [CPUPlace()] * (1 if device_count is None else device_count)


def cuda_places(device_ids: Sequence[int] | None = None) -> list[CUDAPlace]:
    return [CUDAPlace(index) for index in ([0] if device_ids is None else device_ids)]


def get_cuda_device_count() -> int:
    """How many devices a program is spread over, which is one at most."""
    return min(torch.cuda.device_count(), 1)


def is_compiled_with_cuda() -> bool:
    """Whether `CUDAPlace(0)` can be used."""
    return torch.cuda.is_available()
