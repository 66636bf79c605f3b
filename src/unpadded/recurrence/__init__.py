"""What is done with a step: `scan`, `compile`, decoding, `explain` and `check`."""

from unpadded.recurrence.check import check
from unpadded.recurrence.compile import compile
from unpadded.recurrence.decoding import beam_search, generate
from unpadded.recurrence.explain import explain
from unpadded.recurrence.scan import scan

__all__ = ["beam_search", "check", "compile", "explain", "generate", "scan"]
