"""A step's program apart from the Python that it came from, and the forms that it is stored in."""

from unpadded.export.program import FrozenProgram, Interface, LeafType

__all__ = ["FrozenProgram", "Interface", "LeafType"]
