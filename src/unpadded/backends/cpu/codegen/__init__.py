"""Writing LLVM IR."""

from unpadded.backends.cpu.codegen.functions import RANGE_BODY, Function, Module, Variable
from unpadded.backends.cpu.codegen.values import (
    BFLOAT16,
    BOOL,
    BYTE,
    INT,
    INT8,
    INT32,
    POINTER,
    TYPES,
    Type,
    Value,
)

__all__ = [
    "BFLOAT16",
    "BOOL",
    "BYTE",
    "INT",
    "INT8",
    "INT32",
    "POINTER",
    "RANGE_BODY",
    "TYPES",
    "Function",
    "Module",
    "Type",
    "Value",
    "Variable",
]
