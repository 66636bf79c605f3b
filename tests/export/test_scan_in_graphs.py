"""`scan` under `torch.compile`, `torch.export` and ONNX, on lengths that they have not seen."""

import shutil
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unpadded as up
from benchmarks.cells import CELLS
from export.roads import (
    EXAMPLE,
    OTHERS,
    ROADS,
    Model,
    any_size,
    assert_holds_for_other_lengths,
    assert_same,
    compiled,
    each_road,
    exported,
    one_road_each,
    padded,
)
from reference import map_leaves, named_tensors
from unpadded import Ragged

needs_inductor = pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="inductor needs Microsoft's compiler"
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
torchs_own = pytest.mark.parametrize("road", ["compile", "export"])
Pair = namedtuple("Pair", "h count")


def zeros(x, width=8):
    return x.new_zeros(x.shape[0], width)


def encoder(**options):
    def encode(self, x, lengths):
        ys, final = up.scan(self.cell, Ragged.from_padded(x, lengths), zeros(x), **options)
        return ys.sum(1), final

    return Model(encode, cell=up.nn.LayerNormGRUCell(4, 8))


@each_road
def test_a_matrix_state_with_empty_sequences_and_a_static(road):
    def run(self, x, lengths):
        def step(x, memory, gain):
            memory = 0.9 * memory + x.unsqueeze(1) * (x * gain).unsqueeze(2)
            return (memory * x.unsqueeze(1)).sum(2).tanh(), memory

        xs, init = self.widen(Ragged.from_padded(x, lengths)), x.new_zeros(x.shape[0], 32, 32)
        return up.scan(step, xs, init, static=x[:, 0, :1])[0].sum(1)

    assert_holds_for_other_lengths(road, Model(run, widen=nn.Linear(4, 32)))


@one_road_each(*CELLS)
def test_every_cell(case, road):
    cell, reverse = CELLS[case](4, 8), [*CELLS].index(case) % 2

    def batch(lengths):
        made = cell.make_inputs(sum(lengths), torch.float32, torch.default_generator)
        made = made if isinstance(made, tuple) else (made,)
        return tuple(Ragged.from_lengths(tokens, lengths) for tokens in made)

    def run(self, *xs):
        init = self.cell.init_state(xs[0].size(0), torch.float32)
        ys, final = up.scan(self.cell, xs if len(xs) > 1 else xs[0], init, reverse=reverse)
        return ys, named_tensors(final, "final")  # since torch saves no namedtuple unasked

    assert_holds_for_other_lengths(road, Model(run, cell=cell), batch)


