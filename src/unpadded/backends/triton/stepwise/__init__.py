"""The stepwise form: at each step, products in cuBLAS and generated kernels between them.

Nothing stays on chip from one launch to the next, so no size is too large.
"""

from unpadded.backends.triton.stepwise.launches import Stepwise

__all__ = ["Stepwise"]
