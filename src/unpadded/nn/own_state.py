"""Finding the state that a module keeps for itself, by running copies of it."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unpadded._torch import MODULE_FIELDS, buffers_of, version_of
from unpadded._tree import flatten

# A submodule's name, and then the attributes that lead from it to a value.
Place = tuple[str, ...]
# For each leaf of each attribute, by its name: where it is, the leaf, and its version.
Contents = dict[str, tuple[Place, Any, int]]

_BATCH_SIZES = ("batch_size", "batchsize", "n_batch", "batch")


class Absent:
    """Stands for an attribute that has not been set."""


class Slot(NamedTuple):
    """An attribute that holds state, alone or in a tuple, list, dict or dataclass."""

    place: Place
    example: Any  # of its value, with 0 for each tensor of the state
    axes: dict[str, int]  # where each of those has its rows, by its name

    def rows_in(self, module: nn.Module) -> dict[str, Tensor]:
        leaves = _named_leaves(self.place, read(module, self.place))
        return {name: leaves[name].movedim(axis, 0) for name, axis in self.axes.items()}


def with_rows(slot: Slot, state: Mapping[str, Tensor]) -> Any:
    """A value for the slot. It has copies, since the module may work in place."""
    leaves = _named_leaves(slot.place, slot.example)
    for name, axis in slot.axes.items():
        leaves[name] = state[name].movedim(0, axis).clone(memory_format=torch.contiguous_format)
    return flatten(slot.example)[1].build([*leaves.values()])


def read(module: nn.Module, place: Place) -> Any:
    table, name = _table(module, place)
    return table.get(name, Absent)


def write(module: nn.Module, place: Place, value: Any) -> None:
    table, name = _table(module, place)
    if value is Absent:
        table.pop(name, None)
    else:
        table[name] = value


class Discovery(NamedTuple):
    module: nn.Module  # a copy to work on
    slots: list[Slot]
    batch_sizes: list[Place]  # the attributes that hold the number of rows
    present: list[Tensor]  # the rows of each tensor in the slots


def discover(module: nn.Module, x: Any) -> Discovery:
    xs, tree = flatten(x)
    if not xs or not all(isinstance(leaf, Tensor) and leaf.dim() and len(leaf) for leaf in xs):
        raise ValueError("x must be an example of the input, with at least one row.")
    rows, trial, working = (
        len(xs[0]),
        copy_sharing_parameters(module),
        copy_sharing_parameters(module),
    )
    with torch.random.fork_rng([xs[0].device] * xs[0].is_cuda), torch.enable_grad():
        before = _contents(trial)
        first, second = (_after_a_call(trial, tree, xs) for _ in range(2))
        if grown := next((n for n in second if n not in first and _is_tensor(second[n])), None):
            raise ValueError(
                f"{type(module).__name__} adds {grown} at its second call, but a state must keep "
                "its size. Keep the latest values in a tensor of a fixed shape."
            )
        changing = [n for n in second if _is_tensor(second[n]) and not _is_same(first, second, n)]
        sizes = [place for place, leaf, _ in second.values() if _is_batch_size(place, leaf, rows)]
        for place in sizes:
            write(trial, place, rows + 1)
        more = [torch.cat([leaf, leaf[:1]]) for leaf in xs]
        axes = _axes(trial, {name: second[name] for name in changing}, rows, tree.build(more))
    for name in changing:
        old, new = first[name][1], second[name][1]
        # A weight that is worked out at each call, as pruning does, is no state.
        if name not in axes and (old is new or not torch.equal(torch.as_tensor(old), new)):
            raise ValueError(
                f"{type(module).__name__} changes {name}, of shape {list(new.shape)}, at each "
                "call, but that has no row for each sequence. Give it one, or if it is a batch "
                "norm's, call eval() first."
            )
    if not axes:
        raise ValueError(
            f"{type(module).__name__} changes no tensor of its own from call to call, so it keeps "
            "no state. If it takes its state as an argument, give it to scan as it is."
        )
    _keep_what_was_set_up(working, rows, before, first, second)
    slots = _slots(trial, second, axes)
    given = {name: leaf for name, (_, leaf, _) in _contents(module).items()}
    names = [name for slot in slots for name in slot.axes]
    present = [_present(name, given.get(name), second[name][1], axes[name]) for name in names]
    return Discovery(working, slots, sizes, present)


def _table(module: nn.Module, place: Place) -> tuple[dict[str, Any], str]:
    owner: Any = module.get_submodule(place[0])
    for name in place[1:-1]:
        owner = getattr(owner, name)
    is_buffer = isinstance(owner, nn.Module) and place[-1] in buffers_of(owner)
    return buffers_of(owner) if is_buffer else vars(owner), place[-1]


def _named_leaves(place: Place, value: Any) -> dict[str, Any]:
    leaves, tree = flatten(value)
    return dict(zip(tree.names(".".join(filter(None, place))), leaves, strict=True))


def _contents(module: nn.Module) -> Contents:
    found: Contents = {}
    pending: list[tuple[Place, Any]] = [((name,), each) for name, each in module.named_modules()]
    seen = {id(owner) for _, owner in pending}
    for place, owner in pending:  # which grows as it is read
        buffers = buffers_of(owner) if isinstance(owner, nn.Module) else {}
        for key, value in (vars(owner) | buffers).items():
            if key in MODULE_FIELDS or id(value) in seen:
                continue
            leaves = _named_leaves(own := (*place, key), value)
            if any(leaf is value for leaf in leaves.values()) and _is_a_helper(value):
                seen.add(id(value))
                pending.append((own, value))
            for name, leaf in leaves.items():
                found[name] = own, leaf, version_of(leaf) if isinstance(leaf, Tensor) else 0
    return found


def _is_a_helper(value: Any) -> bool:
    """A plain object, whose attributes may hold state too."""
    is_code = isinstance(value, (type, types.FunctionType, types.MethodType))
    is_other = isinstance(value, (Tensor, nn.Module, types.ModuleType))
    return hasattr(value, "__dict__") and not (is_code or is_other)


def copy_sharing_parameters(module: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(weight): weight for weight in module.parameters()}
    for _, leaf, _ in _contents(module).values():
        if isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf):
            is_trained = leaf.requires_grad and leaf.is_leaf
            memo.setdefault(id(leaf), leaf if is_trained else leaf.detach().clone())
    twin = copy.deepcopy(module, memo)
    # A copy shares functions, so a lambda that reads `self` would go on reading the original.
    for each in twin.modules():
        for name, f in vars(each).items():
            if isinstance(f, types.FunctionType) and f.__closure__:
                held = [cell.cell_contents for cell in f.__closure__]
                if any(isinstance(value, nn.Module) and id(value) in memo for value in held):
                    cells = tuple(types.CellType(memo.get(id(value), value)) for value in held)
                    own = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, cells)
                    own.__kwdefaults__, vars(each)[name] = f.__kwdefaults__, own
    return twin


def _after_a_call(module: nn.Module, tree: Any, xs: list[Tensor]) -> Contents:
    module(tree.build([leaf.detach().clone() for leaf in xs]))
    return _contents(module)


def _is_batch_size(place: Place, value: Any, rows: int) -> bool:
    return type(value) is int and value == rows and place[-1].lstrip("_") in _BATCH_SIZES


def _is_tensor(entry: tuple[Place, Any, int]) -> bool:
    return isinstance(entry[1], Tensor)


def _is_same(old: Contents, new: Contents, name: str) -> bool:
    return name in old and old[name][1] is new[name][1] and old[name][2] == new[name][2]


def _axes(module: nn.Module, changing: Contents, rows: int, more: Any) -> dict[str, int]:
    """Of the rows. Another axis may have their number by chance, so one more row is tried."""
    tensors = {name: leaf.detach() for name, (_, leaf, _) in changing.items()}
    options = {n: [a for a, size in enumerate(t.shape) if size == rows] for n, t in tensors.items()}
    options = {name: axes for name, axes in options.items() if axes}
    guesses = [
        {name: axes[min(choice, len(axes) - 1)] for name, axes in options.items()}
        for choice in range(max(map(len, options.values()), default=0))
    ]
    best: dict[str, int] | None = None
    for guess in guesses:
        slots, order = _slots(module, changing, guess), [*range(rows), 0]
        state = {name: tensors[name].movedim(axis, 0)[order] for name, axis in guess.items()}
        held = [read(module, slot.place) for slot in slots]
        with suppress(Exception):
            for slot in slots:
                write(module, slot.place, with_rows(slot, state))
            module(more)
            after = {name: t for slot in slots for name, t in slot.rows_in(module).items()}
            fits = {n: axis for n, axis in guess.items() if after[n].shape == state[n].shape}
            best = fits if best is None or len(fits) > len(best) else best
        for slot, value in zip(slots, held, strict=True):
            write(module, slot.place, value)
    if best is None and guesses:
        raise ValueError(
            f"{type(module).__name__} fails when {', '.join(options)} and x are given one more "
            "row, but a step must take any number of rows. Take that number from x."
        )
    return best or {}


def _slots(module: nn.Module, contents: Contents, axes: dict[str, int]) -> list[Slot]:
    slots = []
    for place in dict.fromkeys(contents[name][0] for name in axes):
        leaves = _named_leaves(place, value := read(module, place))
        example = flatten(value)[1].build([0 if n in axes else x for n, x in leaves.items()])
        slots.append(Slot(place, example, {name: axes[name] for name in leaves if name in axes}))
    return slots


def _keep_what_was_set_up(
    module: nn.Module, rows: int, before: Contents, first: Contents, second: Contents
) -> None:
    """A flag that says that the state exists has to be set, or the state would be made anew."""
    for name, (place, leaf, _) in first.items():
        is_whole = name == ".".join(filter(None, place))
        is_settled = name in second and _is_same(first, second, name)
        is_new = not _is_same(before, first, name)
        # What follows from the weights or from the example is left for the module to make.
        is_general = not isinstance(leaf, Tensor) or not (leaf.requires_grad or rows in leaf.shape)
        if is_whole and is_settled and is_new and is_general:
            write(module, place, leaf)


def _present(name: str, given: Any, example: Tensor, axis: int) -> Tensor:
    """With the rows first, and only one if they are alike."""
    shape = [*example.shape[:axis], 1, *example.shape[axis + 1 :]]
    if isinstance(given, (int, float, complex)):
        given = torch.tensor(given, dtype=example.dtype)
    if not isinstance(given, Tensor) or given.numel() == 0:
        given = example.new_zeros(())
    given = given.detach().to(example)
    if given.dim() == example.dim():
        shape[axis] = given.shape[axis]
    try:
        rows = given.expand(shape).movedim(axis, 0)
    except RuntimeError:
        if given.any():
            raise ValueError(
                f"The module's {name} has shape {list(given.shape)}, but x makes it "
                f"{list(example.shape)}. Reset the module before it is given to Stateful."
            ) from None
        rows = example.new_zeros(shape).movedim(axis, 0)
    return torch.clone(rows[:1] if (rows == rows[:1]).all() else rows)
