"""Learning rates that follow the number of runs. A test program's runs do not count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unpadded.fluid.building import Layer, persistable
from unpadded.fluid.framework import default_main_program
from unpadded.fluid.layers.arithmetic import increment
from unpadded.fluid.operators import Role
from unpadded.fluid.variable import Spec, Variable

_RATE = Spec((1,), torch.float32)


def autoincreased_step_counter(
    counter_name: str | None = None, begin: int = 1, step: int = 1
) -> Variable:
    """An int64 that is `begin` in the first run, and grows by `step` in each later one."""
    return _counter(counter_name or "@STEP_COUNTER@", begin, step, "forward")


def _counter(name: str, begin: int, step: int, role: Role) -> Variable:
    block = default_main_program().global_block()
    if not block.has_var(name):
        increment(persistable(name, Spec((1,), torch.int64), begin - 1), step)
        block.ops[-1] = block.ops[-1]._replace(role=role)
    return block.var(name)


def _decay_step_counter(begin: int = 0) -> Variable:
    return _schedule(lambda step: step, begin=begin)


def _schedule(
    rule: Callable[..., Tensor],
    *others: Variable,
    begin: int = 0,
    stored_as: str = "",
) -> Variable:
    """`stored_as` is the variable in which Paddle's checkpoints hold the rate."""
    counter, layer = _counter("@LR_DECAY_COUNTER@", begin, 1, "optimize"), Layer("schedule")
    into = None
    if stored_as:
        block = layer.block
        into = [
            block.var(stored_as) if block.has_var(stored_as) else persistable(stored_as, _RATE, 0)
        ]

    def kernel(step: Tensor, *others: Tensor) -> Tensor:
        return rule(step.float(), *others)

    layer.role = "optimize" if stored_as else "forward"  # or every run would store it
    return layer.emit(kernel, [counter, *others], specs=[_RATE], into=into)[0]


def _decay(rule: Callable[[Tensor], Tensor], decay_steps: float, staircase: bool) -> Variable:
    return _schedule(lambda n: rule((n / decay_steps).floor() if staircase else n / decay_steps))


def noam_decay(d_model: float, warmup_steps: float, learning_rate: float = 1.0) -> Variable:
    scale = learning_rate * d_model**-0.5
    return _schedule(lambda n: scale * n.rsqrt().minimum(n * warmup_steps**-1.5), begin=1)


def exponential_decay(
    learning_rate: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    return _decay(lambda t: learning_rate * decay_rate**t, decay_steps, staircase)


def natural_exp_decay(
    learning_rate: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    return _decay(lambda t: learning_rate * (-decay_rate * t).exp(), decay_steps, staircase)


def inverse_time_decay(
    learning_rate: float, decay_steps: float, decay_rate: float, staircase: bool = False
) -> Variable:
    return _decay(lambda t: learning_rate / (1 + decay_rate * t), decay_steps, staircase)


def polynomial_decay(
    learning_rate: float,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Variable:
    def rule(t: Tensor) -> Tensor:
        done = t / t.ceil().clamp(min=1) if cycle else t.clamp(max=1)
        return (1 - done).pow(power) * (learning_rate - end_learning_rate) + end_learning_rate

    return _decay(rule, decay_steps, False)


def cosine_decay(learning_rate: float, step_each_epoch: float, epochs: float) -> Variable:
    return _decay(
        lambda epoch: learning_rate / 2 * ((epoch * math.pi / epochs).cos() + 1),
        step_each_epoch,
        True,
    )


def piecewise_decay(boundaries: Sequence[float], values: Sequence[float]) -> Variable:
    """`values[i]` before step `boundaries[i]`, and the last value after them all."""
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need one more value, not {len(values)}.")
    pieces = list(zip([*boundaries, math.inf], values, strict=True))

    def rule(step: Tensor) -> Tensor:
        return torch.full_like(step, next(value for end, value in pieces if step < end))

    return _schedule(rule, stored_as="learning_rate")


def linear_lr_warmup(
    learning_rate: float | Variable, warmup_steps: float, start_lr: float, end_lr: float
) -> Variable:
    """From `start_lr` towards `end_lr` for `warmup_steps`, and then `learning_rate`."""
    later = [learning_rate] if isinstance(learning_rate, Variable) else []
    constant = 0.0 if isinstance(learning_rate, Variable) else learning_rate

    def rule(step: Tensor, rate: Tensor | float = constant) -> Tensor:
        warm = start_lr + (end_lr - start_lr) * step / warmup_steps
        return torch.where(step < warmup_steps, warm, rate)

    return _schedule(rule, *later, stored_as="learning_rate_warmup")
