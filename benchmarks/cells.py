"""Fourteen recurrent cells in plain PyTorch, written from the papers' equations.

Each class in ``CELLS`` is built as ``Cell(input_size, hidden_size)`` and offers
``forward(x, state) -> (y, state)`` on a batch of independent rows, ``init_state(batch, dtype)``
and ``make_inputs(tokens, dtype, generator)``. One seed gives the same inputs in every dtype.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Pair = tuple[Tensor, Tensor]


class Cell(nn.Module):
    """Defaults: Gaussian inputs and one zero state vector."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size

    def init_state(self, batch: int, dtype: torch.dtype) -> Any:
        return torch.zeros(batch, self.hidden_size, dtype=dtype)

    def make_inputs(self, tokens: int, dtype: torch.dtype, generator: torch.Generator) -> Any:
        return torch.randn(tokens, self.input_size, generator=generator).to(dtype)


class PairCell(Cell):
    """A cell whose state is two vectors."""

    def init_state(self, batch: int, dtype: torch.dtype) -> Pair:
        shape = (batch, self.hidden_size)
        return torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)


def _uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(*shape).uniform_(-bound, bound))


class LSTM(PairCell):
    """Hochreiter and Schmidhuber 1997, Long Short-Term Memory, with a forget gate."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.ih = nn.Linear(input_size, 4 * hidden_size)
        self.hh = nn.Linear(hidden_size, 4 * hidden_size, bias=False)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, c = state
        i, f, g, o = (self.ih(x) + self.hh(h)).chunk(4, dim=-1)
        c = torch.sigmoid(f + 1.0) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, (h, c)


class GRU(Cell):
    """Cho et al. 2014, Learning Phrase Representations using RNN Encoder-Decoder."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.W = _uniform(3 * hidden_size, input_size, bound=input_size**-0.5)
        self.U = _uniform(3 * hidden_size, hidden_size, bound=hidden_size**-0.5)
        self.b = _uniform(3 * hidden_size, bound=0.1)

    def forward(self, x: Tensor, h: Tensor) -> Pair:
        n = self.hidden_size
        gx = F.linear(x, self.W, self.b)
        gates = (gx[:, : 2 * n] + F.linear(h, self.U[: 2 * n])).sigmoid()
        r, z = gates[:, :n], gates[:, n:]
        candidate = (gx[:, 2 * n :] + F.linear(r * h, self.U[2 * n :])).tanh()
        h = z * h + (1 - z) * candidate
        return h, h


