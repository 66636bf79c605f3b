"""Optimizers, with Paddle's formulas and its names for their state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded.fluid import unique_name
from unpadded.fluid.averaging import ModelAverage as ModelAverage
from unpadded.fluid.backward import Names, append_backward
from unpadded.fluid.building import Layer, persistable
from unpadded.fluid.clip import GradientClipBase, GradientClipByGlobalNorm
from unpadded.fluid.errors import refuse, unsupported_names
from unpadded.fluid.framework import Program, default_main_program, program_guard
from unpadded.fluid.operators import Operator
from unpadded.fluid.regularizer import WeightDecayRegularizer
from unpadded.fluid.variable import Parameter, Spec, Variable, check_variable

Pairs = Sequence[tuple[Variable, Variable]]


class Optimizer(ABC):
    """Clips the gradients, adds weight decay to them, and updates each parameter in place.

    `learning_rate` is a number, or a variable of shape `[1]` that may be fed or computed.
    """

    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Names | None = None,
        regularization: WeightDecayRegularizer | None = None,
        name: str | None = None,
        grad_clip: GradientClipBase | None = None,
    ) -> None:
        for argument, given, kind in (
            ("regularization", regularization, WeightDecayRegularizer),
            ("grad_clip", grad_clip, GradientClipBase),
        ):
            if given is not None and not isinstance(given, kind):
                raise TypeError(f"{argument} must be a {kind.__name__}, but is {given!r}.")
        self._learning_rate, self._parameters, self._name = learning_rate, parameter_list, name
        self.regularization, self._grad_clip = regularization, grad_clip
        self._variables: dict[Hashable, Variable] = {}

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Names | None = None,
    ) -> tuple[list[Operator], Pairs]:
        """Makes each run of the loss's program a training step."""
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(pairs), pairs

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Names | None = None,
    ) -> Pairs:
        chosen = self._parameters if parameter_list is None else parameter_list
        return append_backward(check_variable(loss, "loss"), chosen, no_grad_set)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        operators = default_main_program().global_block().ops
        start, rate = len(operators), self._rate()
        pairs = [(p, g) for p, g in params_grads if isinstance(p, Parameter) and p.trainable]
        for parameter, gradient in self._clipped(pairs):
            layer = Layer(type(self).__name__.lower(), role="optimize")
            if decay := parameter.regularizer or self.regularization:
                (gradient,) = layer.emit(
                    decay, [gradient, parameter], lod="keep", specs=[gradient.spec]
                )
            state = [parameter, *self._state(parameter)]
            attrs = {"scale": parameter.optimize_attr["learning_rate"]}
            layer.emit(self._step, [gradient, rate, *state], attrs, lod="drop", into=state)
        return operators[start:]

    @abstractmethod
    def _update(
        self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor
    ) -> None: ...

    def _state(self, parameter: Variable) -> list[Variable]:
        return []

    def _step(self, gradient: Tensor, rate: Tensor, *state: Tensor, scale: float) -> Any:
        with torch.no_grad():
            rate = rate.reshape(())
            self._update(state[0], gradient, rate if scale == 1 else rate * scale, *state[1:])
        return state

    def _accumulator(
        self, parameter: Variable, kind: str, value: float = 0.0, shape: tuple[int, ...] = ()
    ) -> Variable:
        prefix = f"{self._name}_" if self._name else ""
        spec = Spec(shape or parameter.shape, parameter.dtype)
        return self._variable(f"{prefix}{parameter.name}_{kind}", spec, value)

    def _rate(self) -> Variable:
        if isinstance(self._learning_rate, Variable):
            return self._learning_rate
        return self._variable("learning_rate", Spec((1,), torch.float32), self._learning_rate)

    def _variable(self, stem: str, spec: Spec, value: float) -> Variable:
        key = (default_main_program(), stem)
        if key not in self._variables:
            self._variables[key] = persistable(unique_name.generate(stem), spec, value, "optimize")
        return self._variables[key]

    def _clipped(
        self, pairs: Sequence[tuple[Parameter, Variable]]
    ) -> list[tuple[Parameter, Variable]]:
        groups: dict[Hashable, tuple[GradientClipBase, list[int]]] = {}
        for at, (parameter, _) in enumerate(pairs):
            clip = self._grad_clip or parameter.gradient_clip_attr
            if clip and (clip.need_clip is None or clip.need_clip(parameter)):
                key: Hashable = clip
                if isinstance(clip, GradientClipByGlobalNorm):
                    key = (clip.group_name, clip.clip_norm)
                groups.setdefault(key, (clip, []))[1].append(at)
        result = list(pairs)
        for clip, members in groups.values():
            raw = [pairs[at][1] for at in members]
            clipped = Layer("clip", role="optimize").emit(clip, raw, specs=[g.spec for g in raw])
            for at, gradient in zip(members, clipped, strict=True):
                result[at] = pairs[at][0], gradient
        return result


class SGD(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Names | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, name, grad_clip)

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        parameter.addcmul_(gradient, rate, value=-1)


