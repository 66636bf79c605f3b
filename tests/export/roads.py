"""Each way to turn a model into a graph, as a function from the model to what runs that graph."""

import io
import zlib

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from reference import named_tensors
from unpadded import Ragged

EXAMPLE = [5, 2, 9, 3, 1, 1]  # whose sizes equal no width, or dynamo would take them for one
OTHERS = ([9, 0, 3, 12, 1], [2, 6])
EDGES = ([1], [0, 0, 0])  # which torch.compile takes for other shapes


class Model(nn.Module):
    """`function(self, *inputs)`, with some modules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def padded(lengths, width=4):
    return torch.randn(len(lengths), max(1, *lengths), width), torch.tensor(lengths)


def any_size(inputs):
    """The batch, and the steps of a padded tensor."""

    def of(leaf):
        if isinstance(leaf, Ragged):
            return [of(leaf.values) if leaf.depth > 1 else {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}]
        return dict.fromkeys(range(2 if leaf.dim() > 2 else 1), Dim.DYNAMIC)

    return (tuple(map(of, inputs)),)


def compiled(model, example, backend="aot_eager"):
    torch.compiler.reset()
    graph = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(allow_rnn=True):
        graph(*example)

    def run(*inputs):
        with torch.compiler.set_stance("fail_on_recompile"):
            return graph(*inputs)

    return run


def exported(model, example, **options):
    program = torch.export.export(model, example, dynamic_shapes=any_size(example), **options)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


def as_onnx(model, example):
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(
        model.eval(), example, dynamic_shapes=any_size(example), verbose=False
    )
    session = runtime.InferenceSession(program.model_proto.SerializeToString())

    def run(*inputs):
        pairs = zip(session.get_inputs(), flattened(inputs), strict=True)
        feed = {given.name: tensor.detach().numpy() for given, tensor in pairs}
        return [*map(torch.from_numpy, session.run(None, feed))]

    nodes = [*program.model.graph.all_nodes()]
    assert {node.domain for node in nodes} == {""}
    run.operators = [node.op_type for node in nodes]
    return run


def flattened(tree):
    def parts(leaf):
        return [*parts(leaf.values), leaf.offsets] if isinstance(leaf, Ragged) else [leaf]

    leaves = tree_leaves(tree, is_leaf=lambda value: isinstance(value, Ragged))
    return [part for leaf in leaves for part in parts(leaf)]


def assert_same(graph, model, inputs):
    """The results, and the gradients of the parameters if the graph has any."""
    results = []
    for run in (graph, model):
        outputs = flattened(result := run(*inputs))
        if not hasattr(graph, "operators"):
            owner = run if isinstance(run, nn.Module) else model
            weights = [weight for _, weight in sorted(owner.named_parameters())]
            weights += [t for t in flattened(inputs) if t.requires_grad]
            loss = sum(t.nan_to_num().sin().sum() for t in outputs if t.requires_grad)
            if weights and isinstance(loss, torch.Tensor):
                outputs += torch.autograd.grad(loss, weights, materialize_grads=True)
            assert named_tensors(result, "").keys() == named_tensors(model(*inputs), "").keys()
        results.append(outputs)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, equal_nan=True)


ROADS = {"compile": compiled, "export": exported, "onnx": as_onnx}


def each_road(test):
    """A run that leaves out the slow takes one road, which the test's name picks."""
    quick = [*ROADS][zlib.crc32(test.__name__.encode()) % len(ROADS)]
    marked = [pytest.param(road, marks=[pytest.mark.slow] * (road != quick)) for road in ROADS]
    return pytest.mark.parametrize("road", marked)(test)


def one_road_each(*cases):
    """Every `case` goes down every `road`. Without the slow, the first six go down one each."""
    quick = {(row, -row % len(ROADS)) for row in range(6)}
    marked = [
        pytest.param(case, road, marks=[pytest.mark.slow] * ((row, column) not in quick))
        for row, case in enumerate(cases)
        for column, road in enumerate(ROADS)
    ]
    return pytest.mark.parametrize(("case", "road"), marked)


def assert_holds_for_other_lengths(road, model, batch=padded):
    graph = ROADS[road](model, batch(EXAMPLE))
    for lengths in (*OTHERS, *(EDGES if road == "onnx" else ())):
        assert_same(graph, model, batch(lengths))
    return graph
