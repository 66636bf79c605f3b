"""A running mean, where Paddle keeps it."""

from unpadded.fluid.metrics import WeightedAverage

__all__ = ["WeightedAverage"]
