"""The independent answer for `scan`, and the one way that tests compare with it."""

from functools import partial

import torch
from torch import nn

import unpadded as up

BACKENDS = ("eager", "torch", "native")
COMPILED = ("torch", "native")
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}

# Unsorted, with a tie, empty sequences, and more rows than one tile of a matmul holds.
LENGTHS = (3, 0, 7, 1, 4, 7, 2, 5, 1, 0)


def randn(*shape, dtype=torch.float64):
    """A random tensor that asks for its gradient."""
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def ragged(*features, lengths=LENGTHS, dtype=torch.float64):
    """Random sequences that ask for their gradient."""
    return up.Ragged.from_lengths(randn(sum(lengths), *features, dtype=dtype), lengths)


def map_leaves(function, tree, *others):
    """Like torch's `tree_map`, but a `Ragged` is a leaf and dicts are matched by key."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {k: map_leaves(function, tree[k], *(other[k] for other in others)) for k in tree}
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, *others)


def first_tokens(xs, init):
    """An example of one step's input, with as many rows as `init`."""
    rows = len(next(iter(named_tensors(init, "init").values())))
    return map_leaves(lambda x: x.flat_values[:rows], xs)


def named_tensors(tree, name):
    """The tensors of a tree by their paths, such as `final["h"]`."""
    if isinstance(tree, up.Ragged):
        return {name: tree.flat_values, f"{name}.offsets": tree.offsets}
    if isinstance(tree, dict):
        children = {f'{name}["{key}"]': tree[key] for key in sorted(tree)}
    elif isinstance(tree, (tuple, list)):
        children = {f"{name}[{at}]": child for at, child in enumerate(tree)}
    else:
        return {} if tree is None else {name: tree}
    return {k: v for path, child in children.items() for k, v in named_tensors(child, path).items()}


def one_at_a_time(step, xs, init, *, static=None, reverse=False):
    """`scan` as a plain loop over each sequence alone. `xs` has one level and some tokens."""
    inputs = []
    map_leaves(inputs.append, xs)
    lengths = [len(sequence) for sequence in inputs[0]]
    sequences = map_leaves(lambda x: x.unbind().__getitem__, xs)
    ys, finals = [], []
    for row, length in enumerate(lengths):
        sequence = map_leaves(lambda get, row=row: get(row), sequences)
        state, outputs = _row(init, row), {}
        extra = () if static is None else (_row(static, row),)
        for at in reversed(range(length)) if reverse else range(length):
            outputs[at], state = step(_row(sequence, at), state, *extra)
        ys += [outputs[at] for at in range(length)]
        finals.append(state)
    ys, final = (map_leaves(lambda *rows: torch.cat(rows), *trees) for trees in (ys, finals))
    if any(isinstance(x, up.Ragged) for x in inputs):
        return map_leaves(lambda y: up.Ragged.from_lengths(y, lengths), ys), final
    return map_leaves(lambda y: y.unflatten(0, (len(lengths), -1)), ys), final


def assert_matches_reference(
    step, xs, init, *, backend, weights=None, reference=one_at_a_time, elementwise=False, **options
):
    """Compares the values and every gradient of a scan with the reference's, and returns the scan.

    `weights` is a tree of the tensors that the step captures; a module's own are the default.
    """
    if weights is None and isinstance(step, nn.Module):
        weights = dict(step.named_parameters())
    sources = {"xs": xs, "init": init, "static": options.get("static"), "weights": weights}
    inputs = {
        f"the gradient of {path}": tensor
        for name, tree in sources.items()
        for path, tensor in named_tensors(tree, name).items()
        if tensor.requires_grad
    }
    wanted, result = (
        run(step, xs, init, **options) for run in (reference, partial(up.scan, backend=backend))
    )
    assert map_leaves(type, result) == map_leaves(type, wanted)
    assert_close(_with_gradients(result, inputs), _with_gradients(wanted, inputs), elementwise)
    return result


def assert_close(actual, expected, elementwise=False):
    """Compares two dicts of tensors, and names every one that differs.

    An error counts relative to the tensor's largest finite value. With `elementwise` it counts
    relative to each value above 1, so that a huge value does not excuse its neighbours.
    """
    assert actual.keys() == expected.keys()
    failures = []
    for name, wanted in expected.items():
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        finite = wanted.detach().double().nan_to_num(0, 0, 0).abs().flatten()
        scale = 1 if elementwise else max([1e-3, *finite.tolist()])
        bounds = {"atol": tolerance * scale, "rtol": tolerance if elementwise else 0}
        try:
            torch.testing.assert_close(actual[name], wanted, equal_nan=True, **bounds)
        except AssertionError as error:
            failures.append(f"{name}: {' '.join(str(error).split())}")
    if failures:
        raise AssertionError("\n".join(failures))


def _row(tree, at):
    return map_leaves(lambda tensor: tensor[at : at + 1], tree)


def _with_gradients(result, inputs):
    outputs = named_tensors(result[0], "ys") | named_tensors(result[1], "final")
    if not inputs or not torch.is_grad_enabled():
        return outputs
    # Drawn for every output, since a backend may mark one as differentiable that need not be.
    generator = torch.Generator().manual_seed(1)
    seeds = [(t, torch.randn(t.shape, generator=generator)) for t in outputs.values()]
    loss = sum((t * seed).sum() for t, seed in seeds if t.requires_grad)
    # The graph is kept, because both runs share whatever computed the inputs and the weights.
    gradients = torch.autograd.grad(
        loss, list(inputs.values()), retain_graph=True, materialize_grads=True
    )
    return outputs | dict(zip(inputs, gradients, strict=True))
