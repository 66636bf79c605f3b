"""Every private torch API that the library relies on, so that an upgrade has one file to check."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import is_fake as _is_fake
from torch.autograd.function import _SingleLevelFunction
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import GetAttrKey, register_pytree_node

__all__ = ["GetAttrKey", "register_pytree_node"]

Op: TypeAlias = "torch._ops.OpOverload[..., Any]"

without_function_modes = torch._C.DisableTorchFunction
# Ops skip autograd, and its records of views and versions, which take longer than a small op does.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
without_transforms = temporarily_clear_interpreter_stack
MODULE_TENSORS = ("_parameters", "_buffers")
MODULE_MEMBERS = (*MODULE_TENSORS, "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_FIELDS = vars(nn.Module()).keys() - {"training"}
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
LAZY_ZEROS = torch.ops.aten._efficientzerotensor.default
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # by a transform of torch.func
is_functional = torch._is_functional_tensor
is_profiling = torch._C._autograd._profiler_enabled
# From a shape, strides and a dtype. It keeps the GIL, and is several times as quick as `empty`.
empty_on_cpu: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports dynamo, which takes seconds


class Function(torch.autograd.Function):
    """With a type for `apply`."""

    apply: ClassVar[Callable[..., Any]]


def is_autocasting(device: torch.device) -> bool:
    if not is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@functools.cache
def op_name(op: Op) -> str:
    """`add` for `aten.add.Tensor`. An op from outside ATen keeps its namespace."""
    return op._schema.name.removeprefix("aten::")


@functools.cache
def written_arguments(op: Op) -> list[tuple[int, str]]:
    """The position and name of each argument whose values `op` changes in place."""
    arguments = enumerate(() if torch.Tag.inplace_view in op.tags else op._schema.arguments)
    return [(at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def defaults_of(op: Op) -> list[Any]:
    """Those of the positional arguments, up to the last float. A mode is not given a default."""
    defaults = [a.default_value for a in op._schema.arguments if not a.kwarg_only]
    return defaults[: max((at + 1 for at, x in enumerate(defaults) if type(x) is float), default=0)]


def torch_decomposition(op: Op) -> Callable[..., Any] | None:
    """torch's own definition of `op` in terms of other ops."""
    return torch._decomp.decomposition_table.get(op) or getattr(op, "impl_aten", None)


def differentiate(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], create_graph: bool = False
) -> tuple[Tensor | None, ...]:
    """The gradients of `inputs`, from pairs of an output and its cotangent.

    `torch.autograd.grad` would import sympy, and switch function modes off.
    """
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs or not inputs:
        return (None,) * len(inputs)
    outputs, cotangents = zip(*pairs, strict=True)
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        outputs, cotangents, True, create_graph, tuple(inputs), True, accumulate_grad=False
    )


def is_transforming() -> bool:
    """Whether something is at work that has to see every op: torch.func, a tracer, a mode."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or torch._C._len_torch_dispatch_stack() > 0
        or (torch._C._len_torch_function_stack() > 0 and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """The mode that sets a default device does not count, since it changes no value."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that holds the values, from under the transforms of torch.func."""
    while is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def overrides_ops(cls: type[Tensor]) -> bool:
    """Whether ops on tensors of this class run code of the class's own."""
    if cls is Tensor:
        return False
    off: tuple[Any, Any] = (torch._C._disabled_torch_function_impl, Tensor.__torch_dispatch__)
    return (cls.__torch_function__, cls.__torch_dispatch__) != off


def with_same_data(tensor: Tensor) -> Tensor:
    """Another object of the same class, with no history."""
    with torch.inference_mode(tensor.is_inference()):
        return Tensor._make_subclass(type(tensor), tensor.detach(), tensor.requires_grad)


def has_cached_parametrizations(module: Any) -> bool:
    """torch finds them by the module's `id`."""
    is_module = issubclass(type(module), nn.Module)
    return bool(parametrize._cache_enabled) and is_module and parametrize.is_parametrized(module)


def cached_parametrizations(module: nn.Module) -> dict[str, Tensor]:
    """The weights that `module` keeps for as long as a `parametrize.cached()` block lasts."""
    if not has_cached_parametrizations(module):
        return {}
    names: Any = module.parametrizations
    return {name: getattr(module, name) for name in names}


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The table itself, in which a buffer may be `None`."""
    return module._buffers


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in MODULE_HOOKS)


def refresh_weights(module: nn.Module) -> None:
    """Pruning and the older norms work a weight out in a hook, when the module is called."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (prune.BasePruningMethod, SpectralNorm, WeightNorm)):
            hook(module, ())


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hides what runs here from `torch.utils.checkpoint`, which counts the tensors saved."""
    autograd: Any = torch._C._autograd
    hidden = []
    try:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            hidden.append(hooks)
        yield
    finally:
        for hooks in reversed(hidden):
            autograd._push_saved_tensors_default_hooks(*hooks)


def version_of(tensor: Tensor) -> int:
    """A number that changes when `tensor` is written to, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def is_special(grad: Tensor | None) -> bool:
    """Whether `grad` is of a subclass, or stands for many, as in a vectorised Jacobian."""
    return grad is not None and (type(grad) is not Tensor or not torch._C._has_storage(grad))