@each_road
def test_a_closure_that_attends_to_ragged_statics(road):
    def run(self, x, lengths):
        gain = self.key.bias.sigmoid()

        def step(x, state, static):
            keys, values = static["memory"]
            scores = (self.key(keys) * (x + state.h).unsqueeze(1)).sum(2, keepdim=True)
            h = gain * (scores.softmax(1) * values).sum(1) + self.key(static["row"])
            return {"y": h + keys.lengths[:, None]}, Pair(h.tanh(), state.count + 1)

        keys, values = (Ragged.from_padded(t, (lengths + 1) // 2) for t in (x.sin(), x.cos()))
        static, init = {"memory": (keys, values), "row": x[:, 0]}, Pair(zeros(x, 4), 0 * lengths)
        ys, final = up.scan(step, Ragged.from_padded(x, lengths), init, static=static)
        return ys, final.h, final.count

    assert_holds_for_other_lengths(road, Model(run, key=nn.Linear(4, 4)))


@each_road
def test_dense_input_no_state_and_views_of_one_weight(road):
    def run(self, x, _):
        return up.scan(
            lambda x, _: (
                self.linear(x) + self.linear.weight[:, 0] + self.linear.weight[:, 1],
                None,
            ),
            x,
            None,
        )[0]

    assert_holds_for_other_lengths(road, Model(run, linear=nn.Linear(4, 3)))


@each_road
def test_the_innermost_of_two_levels(road):
    def run(self, words):
        _, spellings = up.scan(
            self.cell, words, words.flat_values.new_zeros(words.values.size(0), 8)
        )
        return spellings.mean(1, default=0)

    def batch(lengths):
        inner = torch.randint(4, (sum(lengths),))
        return (
            Ragged.from_lengths(
                Ragged.from_lengths(torch.randn(int(inner.sum()), 4), inner), lengths
            ),
        )

    assert_holds_for_other_lengths(road, Model(run, cell=up.nn.IndRNNCell(4, 8)), batch)


@each_road
def test_a_finished_sequence_takes_no_further_step(road):
    def run(self, x, lengths):
        def step(x, left):
            return self.table(left - 1) + x, left - 1

        return up.scan(step, Ragged.from_padded(x, lengths), lengths)

    model = Model(run, table=nn.Embedding(12, 4))
    assert_same(ROADS[road](model, padded(EXAMPLE)), model, padded(OTHERS[0]))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


@torchs_own
def test_a_step_with_a_hook_a_function_a_stack_and_a_scan_of_its_own(road):
    def run(self, x, lengths):
        def step(x, h):
            _, total = up.scan(lambda a, b: (b, a + b), h.view(-1, 4, 2), x[:, :2])
            return total, self.stack(self.linear(x), h.mul_(0.5)[:, None])[0] - Spike.apply(h)

        return up.scan(step, Ragged.from_padded(x, lengths), zeros(x))

    (linear := nn.Linear(4, 4)).register_forward_hook(lambda module, given, output: 2 * output)
    assert_holds_for_other_lengths(road, Model(run, linear=linear, stack=up.nn.GRU(4, 8).as_step()))


@torchs_own
def test_weights_that_torch_works_out(road):
    def run(self, x, lengths):
        def step(x, h):
            return h, (self.linear(h) + x @ self.linear.weight.erfinv()).tanh()

        return up.scan(step, Ragged.from_padded(x, lengths), zeros(x, 4))[1]

    model = Model(run, linear=nn.Linear(4, 4))
    with torch.set_grad_enabled(road == "compile"):
        assert_holds_for_other_lengths(road, model)


@one_road_each("float32", "compiled", "int8")
def test_compiled_and_frozen_steps(case, road):
    cell = up.nn.LayerNormGRUCell(4, 8)
    step = up.compile(cell, torch.ones(1, 4), torch.ones(1, 8))
    step = step if case == "compiled" else step.freeze(case)

    def run(self, x, lengths):
        _, h = up.scan(step, Ragged.from_padded(x, lengths), zeros(x))
        return step(x[:, 0], h)

    assert_holds_for_other_lengths(
        road, Model(run, **({"cell": cell} if case == "compiled" else {}))
    )


@torchs_own
@pytest.mark.parametrize("options", [{"checkpoint": 3, "reverse": True}, {"backend": "torch"}])
def test_options(options, road):
    def batch(lengths):
        x, counts = padded(lengths)
        return x.requires_grad_(), counts

    assert_holds_for_other_lengths(road, encoder(**options), batch)


@each_road
def test_noise_is_drawn_at_each_call(road):
    def run(self, x, _):
        return up.scan(lambda x, h: (F.dropout(x, 0.25), h), x, zeros(x))[0]

    graph = ROADS[road](Model(run), padded(EXAMPLE))
    ones = torch.ones(50, 50, 4, requires_grad=road == "export")
    once, again = (torch.as_tensor(graph(ones, torch.ones(50).long())[0]) for _ in range(2))
    assert not torch.equal(once, again)
    assert (once == 0).float().mean() == pytest.approx(0.25, abs=0.1)
    if road == "export":
        torch.testing.assert_close(torch.autograd.grad(once.sum(), ones)[0][0], once)


@torchs_own
def test_a_batch_with_no_tokens(road):
    model = encoder()
    assert_same(
        ROADS[road](model, padded(EXAMPLE)), model, (torch.ones(3, 5, 4), torch.zeros(3).long())
    )


def test_the_loop_is_one_native_operator_each_way():
    graph = compiled(encoder(), padded(EXAMPLE))
    with torch.profiler.profile() as profile:
        graph(*padded(OTHERS[0]))[0].sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("unpadded::scan_backward") == 1 and "unpadded::scan" in names
    assert not {"aten::sigmoid", "aten::tanh"} & {*names}


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=needs_inductor)])
def test_other_backends(backend):
    model = encoder()
    assert_same(compiled(model, padded(EXAMPLE), backend), model, padded(OTHERS[0]))


def test_a_graph_follows_the_steps_python_values_and_weights():
    def run(self, x, _):
        def step(x, h):
            h = self.leak * h + self.linear(x)
            return h, -h if self.training else h

        return up.scan(step, x, zeros(x))

    torch.compiler.reset()
    model, inputs = Model(run, linear=nn.Linear(4, 8), leak=0.5), padded(EXAMPLE)
    graph = torch.compile(model, fullgraph=True, backend="aot_eager")
    for name, value in [
        ("leak", 0.5),
        ("leak", 0.25),
        ("training", False),
        ("linear", nn.Linear(4, 8)),
    ]:
        setattr(model, name, value)
        torch.testing.assert_close(graph(*inputs), model(*inputs))


