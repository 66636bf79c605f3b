"""Every part on a device other than the CPU: on a stand-in always, and on a GPU if there is one.

There are two stand-ins. Meta tensors have no values, so reading one fails. `Remote` tensors keep
theirs out of sight, for the code that has to read them.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import unpadded as up
from benchmarks.cells import CELLS
from reference import LENGTHS, map_leaves, named_tensors, ragged, randn
from unpadded import Ragged, _torch, fluid

aten = torch.ops.aten
MAY_MIX_DEVICES = (aten.copy_, aten.index, aten.index_put_, aten._pack_padded_sequence)
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
GPU = pytest.param("cuda", marks=ON_A_GPU)
SOME_CELLS = ["elman_lm", "layernorm_lstm", "slstm", "deltanet", "lif_detach", "crf_forward"]
FULL = [length for length in LENGTHS if length]


class Strict(TorchDispatchMode):
    """Refuses mixed devices as CUDA does, and counts the copies either way, which block it."""

    copies = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if op is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self.copies += 1
            if hasattr(args[0], "on_the_host"):  # an index that is read back
                return args[0].on_the_host.clone()
            result = self.run(op, args, kwargs)
            if args[0].is_cpu and args[0].dtype == result.dtype == torch.int64:
                result.on_the_host = args[0].clone()
            return result
        if any(t.is_meta for t in tensors) and any(t.is_cpu and t.dim() for t in tensors):
            if op.overloadpacket not in MAY_MIX_DEVICES:
                raise RuntimeError(f"{op} was given tensors on both cpu and meta.")
            self.copies += 1
        return self.run(op, args, kwargs)

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


class Remote(torch.Tensor):
    """Says that it is on the meta device, but has values."""

    def __new__(cls, hidden):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, hidden.shape, hidden.stride(), dtype=hidden.dtype, device="meta"
        )
        remote.hidden = hidden
        return remote

    def numpy(self, *, force=False):
        return (self.detach().cpu() if force else super()).numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return WithValues().run(op, args, kwargs or {})


class WithValues(Strict):
    def run(self, op, args, kwargs):
        is_remote = any(isinstance(leaf, Remote) for leaf in tree_leaves((args, kwargs)))
        if kwargs.get("device"):
            is_remote, kwargs = kwargs["device"].type == "meta", kwargs | {"device": "cpu"}
        args, kwargs = tree_map_only(Remote, lambda remote: remote.hidden, (args, kwargs))
        result = op(*args, **kwargs)
        if op is aten._pack_padded_sequence.default:  # its batch sizes stay on the CPU
            return Remote(result[0]) if is_remote else result[0], result[1]
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result


@pytest.fixture(autouse=True)
def stand_ins_see_compiled_code(monkeypatch):
    # Under a dispatch mode scan runs eagerly, but the stand-ins are there to watch compiled code.
    monkeypatch.setattr(_torch, "is_transforming", lambda: False)


@pytest.fixture(params=["meta", GPU])
def device(request):
    return torch.device(request.param)


def moved(tree, device):
    def move(leaf):
        if isinstance(leaf, nn.Module):
            return copy.deepcopy(leaf).to(device)
        return leaf.detach().to(device).requires_grad_(leaf.requires_grad)

    return map_leaves(move, tree)


def with_gradients(function, arguments):
    results = named_tensors(function(*arguments), "result")
    sources = [a for a in arguments if not isinstance(a, nn.Module)]
    sources += [list(a.parameters()) for a in arguments if isinstance(a, nn.Module)]
    inputs = [t for t in named_tensors(sources, "").values() if t.requires_grad]
    if terms := [t.sin().sum() for t in results.values() if t.requires_grad]:
        grads = torch.autograd.grad(sum(terms), inputs, materialize_grads=True)
        results |= named_tensors(grads, "gradient")
    return results


def assert_same_on(device, function, *arguments, mode=Strict, is_random=False):
    """Results and gradients are on `device`, and but for that are those of the CPU."""
    wanted = with_gradients(function, arguments)
    with mode():
        found = with_gradients(function, moved(arguments, device))
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        assert tensor.device.type == ("cpu" if name.endswith("offsets") else device.type), name
        assert (tensor.shape, tensor.dtype) == (wanted[name].shape, wanted[name].dtype), name
        if not is_random and (isinstance(tensor, Remote) or not tensor.is_meta):
            torch.testing.assert_close(tensor.cpu(), wanted[name], equal_nan=True)


OPERATIONS = {
    "padding": lambda r: Ragged.from_padded(r.to_padded(), r.lengths),
    "left padding": lambda r: (r.to_padded(padding_side="left"), r.mask()),
    "mask on the host": lambda r: Ragged.from_mask(r.to_padded(), ragged().mask()),
    "lists": lambda r: Ragged.from_list(list(r.unbind())),
    "collate": lambda r: up.data.collate(list(r.unbind())),
    "packs": lambda r: Ragged.from_packed(r[r.lengths > 0].to_packed()),
    "broadcast": lambda r: (r - r.sum(1, keepdim=True)).tanh(),
    "reductions": lambda r: (r.mean(1, default=0), r.amax(1, default=0), r.prod(1), r.sum()),
    "statistics": lambda r: (r[2:3].var(1), r[2:5].logsumexp(1), r[2:5].argmax(1)),
    "along the steps": lambda r: (r.softmax(1), r.cumsum(1), r.flip(1)),
    "ends": lambda r: (r.first(default=0), r.last(default=0), r[2:5][:, 0]),
    "slices": lambda r: (r[:, 1:], r[[4, 0]], list(r.chunks(3))),
    "joining": lambda r: [torch.cat([r, r], dim) for dim in range(3)],
    "products": lambda r: (r @ r.sum(1).unsqueeze(-1), torch.einsum("btd,btd->bd", r, r)),
    "levels": lambda r: [Ragged.from_lengths(r, [4, 0, 6]).sum(dim) for dim in (1, 2)],
    "loss": lambda r: up.data.global_token_mean(F.cross_entropy(r, r.argmax(-1), reduction="none")),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_ragged(device, name):
    assert_same_on(device, OPERATIONS[name], ragged(4))


def test_utilities(device):
    def round_trips(*sequences):
        padded = up.pad_sequence(list(sequences))
        packed = up.pack_padded_sequence(padded, FULL, enforce_sorted=False)
        assert packed.batch_sizes.is_cpu
        again = up.pack_sequence(list(sequences), enforce_sorted=False)
        return (
            up.pad_packed_sequence(packed)[0],
            up.unpad_sequence(padded, torch.tensor(FULL)),
            up.unpack_sequence(again),
            up.invert_permutation(packed.sorted_indices),
        )

    assert_same_on(device, round_trips, *[randn(length, 3) for length in FULL], mode=WithValues)


class Attender(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.mix, self.dropout = nn.Linear(8, 4, dtype=torch.float64), nn.Dropout(dropout)

    def forward(self, x, h, memory):
        weights = (memory * h.unsqueeze(1)).sum(-1, keepdim=True).softmax(1)
        h = self.mix(torch.cat([x, self.dropout(h + (weights * memory).sum(1))], 1)).tanh()
        return h, 0.5 * h.clamp(min=-0.9)


def attention(dropout=0.0, lengths=LENGTHS):
    memory = ragged(4, lengths=range(1, len(lengths) + 1))
    return Attender(dropout), ragged(4, lengths=lengths), randn(len(lengths), 4), memory


def scanning(**options):
    return lambda step, xs, init, static=None: up.scan(step, xs, init, static=static, **options)


def from_the_zoo(name, lengths=LENGTHS):
    cell = CELLS[name](3, 8).double()
    tokens = cell.make_inputs(sum(lengths), torch.float64, torch.default_generator)
    xs = map_leaves(lambda values: Ragged.from_lengths(values, lengths), tokens)
    return cell, xs, cell.init_state(len(lengths), torch.float64)


@pytest.mark.parametrize("name", SOME_CELLS)
def test_scan_of_each_cell(device, name):
    assert_same_on(device, scanning(backend="torch"), *from_the_zoo(name))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["eager", "torch"])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": 3}], ids=str)
def test_scan_over_a_ragged_static(device, options, backend, dropout):
    scan = scanning(backend=backend, **options)
    assert_same_on(device, scan, *attention(dropout), is_random=dropout > 0)


def test_auto_takes_the_torch_backend_and_native_says_why_it_cannot(device):
    arguments = from_the_zoo("gru")
    assert up.explain(*arguments).backend == "native"
    arguments = moved(arguments, device)
    assert up.explain(*arguments).backend == "torch"
    with pytest.raises(up.CompileError, match=f"runs on {device.type}"):
        up.scan(*arguments, backend="native")


@pytest.mark.parametrize("name", [*SOME_CELLS, "attention with noise"])
def test_time_loop_neither_reads_from_the_device_nor_copies_to_it(name):
    def copies(steps):
        lengths = [steps, 0, 2]
        arguments = from_the_zoo(name, lengths) if name in CELLS else attention(0.5, lengths)
        scanning(backend="torch")(*arguments)
        arguments = moved(arguments, "meta")
        with Strict() as strict:
            with_gradients(scanning(backend="torch"), arguments)
        return strict.copies

    copies(3)  # what is copied only once is out of the way
    assert 0 < copies(3) == copies(5)


LAYERS = {
    "RNN": lambda: up.nn.RNN(3, 4),
    "GRU": lambda: up.nn.GRU(3, 4, 2),
    "LSTM": lambda: up.nn.LSTM(3, 4, bidirectional=True),
    "LSTMCell": lambda: up.nn.Recurrent(nn.LSTMCell, 3, 4, bidirectional=True),
    "GRUCell": lambda: up.nn.Recurrent(nn.GRUCell, 3, 4),
    "LayerNormLSTMCell": lambda: up.nn.Recurrent(up.nn.LayerNormLSTMCell, 3, 4, 2),
    "SLSTMCell": lambda: up.nn.Recurrent(up.nn.SLSTMCell, 3, 4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(device, name, monkeypatch):
    def both_forms(layer, xs):
        return layer(xs), layer(xs.to_padded(batch_first=False), lengths=xs.lengths)

    def ragged_form(layer, xs):
        return layer(xs)

    monkeypatch.setenv("UNPADDED_BACKEND", "torch")
    layer = LAYERS[name]().double()
    run = both_forms if isinstance(layer, nn.RNNBase) else ragged_form
    assert_same_on(device, run, layer, ragged(3))


@pytest.mark.parametrize(
    ("decode", "options"),
    [
        (up.generate, {}),
        (up.generate, {"temperature": 1.0, "top_k": 1}),
        (up.beam_search, {"beam": 3, "length_penalty": 1.0}),
    ],
)
def test_decoding(device, decode, options):
    def run(table, first, init, memory):
        def step(token, h, memory):
            h = (h + table[token] + memory.mean(1)).sin()
            return (3 * h).log_softmax(1), h

        return decode(step, first, init, eos=0, max_length=6, static=memory, **options)

    arguments = randn(4, 4), torch.tensor([1, 2, 3]), randn(3, 4), ragged(4, lengths=[2, 1, 3])
    assert_same_on(device, run, *arguments, mode=WithValues)


@pytest.mark.filterwarnings("ignore:.*uses a Remote")  # the stand-in is a subclass
def test_fluid_trains_on_a_cuda_place(device, monkeypatch):
    if device.type == "meta":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(fluid.CUDAPlace, "device", device)
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        x = fluid.data("x", [None, 3], lod_level=1)
        rnn = fluid.layers.DynamicRNN()
        with rnn.block():
            token, before = rnn.step_input(x), rnn.memory(shape=[4])
            after = fluid.layers.fc([token, before], 4, act="tanh")
            rnn.update_memory(before, after)
            rnn.output(after)
        loss = fluid.layers.mean(fluid.layers.sequence_pool(rnn(), "sum"))
        fluid.optimizer.SGD(0.1).minimize(loss)
    tokens = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")

    def losses(place):
        torch.manual_seed(0)
        executor, feed = fluid.Executor(place), fluid.create_lod_tensor(tokens, [[2, 3, 1]], place)
        with fluid.scope_guard(fluid.Scope()):
            executor.run(startup)
            return [executor.run(main, {"x": feed}, [loss])[0] for _ in range(2)]

    wanted = losses(fluid.CPUPlace())
    with WithValues() as mode:
        np.testing.assert_allclose(losses(fluid.CUDAPlace(0)), wanted, atol=1e-5)
    assert mode.copies or device.type == "cuda"


def test_cuda_place_that_does_not_exist_is_refused():
    with pytest.raises(Exception, match=r"CUDAPlace\(99\) does not exist"):
        fluid.CUDAPlace(99)


def naming_both(device):
    names = rf"(?s)(?=.*\bcpu\b)(?=.*\b{device.type}\b)"
    return pytest.raises((ValueError, RuntimeError), match=names)


@pytest.mark.parametrize("backend", ["auto", "eager", "torch"])
@pytest.mark.parametrize("is_alone_on_the_cpu", [True, False])
@pytest.mark.parametrize("odd", range(4), ids=["weights", "xs", "init", "static"])
def test_scan_of_mixed_devices_names_both(device, odd, is_alone_on_the_cpu, backend):
    def step(cell, x, h, shift):
        return cell(x, h + shift)

    given = *from_the_zoo("gru"), randn(len(LENGTHS), 8)
    cell, *inputs = [
        moved(argument, "cpu" if (at == odd) == is_alone_on_the_cpu else device)
        for at, argument in enumerate(given)
    ]
    with naming_both(device):
        scanning(backend=backend)(partial(step, cell), *inputs)


MIXTURES = {
    "two inputs": lambda here, there: up.scan(lambda x, h: (None, h), (here, there), here.sum(1)),
    "add": lambda here, there: here + there,
    "cat": lambda here, there: torch.cat([here, there], 1),
    "from_list": lambda here, there: Ragged.from_list([here[0], there[0]]),
    "layer": lambda here, there: up.nn.GRU(3, 3).double()(there),
    "layer's state": lambda here, there: up.nn.GRU(3, 3).double()(here, there.sum(1)[None]),
    "Recurrent": lambda here, there: up.nn.Recurrent(nn.GRUCell, 3, 3).double()(there),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_other_mixed_devices_are_both_named(device, name):
    with naming_both(device):
        MIXTURES[name](ragged(3), ragged(3).to(device))