class Momentum(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable,
        momentum: float,
        parameter_list: Names | None = None,
        use_nesterov: bool = False,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, name, grad_clip)
        self._momentum, self._use_nesterov = momentum, use_nesterov

    def _state(self, parameter: Variable) -> list[Variable]:
        return [self._accumulator(parameter, "velocity")]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        velocity = state[0].mul_(self._momentum).add_(gradient)
        if self._use_nesterov:
            velocity = gradient.add(velocity, alpha=self._momentum)
        parameter.addcmul_(velocity, rate, value=-1)


class Adagrad(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        parameter_list: Names | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, name, grad_clip)
        self._epsilon, self._start = epsilon, initial_accumulator_value

    def _state(self, parameter: Variable) -> list[Variable]:
        return [self._accumulator(parameter, "moment", self._start)]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        spread = state[0].addcmul_(gradient, gradient).sqrt().add_(self._epsilon)
        parameter.addcdiv_(gradient, spread.div_(rate), value=-1)


class Adam(Optimizer):
    """Unlike torch's, it adds `epsilon` before it corrects the bias."""

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Names | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        refuse("Adam", lazy_mode=lazy_mode)
        super().__init__(learning_rate, parameter_list, regularization, name, grad_clip)
        self._beta1, self._beta2, self._epsilon = float(beta1), float(beta2), epsilon

    def _state(self, parameter: Variable) -> list[Variable]:
        return [
            self._accumulator(parameter, "moment1"),
            self._accumulator(parameter, "moment2"),
            self._accumulator(parameter, "beta1_pow_acc", self._beta1, (1,)),
            self._accumulator(parameter, "beta2_pow_acc", self._beta2, (1,)),
        ]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        mean, square, power1, power2 = state
        mean.lerp_(gradient, 1 - self._beta1)
        square.mul_(self._beta2).addcmul_(gradient, gradient, value=1 - self._beta2)
        rate = rate * (1 - power2).sqrt() / (1 - power1)
        parameter.addcdiv_(mean, square.sqrt().add_(self._epsilon).div_(rate), value=-1)
        power1.mul_(self._beta1)
        power2.mul_(self._beta2)


class Adamax(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._beta1, self._beta2, self._epsilon = beta1, beta2, epsilon

    def _state(self, parameter: Variable) -> list[Variable]:
        moments = [self._accumulator(parameter, kind) for kind in ("moment", "inf_norm")]
        return [*moments, self._accumulator(parameter, "beta1_pow_acc", self._beta1, (1,))]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        mean, largest, power = state
        mean.lerp_(gradient, 1 - self._beta1)
        largest.mul_(self._beta2).add_(self._epsilon).clamp_(min=gradient.abs())
        parameter.addcdiv_(mean * (rate / (1 - power)), largest, value=-1)
        power.mul_(self._beta1)


class DecayedAdagrad(Optimizer):
    def __init__(
        self,
        learning_rate: float | Variable,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._decay, self._epsilon = decay, epsilon

    def _state(self, parameter: Variable) -> list[Variable]:
        return [self._accumulator(parameter, "moment")]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        square = state[0].lerp_(gradient.square(), 1 - self._decay)
        parameter.sub_(rate * gradient / (square.sqrt() + self._epsilon))


class Adadelta(Optimizer):
    """Like Paddle's, it ignores the rate, and its mean of squared steps includes this one."""

    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._epsilon, self._rho = epsilon, rho

    def _state(self, parameter: Variable) -> list[Variable]:
        return [self._accumulator(parameter, f"_avg_squared_{of}") for of in ("grad", "update")]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        gradients, updates = state
        gradients.lerp_(gradient.square(), 1 - self._rho)
        scaled = gradient / (gradients + self._epsilon).sqrt()
        updates.lerp_(scaled.square() * (updates + self._epsilon), 1 - self._rho)
        parameter.addcmul_(scaled, (updates + self._epsilon).sqrt(), value=-1)


class RMSProp(Optimizer):
    """Unlike torch's, it adds `epsilon` under the root, and its momentum holds the rate."""

    def __init__(
        self,
        learning_rate: float | Variable,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._rho, self._epsilon, self._momentum, self._centered = rho, epsilon, momentum, centered

    def _state(self, parameter: Variable) -> list[Variable]:
        return [self._accumulator(parameter, k) for k in ("momentum", "mean_square", "mean_grad")]

    def _update(self, parameter: Tensor, gradient: Tensor, rate: Tensor, *state: Tensor) -> None:
        velocity, square, mean = state
        spread = square.lerp_(gradient.square(), 1 - self._rho)
        if self._centered:
            spread = spread - mean.lerp_(gradient, 1 - self._rho).square()
        velocity.mul_(self._momentum).addcdiv_(rate * gradient, (spread + self._epsilon).sqrt())
        parameter.sub_(velocity)


AdamaxOptimizer, DecayedAdagradOptimizer = Adamax, DecayedAdagrad
AdadeltaOptimizer, RMSPropOptimizer = Adadelta, RMSProp
SGDOptimizer, MomentumOptimizer, AdagradOptimizer, AdamOptimizer = SGD, Momentum, Adagrad, Adam

__getattr__ = unsupported_names(__name__)