class ElmanLM(Cell):
    """Elman 1990, Finding Structure in Time, reading token ids and predicting the next."""

    vocab_size = 50

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.embed = nn.Embedding(self.vocab_size, input_size, padding_idx=0)
        self.i2h = nn.Linear(input_size + hidden_size, hidden_size)
        self.h2o = nn.Linear(hidden_size, self.vocab_size)

    def forward(self, token: Tensor, hidden: Tensor) -> Pair:
        combined = torch.cat((self.embed(token), hidden), 1)
        hidden = torch.tanh(self.i2h(combined))
        return F.log_softmax(self.h2o(hidden), dim=1), hidden

    def make_inputs(self, tokens: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        return torch.randint(self.vocab_size, (tokens,), generator=generator)


class LayerNormLSTM(PairCell):
    """Ba, Kiros and Hinton 2016, Layer Normalization."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.weight_ih = _uniform(4 * hidden_size, input_size, bound=input_size**-0.5)
        self.weight_hh = _uniform(4 * hidden_size, hidden_size, bound=hidden_size**-0.5)
        self.ln_ih = nn.LayerNorm(4 * hidden_size)
        self.ln_hh = nn.LayerNorm(4 * hidden_size)
        self.ln_c = nn.LayerNorm(hidden_size)
        nn.init.constant_(self.ln_hh.weight, 0.5)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        hx, cx = state
        gates = self.ln_ih(torch.mm(x, self.weight_ih.t()))
        gates = gates + self.ln_hh(torch.mm(hx, self.weight_hh.t()))
        i, f, o, g = gates.split(self.hidden_size, 1)
        cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
        hy = o.sigmoid() * self.ln_c(cy).tanh()
        return hy, (hy, cy)


class Mogrifier(PairCell):
    """Melis, Kocisky and Blunsom 2020, Mogrifier LSTM."""

    def __init__(self, input_size: int, hidden_size: int, rounds: int = 5) -> None:
        super().__init__(input_size, hidden_size)
        sizes = [(hidden_size, input_size), (input_size, hidden_size)]
        self.rounds = nn.ModuleList(nn.Linear(*sizes[i % 2], bias=False) for i in range(rounds))
        self.lstm = nn.LSTMCell(input_size, hidden_size)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        h, c = state
        for i, layer in enumerate(self.rounds):
            if i % 2 == 0:
                x = 2 * torch.sigmoid(layer(h)) * x
            else:
                h = 2 * torch.sigmoid(layer(x)) * h
        h, c = self.lstm(x, (h, c))
        return h, (h, c)


class SRU(Cell):
    """Lei et al. 2018, Simple Recurrent Units for Highly Parallelizable Recurrence."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.weight = _uniform(input_size, 4 * hidden_size, bound=math.sqrt(3 / input_size))
        self.v = _uniform(2, hidden_size, bound=0.5)
        self.bias = nn.Parameter(torch.zeros(2, hidden_size))
        self.alpha = math.sqrt(3)

    def forward(self, x: Tensor, c: Tensor) -> Pair:
        u = (x @ self.weight).view(x.size(0), self.hidden_size, 4)  # gates are interleaved
        f = torch.sigmoid(u[..., 1] + self.v[0] * c + self.bias[0])
        r = torch.sigmoid(u[..., 2] + self.v[1] * c + self.bias[1])
        c = f * c + (1.0 - f) * u[..., 0]
        return r * c + (1.0 - r) * u[..., 3] * self.alpha, c


class SLSTMState(NamedTuple):
    """Hidden, cell, normaliser and stabiliser states."""

    h: Tensor
    c: Tensor
    n: Tensor
    m: Tensor


class SLSTM(Cell):
    """Beck et al. 2024, xLSTM: the sLSTM, with exponential gates and per-head recurrence."""

    heads = 4

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        d = hidden_size // self.heads
        self.W = nn.Linear(input_size, 4 * hidden_size)
        self.R = _uniform(4, self.heads, d, d, bound=d**-0.5)

    def forward(self, x: Tensor, state: SLSTMState) -> tuple[Tensor, SLSTMState]:
        batch = x.shape[0]
        recurrent = torch.einsum("bhi,ghoi->bgho", state.h.reshape(batch, self.heads, -1), self.R)
        i, f, z, o = (self.W(x).view(batch, 4, -1) + recurrent.flatten(2)).unbind(1)
        log_f = F.logsigmoid(f + 3.0) + state.m
        m = torch.maximum(log_f, i)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c = f * state.c + i * torch.tanh(z)
        n = f * state.n + i
        h = torch.sigmoid(o) * c / n
        return h, SLSTMState(h, c, n, m)

    def init_state(self, batch: int, dtype: torch.dtype) -> SLSTMState:
        return SLSTMState(*(torch.zeros(batch, self.hidden_size, dtype=dtype) for _ in range(4)))


class DeltaNet(Cell):
    """Schlag et al. 2021, Linear Transformers Are Secretly Fast Weight Programmers (L2 keys)."""

    head_dim = 8

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.heads = hidden_size // self.head_dim
        self.qkv = nn.Linear(input_size, 3 * hidden_size, bias=False)
        self.beta = nn.Linear(input_size, self.heads)

    def forward(self, x: Tensor, memory: Tensor) -> Pair:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, self.head_dim)).unbind(-3)
        q, k = F.normalize(F.silu(q), dim=-1), F.normalize(F.silu(k), dim=-1)
        error = v - torch.einsum("bhvk,bhk->bhv", memory, k)
        update = self.beta(x).sigmoid()[..., None] * error
        memory = memory + torch.einsum("bhv,bhk->bhvk", update, k)
        return torch.einsum("bhvk,bhk->bhv", memory, q).flatten(1), memory

    def init_state(self, batch: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(batch, self.heads, self.head_dim, self.head_dim, dtype=dtype)


class GRUD(Cell):
    """Che et al. 2018, RNNs for Multivariate Time Series with Missing Values."""

    x_mean: Tensor

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.register_buffer("x_mean", torch.linspace(-0.5, 0.5, input_size))
        self.decay_w = nn.Parameter(torch.rand(input_size))
        self.decay_b = _uniform(input_size, bound=0.2)
        self.decay_h = nn.Linear(input_size, hidden_size)
        self.z, self.r, self.n = (
            nn.Linear(2 * input_size + hidden_size, hidden_size) for _ in range(3)
        )

    def forward(
        self, inputs: tuple[Tensor, Tensor, Tensor], state: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        x, observed, delta = inputs
        gamma_x = torch.exp(-F.relu(delta * self.decay_w + self.decay_b))
        gamma_h = torch.exp(-self.decay_h(delta).clamp(min=0))
        last = torch.where(observed, x, state["last"])
        x = torch.where(observed, x, gamma_x * last + (1 - gamma_x) * self.x_mean)
        h, mask = gamma_h * state["h"], observed.to(x.dtype)
        joined = torch.cat([x, h, mask], dim=-1)
        z, r = torch.sigmoid(self.z(joined)), torch.sigmoid(self.r(joined))
        h = (1 - z) * h + z * torch.tanh(self.n(torch.cat([x, r * h, mask], dim=-1)))
        return h, {"last": last, "h": h}  # key order differs from init_state, as dicts allow

    def init_state(self, batch: int, dtype: torch.dtype) -> dict[str, Tensor]:
        return {
            "h": torch.zeros(batch, self.hidden_size, dtype=dtype),
            "last": torch.zeros(batch, self.input_size, dtype=dtype),
        }

    def make_inputs(
        self, tokens: int, dtype: torch.dtype, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, u, delta = (
            draw(tokens, self.input_size, generator=generator)
            for draw in (torch.randn, torch.rand, torch.rand)
        )
        return x.to(dtype), u < 0.4, (2 * delta).to(dtype)


class CoRNN(PairCell):
    """Rusch and Mishra 2021, Coupled Oscillatory Recurrent Neural Network (coRNN)."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.dt, self.gamma, self.epsilon = 0.05, 2.7, 4.7
        self.i2h = nn.Linear(input_size + 2 * hidden_size, hidden_size)

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        y, z = state
        force = self.i2h(torch.cat((x, z, y), 1)).tanh_()
        acceleration = force - self.gamma * y
        acceleration -= self.epsilon * z
        z = z + self.dt * acceleration
        y = torch.add(y, z, alpha=self.dt)
        return y, (y, z)


class ODERNN(Cell):
    """Rubanova et al. 2019, Latent ODEs for Irregularly-Sampled Time Series, with one RK4 step."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.field = nn.Sequential(
            nn.Linear(hidden_size, 50), nn.Softplus(), nn.Linear(50, hidden_size), nn.Tanh()
        )
        self.update = nn.GRUCell(input_size, hidden_size)

    def forward(self, inputs: Pair, h: Tensor) -> Pair:
        x, dt = inputs
        dt = dt.unsqueeze(-1)
        k1 = self.field(h)
        k2 = self.field(h + dt / 2 * k1)
        k3 = self.field(h + dt / 2 * k2)
        k4 = self.field(h + dt * k3)
        h = self.update(x, h + dt * (k1 + 2 * k2 + 2 * k3 + k4) / 6)
        return h, h

    def make_inputs(self, tokens: int, dtype: torch.dtype, generator: torch.Generator) -> Pair:
        x = super().make_inputs(tokens, dtype, generator)
        return x, torch.rand(tokens, generator=generator).to(dtype)


class LIF(PairCell):
    """Neftci, Mostafa and Zenke 2019, Surrogate Gradient Learning in Spiking Neural Networks."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.fc = nn.Linear(input_size, hidden_size)
        self.rec = _uniform(hidden_size, hidden_size, bound=0.2 * hidden_size**-0.5)
        self.beta = nn.Parameter(torch.empty(hidden_size).uniform_(0.7, 0.95))
        self.threshold = 1.0

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        v, spikes = state
        v = self.beta.clamp(0, 1) * v * (1 - spikes.detach()) + self.fc(x) + spikes @ self.rec
        soft = torch.sigmoid(4 * (v - self.threshold))
        spikes = (v > self.threshold).type_as(v) + (soft - soft.detach())
        return spikes, (v, spikes)


class CRFForward(Cell):
    """Lafferty, McCallum and Pereira 2001, Conditional Random Fields: the scaled forward pass."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.emission = nn.Linear(input_size, hidden_size)
        self.transitions = nn.Parameter(torch.randn(hidden_size, hidden_size))

    def forward(self, x: Tensor, state: Pair) -> tuple[Tensor, Pair]:
        alpha, log_z = state
        alpha = torch.logsumexp(alpha.unsqueeze(2) + self.transitions, dim=1) + self.emission(x)
        scale = alpha.logsumexp(-1)
        alpha = alpha - scale[:, None]
        return alpha, (alpha, log_z + scale)

    def init_state(self, batch: int, dtype: torch.dtype) -> Pair:
        alpha = torch.full((batch, self.hidden_size), -math.log(self.hidden_size), dtype=dtype)
        return alpha, torch.zeros(batch, dtype=dtype)


class _MinGRU(nn.Module):
    """Feng et al. 2024, Were RNNs All We Needed?"""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.proj = nn.Linear(input_size, 2 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        candidate, gate = self.proj(x).chunk(2, -1)
        return torch.lerp(h, candidate, gate.sigmoid())


class _IndRNN(nn.Module):
    """Li et al. 2018, Independently Recurrent Neural Network."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.proj = nn.Linear(input_size, hidden_size)
        self.u = nn.Parameter(0.95 * torch.rand(hidden_size))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return F.relu(torch.addcmul(self.proj(x), self.u, h), inplace=True)


class StackedMinGRUIndRNN(Cell):
    """A minGRU (Feng et al. 2024) under an IndRNN (Li et al. 2018), both in one step."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.layers = nn.ModuleList(
            [_MinGRU(input_size, hidden_size), _IndRNN(hidden_size, hidden_size)]
        )

    def forward(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        new_state = []
        for layer, h in zip(self.layers, state, strict=True):
            x = layer(x, h)
            new_state.append(x)
        return x, new_state

    def init_state(self, batch: int, dtype: torch.dtype) -> list[Tensor]:
        return [torch.zeros(batch, self.hidden_size, dtype=dtype) for _ in self.layers]


CELLS: dict[str, type[Cell]] = {
    "lstm": LSTM,
    "gru": GRU,
    "elman_lm": ElmanLM,
    "layernorm_lstm": LayerNormLSTM,
    "mogrifier": Mogrifier,
    "sru": SRU,
    "slstm": SLSTM,
    "deltanet": DeltaNet,
    "gru_d": GRUD,
    "cornn": CoRNN,
    "ode_rnn": ODERNN,
    "lif_detach": LIF,
    "crf_forward": CRFForward,
    "stacked_mingru_indrnn": StackedMinGRUIndRNN,
}
