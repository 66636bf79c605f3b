"""Checking that a step treats each row alone, so that its graph for one row holds for any batch.

Two checks compare a recording of one row with a recording of several, and each finds what the
other misses: a dependence that the sample's values hide, and a use of the number of rows. The last
runs the step on as many rows as the call has, and on many more.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, Rate, ancestors, build
from unpadded.compiler.ir.evaluate import Rows, Values, evaluate, flat
from unpadded.compiler.ir.linearity import nonlinear_nodes
from unpadded.compiler.record.batch_probe import (
    BatchProbe,
    counts_its_rows,
    jittered,
    largest_batch,
)
from unpadded.compiler.record.run import PROBE_ROWS, Sample, TensorStep, record
from unpadded.compiler.record.storages import as_real
from unpadded.compiler.record.trace import Recording, Trace
from unpadded.compiler.refusal import Refusal

_JITTERED_RUNS = 12


def record_for_any_batch(step: TensorStep, sample: Sample) -> Recording:
    """The recording of one row, with the `stream` that `observe` gives."""
    batch = record(step, sample)
    single = record(step, sample, batch)
    if not _reads_the_same(single, batch):
        raise Refusal("reads other tensors from one call to the next", "Carry them in the state")
    rows = Rows(PROBE_ROWS, sample.tensors.xs[0].device, batch.owners)
    with torch.no_grad():
        _check_dependence(batch, rows)
        if not _agree(single, batch, rows):
            raise counts_its_rows()
    _check_larger_batches(step, sample, single, batch)
    return single._replace(stream=batch.stream)


def _check_larger_batches(
    step: TensorStep, sample: Sample, single: Recording, batch: Recording
) -> None:
    largest, tolerance = largest_batch(single, batch), _tolerance(single.trace)
    generator = np.random.default_rng(0)

    def agrees(originals: list[int], jitter: np.random.Generator | None = None) -> bool:
        pairs = BatchProbe(sample, batch, originals, jitter).run(step)
        return all(_close(actual, expected, tolerance) for actual, expected in pairs)

    for rows in sorted({min(sample.rows, largest), largest} - {1, PROBE_ROWS}):
        try:
            if agrees(generator.integers(PROBE_ROWS, size=rows).tolist()):
                continue
            # Torch rounds differently in a larger batch, which a threshold or a solve may magnify.
            is_steady = all(agrees([*range(PROBE_ROWS)], generator) for _ in range(_JITTERED_RUNS))
        except Exception as error:
            if rows == sample.rows or type(error) is Refusal:
                raise
            continue  # a step need not take more rows than it will ever be given
        if is_steady:
            raise counts_its_rows()


def _reads_the_same(first: Recording, second: Recording) -> bool:
    pairs = (first.captured, second.captured), (first.stream.tensors, second.stream.tensors)
    return all(list(map(id, ours)) == list(map(id, theirs)) for ours, theirs in pairs)


def _row_results(trace: Trace) -> list[Node]:
    return [*trace.outputs, *(g for n, g in trace.gradients.items() if n.rate > Rate.WEIGHT)]


def _check_dependence(batch: Recording, rows: Rows) -> None:
    """Follows, element by element, which rows each value depends on."""
    numbers = torch.arange(PROBE_ROWS, device=rows.device)

    def own_rows(size: int, like: Node | None) -> Tensor:
        owners = rows.owners.get(batch.ragged_axes[like.name] if like else 0, numbers)
        return numbers[:, None] == owners.repeat_interleave(size // len(owners))

    values = {n: as_real(t).reshape(1, n.size).to(rows.device) for n, t in batch.inputs.items()}
    # A weight's gradient is a sum over rows, which only a linear function can be applied to apart.
    cotangents = [node for node in batch.trace.cotangents if node]
    to_weights = [g for node, g in batch.trace.gradients.items() if node.rate is Rate.WEIGHT]
    nonlinear = nonlinear_nodes(to_weights, cotangents)
    nodes = ancestors([*_row_results(batch.trace), *nonlinear])
    marks: dict[Node, Node] = {}
    for node in nodes:
        marks[node] = _dependence(node, [marks[arg] for arg in node.args])
        if node.kind == "input" and node.rate > Rate.WEIGHT:
            values[marks[node]] = own_rows(node.size, node)
    evaluate([marks[node] for node in nodes], values, rows)
    results: list[tuple[Node, Node | None]] = [(node, None) for node in batch.trace.outputs]
    results += [(g, node) for node, g in batch.trace.gradients.items() if node.rate > Rate.WEIGHT]
    if any((flat(values[marks[n]]) & ~own_rows(n.size, like)).any() for n, like in results):
        mixed = (node for node in nodes if (values[marks[node]].sum(0) > 1).any())
        line = next(filter(None, map(batch.lines.get, mixed)), None)
        raise Refusal("mixes the rows of the batch", "Compute each row from that row alone", line)
    if any((values[marks[node]].sum(0) > 1).any() for node in nonlinear):
        action = "clips or otherwise alters a weight's gradient, which is a sum over the batch"
        raise Refusal(action, "Do that to the weight before the scan")


def _dependence(node: Node, args: list[Node]) -> Node:
    """A node whose row `r` is true wherever `node` depends on row `r` of the inputs."""

    def spread(source: Node, shape: list[int], strides: list[int]) -> Node:
        return build.view(source, Layout.of(shape, strides))

    def either(a: Node, b: Node) -> Node:
        return build.apply("maximum", a, b)

    if node.rate <= Rate.WEIGHT:
        return build.constant(False, node.size, torch.bool)
    match node.kind:
        case "input":
            return build.placeholder(f"rows of {node.name}", node.size, torch.bool, node.rate)
        case "view":
            return build.view(args[0], node.layout)
        case "concat":
            return build.concat(args, node.outer)
        case "reduce":
            return build.reduce("amax", args[0], *node.reduction[1:])
        case "contract":
            g, m, k, n = node.contraction
            left = spread(build.reduce("amax", args[0], g * m, k, 1), [g * m, n], [1, 0])
            return either(
                left, spread(build.reduce("amax", args[1], g, k, n), [g, m, n], [n, 0, 1])
            )
        case "opaque":
            anywhere = (build.reduce("amax", arg, 1, arg.size, 1) for arg in args)
            return spread(reduce(either, anywhere), [node.size], [0])
        case "gather":
            index = spread(args[1], [args[1].size, node.inner], [1, 0])
            return either(build.gather(args[0], node.args[1], node.inner), index)
        case "scatter":
            inner = node.scatter.inner
            sources = either(args[0], spread(args[1], [args[1].size, inner], [1, 0]))
            return build.scatter("amax", sources, node.args[1], node.size // inner, inner)
    return reduce(either, args)


def _agree(single: Recording, batch: Recording, rows: Rows) -> bool:
    """Whether the graph of one row, run on each row of the batch, gives what the step gave."""
    trace = single.trace
    if _numbers(batch.trace) - _numbers(trace) - {"0.0", "-0.0", "1.0"}:
        return False
    given = {node.name: as_real(tensor).to(rows.device) for node, tensor in batch.inputs.items()}
    sources = {node.name: node for node in batch.gradients}
    if sources.keys() != {node.name for node in trace.gradients}:
        return False
    if (actual := _row_by_row(single, given, rows)) is None:
        return False
    order = [sources[node.name] for node in trace.gradients]
    outputs, tolerance = len(trace.outputs), _tolerance(trace)
    if not _all_close(actual[:outputs], batch.outputs, tolerance):
        return False
    if _all_close(actual[outputs:], [batch.gradients[node] for node in order], tolerance):
        return True
    # Two like tokens tie for a maximum, and rounding picks the one that gets the gradient. If the
    # gradients are that unsteady, it is enough that the two graphs agree on other numbers.
    generator = np.random.default_rng(0)
    near, far = ({k: jittered(t, generator, by) for k, t in given.items()} for by in (None, 1e-2))
    with suppress(IndexError):  # which a float that becomes an index may now cause
        again, elsewhere = (_row_by_row(single, each, rows) or [] for each in (near, far))
        together = _all_rows_at_once(batch, order, far, rows.device)
        is_steady = _all_close(again, actual, tolerance)
        return not is_steady and _all_close(elsewhere, together, tolerance)
    return False


def _all_rows_at_once(
    batch: Recording, sources: Sequence[Node], given: Mapping[str, Tensor], device: torch.device
) -> list[Tensor]:
    """The outputs, and the gradients of `sources`, from the graph of the whole batch."""
    results = [*batch.trace.outputs, *(batch.trace.gradients[node] for node in sources)]
    values = {node: given[node.name].reshape(1, node.size) for node in batch.inputs}
    evaluate(results, values, Rows(1, device))
    return [values[node] for node in results]


def _row_by_row(single: Recording, given: Mapping[str, Tensor], rows: Rows) -> list[Tensor] | None:
    """The outputs and the gradients for a batch, unless the graph needs more than is `given`."""
    trace, values = single.trace, Values()
    for node in single.inputs:
        count = 1 if node.rate is Rate.WEIGHT else rows.of(node)
        if node.name in given and given[node.name].numel() == count * node.size:
            values[node] = given[node.name].reshape(count, node.size)
    results = [*trace.outputs, *trace.gradients.values()]
    if any(node.kind == "input" for node in ancestors(results, values)):
        return None
    evaluate(results, values, rows)
    found = [flat(values[node], rows.of(node)) for node in results]
    for at, node in enumerate(trace.gradients, len(trace.outputs)):
        found[at] = found[at].sum(0) if node.rate is Rate.WEIGHT else found[at]
    return found


def _tolerance(trace: Trace) -> float:
    floats = _floats([*trace.outputs, *trace.gradients.values()])
    return 10 * math.sqrt(max((torch.finfo(node.dtype).eps for node in floats), default=0))


def _floats(roots: list[Node]) -> list[Node]:
    return [node for node in ancestors(roots) if node.dtype.is_floating_point]


def _numbers(trace: Trace) -> set[str]:
    return {repr(node.number) for node in _floats(_row_results(trace)) if node.kind == "constant"}


def _all_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    return all(_close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, expected = (as_real(t.detach()).flatten().cpu().double() for t in (actual, expected))
    if actual.numel() != expected.numel():
        return False
    is_finite = actual.isfinite() & expected.isfinite()
    if not is_finite.any():
        return True
    actual, expected = actual[is_finite], expected[is_finite]
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max().clamp_min(1))
