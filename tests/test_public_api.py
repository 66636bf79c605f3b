"""The public names and signatures. A change here is one that users' code will notice."""

import dataclasses
import inspect
import operator

import pytest
import torch

import unpadded as up

API = {
    "up": [
        "CompileError",
        "CompiledStep",
        "FallbackWarning",
        "FrozenStep",
        "PackedSequence",
        "Ragged(values, offsets)",
        "RecompileWarning",
        (
            "beam_search(step, first, init, *, eos, max_length, beam, static=None, "
            "length_penalty=0.0, backend='auto')"
        ),
        (
            "check(step, xs, init, *, static=None, backend='auto', tolerance=None, against=None, "
            "**options)"
        ),
        "compile(step, x, state, static=None, *, backend='auto', precision='float32')",
        "data",
        (
            "explain(step, xs, init, *, static=None, reverse=False, level=-1, checkpoint=None, "
            "backend='auto')"
        ),
        (
            "generate(step, first, init, *, eos, max_length, static=None, temperature=0.0, "
            "top_k=None, generator=None, return_state=False, backend='auto')"
        ),
        "invert_permutation(permutation)",
        "load(path)",
        "nn",
        "pack_padded_sequence(input, lengths, batch_first=False, enforce_sorted=True)",
        "pack_sequence(sequences, enforce_sorted=True)",
        "pad_packed_sequence(sequence, batch_first=False, padding_value=0.0, total_length=None)",
        "pad_sequence(sequences, batch_first=False, padding_value=0.0, padding_side='right')",
        (
            "scan(step, xs, init, *, static=None, reverse=False, level=-1, checkpoint=None, "
            "backend='auto')"
        ),
        "unpack_sequence(packed_sequences)",
        "unpad_sequence(padded_sequences, lengths, batch_first=False)",
    ],
    "Ragged": [
        "chunks(steps, *, level=-1)",
        "clone(*args, **kwargs)",
        "cumsum(*args, **kwargs)",
        "data",
        "depth",
        "detach(*args, **kwargs)",
        "device",
        "dim()",
        "dtype",
        "first(*, level=-1, default=None)",
        "flat_values",
        "flip(*args, **kwargs)",
        "from_arrow(column)",
        "from_groups(values, ids)",
        "from_lengths(values, lengths)",
        "from_list(nested)",
        "from_mask(padded, mask, *, batch_first=True)",
        "from_nested(nested)",
        "from_offsets(values, offsets)",
        "from_packed(packed)",
        "from_padded(padded, lengths=None, *, batch_first=True, padding_side='right')",
        "grad",
        "grad_fn",
        "is_cpu",
        "is_cuda",
        "is_leaf",
        "is_meta",
        "is_nested",
        "last(*, level=-1, default=None)",
        "lengths",
        "mT",
        "mask(*, batch_first=True, total_length=None, padding_side='right')",
        "ndim",
        "ndimension()",
        "numpy(*, force=False)",
        "pin_memory(*args, **kwargs)",
        "requires_grad",
        "requires_grad_(*args, **kwargs)",
        "shape",
        "size(dim=None)",
        "softmax(*args, **kwargs)",
        "to(*args, **kwargs)",
        "to_arrow()",
        "to_nested()",
        "to_packed()",
        (
            "to_padded(padding_value=0, *, batch_first=True, total_length=None, "
            "padding_side='right')"
        ),
        "tolist()",
        "unbind(dim=0)",
        "with_flat_values(tokens)",
    ],
    "nn": [
        "GRU",
        "LSTM",
        "RNN",
        "IndRNNCell(input_size, hidden_size, *, max_recurrent=1.0)",
        "LayerNormGRUCell(input_size, hidden_size, *, eps=1e-05)",
        "LayerNormLSTMCell(input_size, hidden_size, *, eps=1e-05)",
        (
            "Recurrent(cell_type, input_size, hidden_size, num_layers=1, *, bidirectional=False, "
            "dropout=0.0, recurrent_dropout=0.0, zoneout=0.0, batch_first=False)"
        ),
        "SLSTMCell(input_size, hidden_size, *, num_heads=1)",
        "SRUCell(input_size, hidden_size, *, highway_bias=0.0)",
        "Stateful(module, x)",
        "convert(model, *, report=None)",
        "revert(model)",
    ],
    "data": [
        (
            "TokenBatchSampler(lengths, max_tokens, *, shuffle=True, seed=0, rank=None, "
            "world_size=None)"
        ),
        "collate(samples)",
        "global_token_mean(losses, *, tokens=None, group=None)",
    ],
}
METHODS = {
    "CompiledStep.__call__": "(x, state, static=None)",
    "CompiledStep.freeze": "(precision='float32')",
    "CompiledStep.source": "()",
    "FrozenStep.__call__": "(x, state, static=None)",
    "FrozenStep.save": "(path)",
    **{f"nn.{layer}.as_step": "()" for layer in ("RNN", "LSTM", "GRU", "Recurrent")},
    "nn.RNN.forward": "(input, hx=None, *, lengths=None)",
    "nn.LSTM.forward": "(input, hx=None, *, lengths=None)",
    "nn.GRU.forward": "(input, hx=None, *, lengths=None)",
    "nn.Recurrent.forward": "(input, hx=None, *, lengths=None)",
    "data.TokenBatchSampler.set_epoch": "(epoch)",
    "data.TokenBatchSampler.state_dict": "(consumed=None)",
    "data.TokenBatchSampler.load_state_dict": "(state)",
}
EXCEPTIONS = {
    "CompileError": RuntimeError,
    "FallbackWarning": UserWarning,
    "RecompileWarning": UserWarning,
}
TORCHS_LAYERS = ("RNN", "LSTM", "GRU")
UNLISTED_CONSTRUCTORS = (*TORCHS_LAYERS, "CompiledStep", "FrozenStep")

OWNERS = {"up": up, "Ragged": up.Ragged, "nn": up.nn, "data": up.data}
EMPTY = inspect.Parameter.empty


def spell(name, value):
    """A name, and for a function or class of ours, its parameters without their annotations."""
    is_ours = getattr(value, "__module__", "").startswith("unpadded")
    if not (is_ours and callable(value)) or name in EXCEPTIONS or name in UNLISTED_CONSTRUCTORS:
        return name
    parameters = [p.replace(annotation=EMPTY) for p in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature([p for p in parameters if p.name != 'self'])}"


def public_names(owner):
    return getattr(owner, "__all__", None) or [name for name in dir(owner) if name[0] != "_"]


@pytest.mark.parametrize("name", OWNERS)
def test_names_and_signatures(name):
    owner = OWNERS[name]
    found = {spell(member, getattr(owner, member)) for member in public_names(owner)}
    assert found == set(API[name])


def test_methods_of_the_layers_and_the_sampler():
    found = [spell(path, operator.attrgetter(path)(up)) for path in METHODS]
    assert found == [path + parameters for path, parameters in METHODS.items()]


@pytest.mark.parametrize("name", TORCHS_LAYERS)
def test_layer_is_built_as_torchs_is(name):
    ours, torchs = getattr(up.nn, name), getattr(torch.nn, name)
    assert issubclass(ours, torchs)
    assert inspect.signature(ours) == inspect.signature(torchs)


def test_exceptions_keep_their_bases():
    assert {name: getattr(up, name).__base__ for name in EXCEPTIONS} == EXCEPTIONS


def test_ragged_has_two_fields_and_packs_are_torchs():
    assert [field.name for field in dataclasses.fields(up.Ragged)] == ["values", "offsets"]
    assert up.PackedSequence is torch.nn.utils.rnn.PackedSequence
