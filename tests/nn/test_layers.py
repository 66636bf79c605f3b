"""`RNN`, `LSTM` and `GRU` against torch's, over their options and every kind of input."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import unpadded as up
from unpadded import Ragged

KINDS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("GRU", {}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 3}),
]
FORMS = ["dense", "unbatched", "lengths", "packed", "sorted", "jagged", "ragged", "nested"]
WIDTH, HIDDEN = 4, 5


def twins(name, **options):
    theirs = getattr(nn, name)(WIDTH, HIDDEN, **options)
    ours = getattr(up.nn, name)(WIDTH, HIDDEN, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def as_state(tensors):
    return tuple(tensors) if len(tensors) == 2 else tensors[0]


def draw_lengths(form, rng):
    if form in ("dense", "unbatched"):
        return [rng.randint(1, 5)] * (3 if form == "dense" else 1)
    shortest = 1 if form in ("packed", "sorted") else 0
    lengths = [rng.randint(shortest, 6) for _ in range(4)] + [shortest, 3]
    return sorted(lengths, reverse=True) if form == "sorted" else rng.sample(lengths, 6)


def run_in_form(layer, form, xs, states):
    """The flat output and the batched states, whatever form the input was given in."""
    first, hx = layer.batch_first, states and as_state(states)
    if form == "unbatched":
        output, final = layer(xs.values, states and as_state([s[:, 0] for s in states]))
        return output, [state.unsqueeze(1) for state in parts(final)]
    if form == "dense":
        output, final = layer(xs.to_padded(batch_first=first), hx)
        assert first or output.is_contiguous()
        output = Ragged.from_padded(output, batch_first=first)
    elif form == "lengths":
        padded = xs.to_padded(torch.nan, batch_first=first, total_length=7)
        output, final = layer(padded, hx, lengths=xs.lengths)
        assert not output[~xs.mask(batch_first=first, total_length=7)].any()
        output = Ragged.from_padded(output, xs.lengths, batch_first=first)
    elif form in ("packed", "sorted"):
        packed = nn.utils.rnn.pack_sequence(xs.unbind(), enforce_sorted=form == "sorted")
        output, final = layer(packed, hx)
        assert output.sorted_indices is packed.sorted_indices
        output = Ragged.from_packed(output)
    elif form == "jagged":
        output, final = layer(xs.to_nested(), hx)
        output = Ragged.from_nested(output)
    elif form == "nested":
        output, final = layer(Ragged.from_lengths(xs, [2, 0, 4]), hx)
        assert output.lengths.tolist() == [2, 0, 4]
        output = output.values
    else:
        output, final = layer(xs, hx)
    assert torch.equal(output.lengths, xs.lengths)
    return output.values, parts(final)


def run_one_at_a_time(layer, xs, states):
    outputs, finals = [], []
    for at, sequence in enumerate(xs):
        final = [state[:, at] for state in states]
        if len(sequence):
            output, final = layer(sequence, as_state(final))
            outputs.append(output)
            final = parts(final)
        finals.append(final)
    return torch.cat(outputs), [torch.stack(part, 1) for part in zip(*finals, strict=True)]


def with_gradients(result, inputs):
    outputs = [result[0], *result[1]]
    generator = torch.Generator().manual_seed(0)
    loss = sum((t * torch.randn(t.shape, generator=generator).to(t)).sum() for t in outputs)
    return outputs, torch.autograd.grad(loss, inputs)


def compare(name, options, form, rng, device="cpu", dtype=torch.float64, lengths=None, **tolerance):
    ours, theirs = twins(name, **options, device=device, dtype=dtype)
    lengths = lengths or draw_lengths(form, rng)
    tokens = torch.randn(sum(lengths), WIDTH, dtype=dtype, device=device, requires_grad=True)
    xs = Ragged.from_lengths(tokens, lengths)
    widths = [ours.proj_size or HIDDEN, HIDDEN] if name == "LSTM" else [HIDDEN]
    states = [tokens.new_zeros(len(ours.all_weights), len(xs), width) for width in widths]
    given = [state.normal_().requires_grad_() for state in states] if rng.random() < 0.6 else None
    inputs = [tokens, *(given or [])]
    assert_close(
        with_gradients(run_in_form(ours, form, xs, given), [*inputs, *ours.parameters()]),
        with_gradients(run_one_at_a_time(theirs, xs, states), [*inputs, *theirs.parameters()]),
        **tolerance,
    )


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_every_option_agrees_with_torch(name, options, form, monkeypatch):
    # Each new shape would cost a native compile. The next test covers that backend.
    monkeypatch.setenv("UNPADDED_BACKEND", "torch")
    rng = random.Random(f"{name}{options}{form}")
    for layers, bias, both in itertools.product([1, 3], [True, False], [True, False]):
        chosen = {"num_layers": layers, "bias": bias, "bidirectional": both}
        compare(name, {**options, **chosen, "batch_first": rng.random() < 0.5}, form, rng)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_native_loop_agrees_with_torch(name, options, bias, monkeypatch):
    monkeypatch.setenv("UNPADDED_BACKEND", "native")
    dtype, rng = torch.float32 if bias else torch.float64, random.Random(0)
    for form in FORMS:
        compare(name, {**options, "bias": bias, "bidirectional": True}, form, rng, dtype=dtype)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchs_kernels_take_every_form(name, options, device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr("unpadded.nn.layers._NATIVE_DTYPES", ())
    monkeypatch.delattr("unpadded.nn.stacking.scan")
    rng = random.Random(0)
    for form, first in itertools.product(FORMS, [True, False]):
        chosen = {"num_layers": 2, "bidirectional": True, "batch_first": first}
        compare(name, {**options, **chosen}, form, rng, device)


@pytest.mark.parametrize(("name", "options"), KINDS[2:])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("lengths", "forms", "kind"),
    [
        ([3] * 6, ["lengths", "packed", "sorted", "jagged", "ragged", "nested"], torch.Tensor),
        ([2, 0, 2, 2, 0, 2], ["lengths", "ragged"], torch.Tensor),
        ([2, 2, 2, 2, 2, 1], ["packed", "ragged"], nn.utils.rnn.PackedSequence),
    ],
    ids=["equal", "equal or empty", "unequal"],
)
def test_only_unequal_lengths_are_packed(name, options, device, lengths, forms, kind, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    given, forward = [], getattr(nn, name).forward

    def spied(layer, input, hx=None):
        if isinstance(layer, getattr(up.nn, name)):
            given.append(type(input))
        return forward(layer, input, hx)

    monkeypatch.setattr("unpadded.nn.layers._NATIVE_DTYPES", ())
    monkeypatch.setattr(getattr(nn, name), "forward", spied)
    rng = random.Random(0)
    for form, first in itertools.product(forms, [True, False]):
        chosen = {"num_layers": 2, "bidirectional": True, "batch_first": first}
        compare(name, {**options, **chosen}, form, rng, device, lengths=lengths)
    assert given == [kind] * 2 * len(forms)


def test_half_precision_runs_without_a_warning():
    compare("GRU", {}, "ragged", random.Random(0), dtype=torch.bfloat16, atol=0.1, rtol=0.1)


def test_dropout_acts_between_layers_in_training_only():
    ours, theirs = twins("LSTM", num_layers=2, dropout=1.0)
    x = torch.randn(3, 2, WIDTH)
    assert_close(ours(x), theirs(x))
    assert_close(ours.eval()(x), theirs.eval()(x))
    ours.train().dropout = 0.5
    (first, (h, _)), (second, (h_again, _)) = ours(x), ours(x)
    assert first.all() and not torch.equal(first, second) and torch.equal(h[0], h_again[0])


def test_padding_takes_no_gradient_even_when_it_is_nan():
    padded = torch.randn(3, 2, WIDTH)
    padded[1:, 1] = torch.nan
    output, _ = up.nn.LSTM(WIDTH, HIDDEN)(padded.requires_grad_(), lengths=[3, 1])
    output.sum().backward()
    assert padded.grad[0].all() and not padded.grad[1:, 1].any()


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_without_tokens_keeps_its_state(lengths, dtype):
    layer = up.nn.GRU(WIDTH, HIDDEN, 2, bidirectional=True, dtype=dtype)
    h0 = torch.randn(4, len(lengths), HIDDEN, dtype=dtype)
    output, h = layer(Ragged.from_lengths(torch.zeros(0, WIDTH, dtype=dtype), lengths), h0)
    assert output.values.shape == (0, 2 * HIDDEN) and torch.equal(h, h0)


@pytest.mark.parametrize("has_holes", [False, True])
def test_jagged_output_adds_to_its_input(has_holes):
    layer, values = up.nn.GRU(WIDTH, WIDTH), torch.randn(7, WIDTH)
    lengths = torch.tensor([2, 3]) if has_holes else None
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 7]), lengths)
    for total, sequence in zip((x + layer(x)[0]).unbind(), x.unbind(), strict=True):
        assert_close(total, sequence + nn.GRU.forward(layer, sequence)[0])


def test_results_can_be_changed_in_place():
    ours, theirs = twins("LSTM")
    x = torch.randn(3, WIDTH)
    output, (h, _) = ours(x)
    assert not h.detach_().requires_grad
    output.mul_(2).sum().backward()
    (theirs(x)[0] * 2).sum().backward()
    assert_close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad)


def test_second_derivatives_agree_with_torch():
    x = torch.randn(3, 2, WIDTH, requires_grad=True)

    def penalty_gradient(layer):
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0)

    assert_close(*map(penalty_gradient, twins("GRU")))


def test_autocast_keeps_the_precision_of_the_weights():
    ours, theirs = twins("LSTM")
    x = torch.randn(3, 2, WIDTH).bfloat16()
    with torch.autocast("cpu"):
        result = ours(x, (x.new_zeros(1, 2, HIDDEN),) * 2)
    assert_close(result, theirs(x.float()))
