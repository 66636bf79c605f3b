"""How a kernel reads the weights of its products: packed, or for a few tokens, where they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from unpadded.backends.cpu.codegen import BOOL, TYPES, Value
from unpadded.backends.cpu.kernel.frame import Frame, packed_bytes
from unpadded.backends.cpu.kernel.words import pair_rows
from unpadded.backends.cpu.plan import Weight, weight_of
from unpadded.backends.cpu.runtime.dots import COLUMNS, least_depth
from unpadded.backends.cpu.runtime.gemm import panel_width
from unpadded.backends.cpu.runtime.pack import Packing
from unpadded.compiler.ir import Node

FEW_ROWS = 48  # in all of a call's products with one weight, for which packing it does not pay


class Panels(NamedTuple):
    """One group of a weight, as `routine` takes it. Strides are in bytes."""

    routine: str
    address: Value
    term: int
    panel: int


def pack_weights(frame: Frame) -> None:
    f = frame.f
    for weight in frame.plan.weights:
        (groups, k, n), dtype = weight.shape, weight.source.dtype
        _, k_stride, n_stride = _strides(weight)
        with f.when(_is_packed(frame, weight)), f.loop(groups) as group:
            panels = frame.packed(weight) + group * packed_bytes(weight, f.target)
            Packing(_source(frame, weight, group), panels, k_stride, n_stride, k, n).emit(
                f, TYPES[dtype]
            )
        if weight.is_rounded:
            width = panel_width(f.target, dtype.itemsize)
            lines = frame.packed(weight), width * dtype.itemsize
            count = groups * packed_bytes(weight, f.target) // lines[1]
            pair_rows(f, lines, lines, f.constant(count), width, TYPES[dtype])


def emit_for_each_form(
    frame: Frame, product: Node, group: Value, emit: Callable[[Panels], None]
) -> None:
    """The code that is emitted for a form runs only if the weight has that one in this call."""
    if frame.plan.is_packed:
        return emit(_packed_ahead(frame, product, group))
    weight = weight_of(product)
    is_packed = _is_packed(frame, weight)
    with frame.f.when(is_packed):
        emit(_packed(frame, weight, group))
    if unpacked := _unpacked(frame, weight, group):
        with frame.f.when(~is_packed):
            emit(unpacked)


def _is_packed(frame: Frame, weight: Weight) -> Value:
    rows = frame.plan.weights[weight]
    is_repeated = frame.plan.is_single_step  # by a search, which packs for all its steps at once
    if is_repeated or rows is None or not _unpacked(frame, weight, frame.f.constant(0)):
        return frame.f.constant(True, BOOL)
    return frame.tokens > FEW_ROWS // rows


def _packed(frame: Frame, weight: Weight, group: Value) -> Panels:
    itemsize, target = weight.source.dtype.itemsize, frame.f.target
    line, terms = panel_width(target, itemsize) * itemsize, 1 + weight.is_rounded
    address = frame.packed(weight) + group * (packed_bytes(weight, target) // terms)
    return Panels("gemm", address, line, weight.shape[1] // terms * line)


def _packed_ahead(frame: Frame, product: Node, group: Value) -> Panels:
    panels, (groups, _, _, n) = product.args[1].base, product.contraction
    itemsize, nbytes = product.dtype.itemsize, panels.nbytes // groups
    width = panel_width(frame.f.target, itemsize)
    address = frame.tensor(panels) + group * nbytes
    return Panels("gemm", address, width * itemsize, nbytes // (n // width))


def _unpacked(frame: Frame, weight: Weight, group: Value) -> Panels | None:
    (_, k, n), (_, k_stride, n_stride) = weight.shape, _strides(weight)
    itemsize, target = weight.source.dtype.itemsize, frame.f.target
    width, address = panel_width(target, itemsize), _source(frame, weight, group)
    if weight.is_rounded:
        return None
    if k_stride == itemsize and k >= least_depth(target, itemsize) and n >= COLUMNS:
        return Panels("dots", address, k_stride, n_stride)
    if n_stride == itemsize and n % width == 0:  # since `gemm` reads whole panels
        return Panels("gemm", address, k_stride, width * itemsize)
    return None


def _source(frame: Frame, weight: Weight, group: Value) -> Value:
    start = frame.tensor(weight.source) + weight.offset * weight.source.dtype.itemsize
    return start + group * _strides(weight)[0]


def _strides(weight: Weight) -> list[int]:
    return [stride * weight.source.dtype.itemsize for stride in weight.strides]
