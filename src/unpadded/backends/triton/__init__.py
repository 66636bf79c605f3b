"""The `triton` backend: a loop as one GPU kernel, or a few a step. It imports without Triton."""

from unpadded.backends.triton.runner import TritonLoop

__all__ = ["TritonLoop"]
