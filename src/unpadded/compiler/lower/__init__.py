"""What each ATen op means, in terms of the IR or of simpler ops.

An op that is in neither table falls back on torch's own decomposition of it.
"""

from unpadded.compiler.lower import (
    fused_cells,
    max_pooling,
    normalization,
    pointwise,
    primitives,
    products,
    reductions,
    resampling,
)
from unpadded.compiler.lower.complex_numbers import complex_decomposition
from unpadded.compiler.lower.indexing import one_hot, shape_from_values
from unpadded.compiler.lower.layers import RECURRENT_LAYERS
from unpadded.compiler.lower.linalg import RAISING, SMALL_MATRICES
from unpadded.compiler.lower.random import Draw, is_random, run_random
from unpadded.compiler.lower.tables import DECOMPOSITIONS, PRIMITIVES

__all__ = [
    "DECOMPOSITIONS",
    "PRIMITIVES",
    "RAISING",
    "RECURRENT_LAYERS",
    "SMALL_MATRICES",
    "Draw",
    "complex_decomposition",
    "fused_cells",
    "is_random",
    "max_pooling",
    "normalization",
    "one_hot",
    "pointwise",
    "primitives",
    "products",
    "reductions",
    "resampling",
    "run_random",
    "shape_from_values",
]
