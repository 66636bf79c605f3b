"""The dtypes that a loop does not compute in, and the real ones that carry them through it.

Half precision is carried in float32. A complex tensor is carried as its real part and then its
imaginary part, so that each is contiguous in a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, ancestors, build
from unpadded.compiler.ir.node import intern
from unpadded.compiler.record.trace import Arguments, Recording, Trace

HALF = {torch.float16, torch.bfloat16}


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype.to_real()


def carried(tensor: Tensor, dtype: torch.dtype, axis: int = 1) -> Tensor:
    """`tensor` in the `dtype` of its node. The parts of a complex one lie along a new `axis`."""
    if tensor.is_complex():
        return torch.stack([tensor.real, tensor.imag], axis)
    return tensor.float() if tensor.dtype in HALF and dtype is torch.float32 else tensor


def restored(tensor: Tensor, dtype: torch.dtype, axis: int = 1) -> Tensor:
    """Undoes `carried`, for a tensor that was of `dtype`."""
    return torch.complex(*tensor.unbind(axis)) if dtype.is_complex else tensor.to(dtype)


def in_carriers(recording: Recording, widens: bool) -> Trace:
    """Half precision is left as it is, unless this `widens`."""
    trace, tensors = recording.trace, recording.inputs
    inputs = [*trace.inputs, *filter(None, trace.cotangents)]
    is_complex = {node for node in inputs if node in tensors and tensors[node].is_complex()}
    given = {node: _widened(node, ()) if widens else node for node in inputs}
    # A recording has a complex number's parts side by side, as torch has.
    done = {old: _interleaved(new) if old in is_complex else new for old, new in given.items()}
    roots = [*trace.outputs, *trace.gradients.values(), *filter(None, [trace.error_flag])]
    for node in ancestors(roots, done):
        args = [done[arg] for arg in node.args]
        is_half = widens and any(each.dtype in HALF for each in (node, *node.args))
        done[node] = (
            _widened(node, args, recording.casts) if is_half else build.with_args(node, args)
        )
    pairs = zip(trace.outputs, recording.outputs, strict=True)
    outputs = [_planar(done[node]) if t.is_complex() else done[node] for node, t in pairs]
    return replace(
        trace,
        arguments=Arguments(*([given[node] for node in part] for part in trace.arguments)),
        weights=[given[node] for node in trace.weights],
        ys=outputs[: len(trace.ys)],
        next_states=outputs[len(trace.ys) :],
        cotangents=[node and given[node] for node in trace.cotangents],
        gradients={
            given[node]: _planar(done[g]) if node in is_complex else done[g]
            for node, g in trace.gradients.items()
        },
        error_flag=trace.error_flag and done[trace.error_flag],
    )


def _interleaved(node: Node) -> Node:
    half = node.size // 2
    return build.concat([build.columns(node, 1, at, at + half) for at in (0, half)], half)


def _planar(node: Node) -> Node:
    return build.concat([build.view(node, Layout.of([node.size // 2], [2], at)) for at in (0, 1)])


def _widened(node: Node, args: Sequence[Node], casts: Container[Node] = ()) -> Node:
    """Only the `casts` that the step itself asks for round to half precision."""
    dtype, attr = carrier_of(node.dtype), node.attr
    if node.is_map("cast"):
        wide = build.cast(args[0], dtype)
        return _rounded(wide, node.dtype) if node.dtype in HALF and node in casts else wide
    if node.kind == "literal":
        return build.literal(torch.frombuffer(bytearray(node.data), dtype=node.dtype).float())
    if node.kind == "opaque":
        attr = replace(node.function, compute=partial(_in_half_precision, node))
    return intern(node.kind, tuple(args), attr, node.size, dtype, node.rate, node.ragged_axis)


def _in_half_precision(node: Node, *values: Tensor) -> Tensor:
    """Its options may name the dtype, so torch's function is given what it was recorded with."""
    pairs = zip(values, node.args, strict=True)
    return node.function.compute(*(t.to(arg.dtype) for t, arg in pairs)).to(carrier_of(node.dtype))


def _rounded(x: Node, dtype: torch.dtype) -> Node:
    """The nearest number that `dtype` has."""
    limits = torch.finfo(dtype)
    digits, apply = -math.log2(limits.eps), build.apply
    number: Callable[[float], Node] = partial(build.constant, size=x.size, dtype=x.dtype)
    power = apply("sub", apply("floor", apply("log2", apply("abs", x))), number(digits))
    least = max(math.log2(limits.tiny) - digits, math.log2(torch.finfo(x.dtype).tiny))
    unit = apply("exp2", apply("minimum", apply("maximum", power, number(least)), number(120)))
    nearest = apply("mul", apply("round", apply("div", x, unit)), unit)
    overflows = apply("lt", number(limits.max), apply("abs", nearest))
    return apply("where", overflows, apply("copysign", number(math.inf), x), nearest)
