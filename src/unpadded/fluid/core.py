"""The names that programs take from `fluid.core`."""

from types import SimpleNamespace

import torch

from unpadded.fluid.errors import EnforceNotMet, EOFException, unsupported_names
from unpadded.fluid.lod_tensor import LoDTensor
from unpadded.fluid.places import CPUPlace, CUDAPlace, get_cuda_device_count, is_compiled_with_cuda
from unpadded.fluid.scope import Scope

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "EOFException",
    "EnforceNotMet",
    "LoDTensor",
    "Scope",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]
__getattr__ = unsupported_names(__name__)

VarDesc = SimpleNamespace(
    VarType=SimpleNamespace(
        BOOL=torch.bool,
        **{f"FP{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
        **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
        UINT8=torch.uint8,
    )
)
