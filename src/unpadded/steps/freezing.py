"""From a compiled step's program and live weights to a frozen program."""

from __future__ import annotations

from dataclasses import replace

from unpadded.compiler.record import carried
from unpadded.compiler.stage.inference import fold_weights, work_out
from unpadded.compiler.stage.precision import in_precision
from unpadded.export import FrozenProgram, Interface
from unpadded.steps.compiling import compiling
from unpadded.steps.executable import Binding, cpu_backend


def frozen_program(interface: Interface, binding: Binding, precision: str) -> FrozenProgram:
    executable = binding.executable
    trace, loop = executable.trace, replace(executable.program.forward, saved=[])
    cpu_backend().check_dtypes(loop)
    with compiling():
        loop, folded = fold_weights(in_precision(loop, precision))
    given = zip(trace.weights, [*binding.tensors, *binding.scalars], strict=True)
    live = {node: carried(tensor, node.dtype, 0) for node, tensor in given}
    weights = [value.clone() for value in work_out(folded, live)]
    derived = list(trace.derived.values())
    return FrozenProgram(
        interface, precision, loop, derived, executable.nonempty, weights, trace.checks
    )
