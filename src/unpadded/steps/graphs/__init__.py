"""A scan as one operator in a graph of `torch.compile` or `torch.export`, or as ONNX."""

from unpadded.steps.graphs.emit import GraphBatch, run_in_graph
from unpadded.steps.graphs.recording import TracedStep, trace_step

__all__ = ["GraphBatch", "TracedStep", "run_in_graph", "trace_step"]
