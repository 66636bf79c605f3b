"""The `fluid` API of PaddlePaddle 1.x, on torch: `import unpadded.fluid as fluid`.

Layers add operators to a `Program`, and an `Executor` interprets it. A recurrent block is the step
of one `scan`. `python -m unpadded.fluid script.py` runs a script that imports `paddle`.
"""

from unpadded.fluid import (
    average,
    backward,
    clip,
    compiler,
    contrib,
    core,
    evaluator,
    initializer,
    io,
    layers,
    metrics,
    nets,
    optimizer,
    profiler,
    regularizer,
    unique_name,
)
from unpadded.fluid.alias import install_as_paddle
from unpadded.fluid.backward import gradients
from unpadded.fluid.compiler import (
    BuildStrategy,
    CompiledProgram,
    ExecutionStrategy,
    memory_optimize,
    release_memory,
)
from unpadded.fluid.data_feeder import DataFeeder
from unpadded.fluid.errors import unsupported_names
from unpadded.fluid.executor import Executor
from unpadded.fluid.framework import (
    Program,
    default_main_program,
    default_startup_program,
    in_dygraph_mode,
    name_scope,
    program_guard,
)
from unpadded.fluid.io import load, load_program_state, save, set_program_state
from unpadded.fluid.layers.dense import embedding_of_any_shape as embedding
from unpadded.fluid.layers.indexing import one_hot_of_any_shape as one_hot
from unpadded.fluid.layers.inputs import checked_data as data
from unpadded.fluid.lod_tensor import LoDTensor, create_lod_tensor, create_random_int_lodtensor
from unpadded.fluid.lod_tensor import LoDTensor as Tensor
from unpadded.fluid.module import to_module
from unpadded.fluid.parallel_executor import ParallelExecutor
from unpadded.fluid.param_attr import ParamAttr
from unpadded.fluid.places import (
    CPUPlace,
    CUDAPlace,
    cpu_places,
    cuda_places,
    is_compiled_with_cuda,
)
from unpadded.fluid.scope import Scope, global_scope, scope_guard
from unpadded.fluid.variable import Variable
from unpadded.fluid.version import require_version

__all__ = [
    "BuildStrategy",
    "CPUPlace",
    "CUDAPlace",
    "CompiledProgram",
    "DataFeeder",
    "ExecutionStrategy",
    "Executor",
    "LoDTensor",
    "ParallelExecutor",
    "ParamAttr",
    "Program",
    "Scope",
    "Tensor",
    "Variable",
    "average",
    "backward",
    "clip",
    "compiler",
    "contrib",
    "core",
    "cpu_places",
    "create_lod_tensor",
    "create_random_int_lodtensor",
    "cuda_places",
    "data",
    "default_main_program",
    "default_startup_program",
    "embedding",
    "evaluator",
    "global_scope",
    "gradients",
    "in_dygraph_mode",
    "initializer",
    "install_as_paddle",
    "io",
    "is_compiled_with_cuda",
    "layers",
    "load",
    "load_program_state",
    "memory_optimize",
    "metrics",
    "name_scope",
    "nets",
    "one_hot",
    "optimizer",
    "profiler",
    "program_guard",
    "regularizer",
    "release_memory",
    "require_version",
    "save",
    "scope_guard",
    "set_program_state",
    "to_module",
    "unique_name",
]
__getattr__ = unsupported_names(__name__)
