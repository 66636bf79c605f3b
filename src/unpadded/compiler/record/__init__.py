"""From a Python function to a graph, by watching it run."""

from unpadded.compiler.record.capture import is_swapping, swapping
from unpadded.compiler.record.positions import Positions
from unpadded.compiler.record.rows import record_for_any_batch
from unpadded.compiler.record.run import Sample, record
from unpadded.compiler.record.storages import with_values
from unpadded.compiler.record.trace import Arguments, Derived, Trace

__all__ = [
    "Arguments",
    "Derived",
    "Positions",
    "Sample",
    "Trace",
    "is_swapping",
    "record",
    "record_for_any_batch",
    "swapping",
    "with_values",
]
