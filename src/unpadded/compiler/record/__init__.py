"""From a Python function to a graph, by watching it run."""

from unpadded.compiler.record.capture import call_unchanged, intercepting, is_intercepting
from unpadded.compiler.record.carriers import HALF, carried, carrier_of, in_carriers, restored
from unpadded.compiler.record.positions import Positions
from unpadded.compiler.record.rows import record_for_any_batch
from unpadded.compiler.record.run import PROBE_ROWS, Observation, Sample, TensorStep, observe
from unpadded.compiler.record.storages import is_inexact, with_values
from unpadded.compiler.record.trace import (
    READS_WEIGHTS,
    Arguments,
    Derived,
    OpStream,
    Recording,
    Scalar,
    Trace,
)

__all__ = [
    "HALF",
    "PROBE_ROWS",
    "READS_WEIGHTS",
    "Arguments",
    "Derived",
    "Observation",
    "OpStream",
    "Positions",
    "Recording",
    "Sample",
    "Scalar",
    "TensorStep",
    "Trace",
    "call_unchanged",
    "carried",
    "carrier_of",
    "in_carriers",
    "intercepting",
    "is_inexact",
    "is_intercepting",
    "observe",
    "record_for_any_batch",
    "restored",
    "with_values",
]
