"""Handing a kernel's source to Triton. Only this module imports it, and only when it is called."""

from __future__ import annotations

import functools
import hashlib
import importlib
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.triton.elementwise import LIBDEVICE, TYPES
from unpadded.compiler.ir.maps import MAPS
from unpadded.compiler.refusal import Refusal

_OLDEST = (3, 6)
# Triton's own combining functions. Its interpreter knows them, and folds with NumPy in their place.
_FOLDS = {
    "fold_sum": "_sum_combine",
    "fold_prod": "_prod_combine",
    "fold_amax": "_elementwise_max",
    "fold_amin": "_elementwise_min",
}
_NEAREST_BFLOAT16 = "def nearest_bfloat16(x):\n    return x.to(tl.bfloat16).to(tl.float32)\n"
# The backward pass may recompute `a * b + c` with torch and compare, so it must not be fused.
_UNFUSED = {"enable_fp_fusion": False}
STEP_PARAMETER = "first_slot"  # an integer that changes at each launch, and must not be compiled in


class Launchable(Protocol):
    name: str
    text: str
    parameters: dict[str, torch.dtype]  # the pointers, which come first

    def options(self) -> Mapping[str, int | str]:
        """Triton's own, and in capitals the values of the kernel's `tl.constexpr` parameters."""


def import_triton() -> Any:
    advice = "Run `pip install triton`"
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        raise Refusal("needs Triton for this backend, and it is not installed", advice) from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise Refusal(f"needs Triton {oldest} or newer, and finds {triton.__version__}", advice)
    return triton


def is_interpreted() -> bool:
    return bool(import_triton().knobs.runtime.interpret)


@contextmanager
def launching(device: torch.device) -> Iterator[None]:
    # The interpreter computes with NumPy, which would warn of what the spare lanes hold.
    with torch.cuda.device(device if device.type == "cuda" else -1), np.errstate(all="ignore"):
        yield


def pointer(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def launch(kernel: Launchable, programs: int, arguments: Sequence[Tensor | int]) -> None:
    """To be called while `launching`, with each tensor as a `pointer`."""
    run = _function(kernel.text, kernel.name, is_interpreted())[(programs,)]
    try:
        run(*arguments, **kernel.options(), **_UNFUSED)
    except import_triton().OutOfResources as error:
        sizes = f"it needs {error.required} of {error.name}, and the limit is {error.limit}"
        raise Refusal(f"is too wide for this GPU: {sizes}") from None


def compile_for(kernel: Launchable, capability: int) -> Any:
    """Triton's `CompiledKernel` for an NVIDIA architecture, such as 90. This needs no GPU."""
    triton = import_triton()
    language = importlib.import_module("triton.language")
    function, options = _function(kernel.text, kernel.name, False), dict(kernel.options())
    constants = {name: options.pop(name) for name in function.arg_names if name.isupper()}
    signature = {name: "constexpr" if name in constants else "i32" for name in function.arg_names}
    for name, dtype in kernel.parameters.items():
        signature[name] = f"*{getattr(language, TYPES[dtype].removeprefix('tl.')).mangle()}"
    # What a launch finds out about the tensors that torch allocates.
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(kernel.parameters))}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, options | _UNFUSED)


@functools.lru_cache(maxsize=512)
def _function(text: str, name: str, interpreted: bool) -> Any:
    triton, language = import_triton(), importlib.import_module("triton.language")
    scope = {ours: getattr(language.standard, theirs) for ours, theirs in _FOLDS.items()}
    if interpreted:
        decorate = triton.jit
        functions = {f: _with_torch(MAPS[op]) for op, f in LIBDEVICE.items()}
        scope["libdevice"] = SimpleNamespace(**functions)
        # The interpreter's own conversion truncates, where a GPU's rounds.
        scope["nearest_bfloat16"] = _with_torch(lambda x: x.bfloat16().float())
    else:
        decorate = triton.JITFunction
        scope = {ours: decorate(fold.fn) for ours, fold in scope.items()}
        scope["libdevice"] = importlib.import_module("triton.language.extra.libdevice")
        scope["nearest_bfloat16"] = decorate(_define(_NEAREST_BFLOAT16, "nearest_bfloat16", {}))
    return decorate(_define(text, name, scope), do_not_specialize=[STEP_PARAMETER])


def _define(text: str, name: str, scope: Mapping[str, Any]) -> Any:
    # Triton reads a function's source through `inspect`, which looks here before it looks on disk.
    path = f"<unpadded {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    names = {"__name__": __name__, "tl": importlib.import_module("triton.language"), **scope}
    exec(compile(text, path, "exec", dont_inherit=True), names)
    return names[name]


def _with_torch(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """The interpreter has no libdevice, so there torch stands in for each of its functions."""

    def interpret(*args: Any) -> Any:
        result = function(*(torch.from_numpy(arg.handle.data.copy()) for arg in args)).numpy()
        like = args[0]
        return type(like)(type(like.handle)(result, like.handle.dtype), like.type)

    return interpret