def test_autocast_is_off_within_a_graphs_scan():
    model, inputs = encoder(), padded(EXAMPLE)
    with torch.autocast("cpu"):
        inputs = inputs[0].bfloat16(), inputs[1]
        assert_same(compiled(model, inputs), model, inputs)


def test_a_strict_export():
    model = encoder()
    assert_same(exported(model, padded(EXAMPLE), strict=True), model, padded(OTHERS[0]))


@needs_inductor
@pytest.mark.slow
def test_another_process_runs_and_aot_inductor_compiles_an_export(tmp_path):
    model, example, other = encoder(), padded(EXAMPLE), padded(OTHERS[0])
    program = torch.export.export(model, example, dynamic_shapes=any_size(example))
    torch.export.save(program, tmp_path / "plain.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aoti.pt2"))
    torch.save(other, tmp_path / "in")
    code = """if True:
        import torch, torch._inductor.codecache, unpadded
        graphs = [torch.export.load("plain.pt2").module()]
        graphs.append(torch._inductor.aoti_load_package("aoti.pt2"))
        torch.save([graph(*torch.load("in")) for graph in graphs], "out")
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "out"), [model(*other)] * 2)


def test_an_export_without_gradients_says_so():
    with torch.no_grad():
        graph = exported(encoder(), padded(EXAMPLE))
    with pytest.raises(RuntimeError, match="exported without this gradient"):
        graph(*padded(EXAMPLE))[0].sum().backward()


def mixing(x, h):
    return h, h + x - x.mean(0)


def branching(x, h):
    return h, h + x if x.sum() > 0 else h


def scanning(step, is_dense=False):
    def run(self, x, lengths):
        return up.scan(step, x if is_dense else Ragged.from_padded(x, lengths), zeros(x, 4))[1]

    return Model(run)


@each_road
def test_a_step_that_cannot_compile_is_refused_with_its_line(road):
    with pytest.raises(
        Exception, match=r"(?s)mixing cannot be put in a graph.*mixes the rows.*x\.mean\(0\)"
    ):
        ROADS[road](scanning(mixing), padded(EXAMPLE))


@pytest.mark.parametrize("step", [mixing, branching])
def test_without_fullgraph_such_a_step_runs_as_it_does_outside(step):
    torch.compiler.reset()
    model, inputs = scanning(step), padded(EXAMPLE)
    with pytest.warns(up.FallbackWarning):
        result = torch.compile(model, backend="aot_eager")(*inputs)
    torch.testing.assert_close(result, model(*inputs))


def test_a_fixed_dense_batch_of_such_a_step_is_unrolled():
    model, inputs = scanning(lambda x, h: mixing(x, h), is_dense=True), padded(EXAMPLE)
    with pytest.warns(up.FallbackWarning, match="unrolling"):
        graph = torch.export.export(model, inputs).module()
    with pytest.warns(up.FallbackWarning):
        torch.testing.assert_close(graph(*inputs), model(*inputs))


@torchs_own
def test_bad_lengths_and_offsets_are_errors(road):
    graph, (x, lengths) = ROADS[road](encoder(), padded(EXAMPLE)), padded(OTHERS[0])
    for bad in (lengths + 1, lengths - 1):
        with pytest.raises(RuntimeError, match="negative, or more than"):
            graph(x, bad)
    model = Model(lambda _, xs: up.scan(lambda x, h: (x, h), xs, None)[0].values)
    graph = ROADS[road](model, (Ragged.from_padded(*padded(EXAMPLE)),))
    (xs := Ragged.from_padded(x, lengths)).offsets[1] = 99
    with pytest.raises(ValueError, match="offsets must never decrease"):
        graph(xs)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_refuses_to_fix_lengths_that_are_its_inputs():
    model, (x, lengths) = encoder(), padded(EXAMPLE)
    with pytest.raises(up.CompileError, match=r"torch\.export"):
        torch.jit.trace(model, (x, lengths))
    fixed = Model(lambda self, x: self.inner(x, lengths), inner=model)
    torch.testing.assert_close(torch.jit.trace(fixed, x)(-x), map_leaves(torch.clone, fixed(-x)))