def lock_that_survives_fork() -> threading.RLock:
    """A fork waits for it, since in the child no thread would be left to finish and release it."""
    lock = threading.RLock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


_patch_lock = lock_that_survives_fork()


@contextmanager
def rewriting_function_arguments(rewrite: Callable[[Any], Any]) -> Iterator[None]:
    """Passes the arguments of this thread's `autograd.Function.apply` calls through `rewrite`.

    No mode sees those calls. Up to torch 2.13, `apply` reaches the base class through `super()`, so
    a patch there also catches an `apply` that was bound to a name beforehand. Later it is native
    code, and such a call is missed.
    """
    thread: int | None = threading.get_ident()
    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    base: Any = _SingleLevelFunction if is_python else torch.autograd.Function

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            args = rewrite(args)
        inner = outer.__get__(None, cls) if outer else super(base, cls).apply
        return inner(*args, **kwargs)

    with _patch_lock:
        outer = vars(base).get("apply")
        base.apply = classmethod(apply)
        try:
            yield
        finally:
            thread = None  # since the patch itself may have been bound to a name
            if outer:
                base.apply = outer
            else:
                del base.apply


@contextmanager
def rewriting_transformed_tensors(rewrite: Callable[[Any], Any]) -> Iterator[None]:
    """Passes this thread's tensors through `rewrite` before torch.func wraps them, unseen."""
    thread = threading.get_ident()

    def wrap(usual: Callable[..., Tensor], tensor: Tensor, *args: Any) -> Tensor:
        return usual(rewrite(tensor) if threading.get_ident() == thread else tensor, *args)

    with _patch_lock, ExitStack() as stack:
        for module, name in ((eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")):
            stack.callback(setattr, module, name, usual := getattr(module, name))
            setattr(module, name, functools.partial(wrap, usual))
        yield


@functools.cache
def parallel_for_address() -> int:
    """The C function `torch_parallel_for(begin, end, grain, body, context)`."""
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    in_wheel = Path(torch.__file__).parent / "lib" / name
    # Conda keeps it elsewhere. But torch has loaded it, so there its bare name finds it.
    library = ctypes.CDLL(str(in_wheel) if in_wheel.exists() else name)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


in_node = ContextVar("in_node", default=False)  # whether a node of dynamo's graph is running
assume: Callable[[Any], None] = torch._check  # of sizes, in a graph that checks it when it runs
assert_in_graph = torch._assert_async
traceable_assert = torch._assert


def _fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_faking() -> bool:
    return _fake_mode() is not None


def is_fake(value: object) -> bool:
    return issubclass(type(value), Tensor) and _is_fake(value)


def is_traced_data(tensor: Tensor) -> bool:
    """Whether `torch.jit.trace` is at work, and `tensor` depends on the values of its inputs."""
    if not torch._C._is_tracing():
        return False
    pending, seen = [vars(torch._C)["_get_value_trace"](tensor)], set[int]()
    while pending:
        node = (value := pending.pop()).node()
        if node.kind() == "prim::Param":
            return True
        if value.unique() not in seen and node.kind() not in ("aten::size", "prim::GetAttr"):
            seen.add(value.unique())
            pending += node.inputs()
    return False


def is_exporting_to_onnx() -> bool:
    """With the exporter that is built on `torch.export`."""
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return is_exporting and torch.onnx.is_in_onnx_export()


def new_size() -> Any:
    """A size of which nothing is known, but that it is not one that broadcasts."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    _constrain_range_for_size(size := _fake_mode().shape_env.create_unbacked_symint(), min=2)
    return size


def excuse_unreturned_sizes() -> None:
    """Dynamo expects each size that a node reads from data to show in that node's results."""
    sizes = _fake_mode().shape_env
    sizes.ignorable_fresh_unbacked_symbols.extend(sizes.pending_fresh_unbacked_symbols)


def scan_operator(*args: Any) -> Any:
    """`(step, init, xs, constants)`, all flat. Nothing is handed to dynamo."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(*args)


def never_compile_from(code: CodeType) -> None:
    """Dynamo starts no graph at this code, or at what it calls. It may still trace into it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


@contextmanager
def outside_the_graph() -> Iterator[None]:
    """While a graph is traced, lets ops run on real tensors, unseen."""
    from torch._dispatch.python import no_python_dispatcher
    from torch.fx import _symbolic_trace as fx

    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.callback(
                torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack()
            )
        stack.enter_context(_disable_current_modes())
        stack.enter_context(no_python_dispatcher())
        # The exporter patches these, to note each module that is called.
        for name, own in (
            ("__call__", fx._orig_module_call),
            ("__getattr__", fx._orig_module_getattr),
        ):
            stack.callback(setattr, nn.Module, name, vars(nn.Module)[name])
            setattr(nn.Module, name, own)
        yield
