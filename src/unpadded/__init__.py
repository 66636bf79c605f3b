"""Recurrence over ragged batches, for PyTorch."""

from unpadded import data, nn
from unpadded.errors import CompileError, FallbackWarning, RecompileWarning
from unpadded.ragged import Ragged
from unpadded.ragged.rnn_utils import (
    PackedSequence,
    invert_permutation,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpack_sequence,
    unpad_sequence,
)
from unpadded.recurrence import beam_search, check, compile, explain, generate, scan
from unpadded.steps.compiled import CompiledStep
from unpadded.steps.frozen import FrozenStep, load

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "CompiledStep",
    "FallbackWarning",
    "FrozenStep",
    "PackedSequence",
    "Ragged",
    "RecompileWarning",
    "beam_search",
    "check",
    "compile",
    "data",
    "explain",
    "generate",
    "invert_permutation",
    "load",
    "nn",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "scan",
    "unpack_sequence",
    "unpad_sequence",
]
