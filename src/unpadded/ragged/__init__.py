"""Batches of sequences stored flat, with offsets and no padding."""

from unpadded.ragged import guards as guards  # installs them
from unpadded.ragged import tree as tree  # registers the pytree node
from unpadded.ragged.container import Ragged, checked_offsets

__all__ = ["Ragged", "checked_offsets"]
