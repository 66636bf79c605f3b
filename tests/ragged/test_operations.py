"""Each expression gives for every sequence of `r` what it gives on that sequence alone.

`r` is `[batch, steps*, 4]`, or has more levels, and `q` is a dense `[batch, 4]`.
"""

import itertools

import pytest
import torch

from ragged.alone import (
    assert_as_if_alone,
    assert_runs_on_meta,
    batches,
    build,
    expression,
    rows_for,
)
from unpadded import Ragged
from unpadded.ragged.ops.pointwise import pointwise
from unpadded.ragged.ops.table import RULES

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")  # torch's, for no tokens

ELEMENTWISE = [
    "r + 1, 1 - r, r * r, 2 / r, r.detach() // 0.3, -r, r % 2, 2**r, r**2, abs(r)",
    "r > 0, r == r, 0 <= r, ~(r < 0) & (r != 1) | (r >= 2) ^ True",
    "r + q[:, None], q[:, None] - r, q[:, None] / r, q[:, None] > r, r * q[:, None, :1]",
    "r + torch.arange(4, device=r.device), r * torch.ones(1, 1, 4, device=r.device)",
    "r[..., 0] * q[:, :1], r[..., :1] * r",
    "torch.where(r > 0, r, q[:, None]), r.masked_fill(r < 0, 3), r.clamp(max=q[:, None])",
    "torch.add(input=r, other=q[:, None], alpha=2), torch.lerp(q[:, None], r, r.sigmoid())",
    "torch.max(r, q[:, None]), torch.min(q[:, None], r), r.max(other=-r)",
    "F.gelu(r, approximate='tanh'), F.relu(r * 1, inplace=True), torch.special.expit(r)",
    "(r * 1).add_(q[:, None]).tanh_(), torch.ones_like(r), r.float(), r.detach() * r",
    "r.long().type_as(r), q.float().type_as(r), q.float().to(r), q[:, None].expand_as(r)",
]
REDUCTIONS = [
    "r.sum(1), torch.sum(r, dim=-2, keepdim=True), r.sum((1, 2)), r.sum([2, 1], True)",
    "r.sum(axis=1, keepdims=True), r.sum(1, dtype=torch.float32), (r > 0).sum(1), r.nansum(1)",
    "r.mean(1), r.mean((1, 2), keepdim=True), r - r.mean(1, keepdim=True), r[..., 0].mean(-1)",
    "r.logsumexp(1), (r > 0).logsumexp(1), r.prod(1), (r > 1).any(1), (r > -1).all(1)",
    "r.norm(dim=1), torch.norm(r, 1, 1), torch.linalg.vector_norm(r, ord=3, dim=(1, 2))",
    "r.softmax(1), F.softmax(r, dim=1), F.log_softmax(r, 1), F.softmin(r, 1)",
    "r.cumsum(1), r.cumprod(1), r.logcumsumexp(1), (r > 0).cumsum(1), r[..., 0].softmax(-1)",
    "r.sum(-1), r.mean(2, True), r.amax(-1), r.argmin(-1), r.norm(dim=-1), *r.max(-1)",
    "r.softmax(-1), r.cumsum(2), r.logsumexp(-1), *torch.std_mean(r, -1), F.normalize(r, 1)",
    "torch.linalg.norm(r, dim=-1), torch.linalg.norm(r, 1, 1, True)",
]
FEATURES = [
    "r.unsqueeze(-1), r.unsqueeze(2).squeeze(2), r.unflatten(-1, (2, 2)).flatten(2)",
    "*r.chunk(2, -1), *torch.split(r, [1, 3], dim=2), *r.unbind(-1), r.narrow(2, 1, 2)",
    "r.view(len(r), r.size(1), 2, 2), r[..., None].reshape(*r.shape[:2], 4)",
    "r.unflatten(2, (2, 2)).mT, r[..., None].permute(0, 1, 3, 2), r[..., None].movedim(2, -1)",
    "r[..., None].expand(-1, -1, -1, 3), r.flatten(1), r.roll(1, 2), r.repeat_interleave(2, -1)",
    "*r.topk(2), *r.sort(-1), r.gather(-1, r.argsort()), F.glu(r), F.normalize(r, dim=-1)",
    "torch.cat([r, r * 2], -1), torch.stack([r, -r], dim=2), F.pad(r, (1, 2), value=3.0)",
    "r[..., 1], r[:, :, 1:3], r[:, :, None], r[..., [3, 0]], r[...], r[:]",
    "F.cosine_similarity(r, q[:, None], dim=-1), F.layer_norm(r, (4,)), F.rms_norm(r, (4,))",
    "r.diff(), r.repeat(1, 1, 2), r.tile(3), torch.tile(r, (1, 2)), F.pairwise_distance(r, r * r)",
    "r.take_along_dim(r.argsort(), -1), r.scatter(2, r.argsort(), r), r.scatter(2, r.argsort(), 1)",
    "r.select(2, 1), r.data * r, r.new_ones(2, 2, 3).cumsum(1)[(r > 0).long(), (r > 1).long()]",
]
STEPS = [
    "r[:, 1:], r[:, :-1], r[:, -2:], r[:, 1:4:2], r[:, ::3], r[:, 4:2], r[:, -99:99, 0]",
    "r.flip(1), torch.flip(r, dims=(1, 2)), r.flip(-1), r.flip(2, 1)",
    "torch.cat([r, r[:, 1:]], 1), torch.cat((q[:, None], r, q[:, None] * 2), dim=-2)",
    "torch.cat([r[:, :0], q[:, None].float()], 1), r[:, 1:] - r[:, :-1]",
    "r.diff(dim=1), r.diff(2, 1), (r > 0).diff(1, 1), F.pad(r, (1, 0, 2, 1), value=3.0)",
]
PRODUCTS = [
    "r @ q[..., None], r @ (q[:, :, None] * q[:, None, :3]), torch.matmul(r, q[..., None])",
    "r @ r.new_ones(4), r @ r.new_ones(4, 3), r @ r.new_ones(1, 4, 3)",
    "r[..., None] @ r[:, :, None], r.new_ones(3, 4) @ r[..., None]",
    "r[:, :, None] @ q[:, None, :, None], q[:, None, None] @ r[..., None]",
    "torch.einsum('btd,bd->bt', r, q), torch.einsum('bt,btd->bd', r[..., 0], r)",
    "torch.einsum('btd,de,be->bte', [r, r.new_ones(4, 4), q]), torch.einsum('btd->b', r)",
    "torch.einsum('...d,de->...e', r, r.new_ones(4, 3)), torch.einsum('b...d,bd->b...', r, q)",
]
ONE_LEVEL = ELEMENTWISE + REDUCTIONS + FEATURES + STEPS + PRODUCTS
NOT_EMPTY = [
    "r.amax(1), r.amin((1, 2), True), *r.max(1), *torch.min(r, 1, True), r.argmax(1)",
    "(r.detach().round() + r * 0).amax(1), r.round().argmin(1), r.long().amax(1), (r > 1).amin(1)",
    "r.var(1), r.std(1, keepdim=True), r.var((1, 2), correction=0), r.std(1, False)",
    "r[:, 0], r[:, -1], r[:, -2, 1:], r[:, [1, 0, -1]], r.norm(-1, 1), r.view(len(r), -1, 2, 2)",
    "r.select(1, -1), r.narrow(1, 1, 1), r.narrow(1, -2, 2), *torch.var_mean(r, 1, keepdim=True)",
    "r.gather(1, r.argmax(1, keepdim=True)), r.gather(1, (r > 0).long()[:, 1:])",
]
TWO_LEVELS = [
    "r + q[:, None, None], r * r.sum(2, keepdim=True), r.sum((1, 2), True) - r",
    "r.sum(1), r.sum(2), r.sum((1, 2)), r.sum((1, 3)), r.sum(1, keepdim=True), r.sum((2, 3), True)",
    "r.mean(1), r.mean(2), r.mean((1, 2, 3)), r.logsumexp(1), r.logsumexp(2)",
    "r.softmax(1), r.softmax(2), r.softmax(3), r.cumsum(1), r.cumsum(2)",
    "r.flip(1), r.flip(2), r.flip(1, 2, 3), r.flatten(1, 2), r.flatten(2), r.flatten(1)",
    "r[:, 1:], r[:, :, :-1], r[:, ::2, 1:, 0], r[..., 2], r.unflatten(3, (2, 2))",
    "F.pad(r, (0, 0, 1, 2)), r.diff(dim=2), F.normalize(r, dim=2), torch.einsum('...d->...', r)",
    "torch.cat([r, r[:, 1:]], 1), torch.cat([r.sum(2, keepdim=True), r], 2)",
    "r @ q[:, None, :, None], r @ r.sum(2)[..., None]",
    "torch.einsum('bswd,bsd->bsw', r, r.sum(2)), torch.einsum('bswd,bswd->bs', r, r)",
]
TWO_LEVELS_NOT_EMPTY = [
    "r.amax(1), r.amax(2), r.amin((1, 2)), *r.max(1), *r.max(2), r.var(1), r.std(2), r.var((1, 2))",
    "r[:, 0], r[:, :, -1], r[:, 1, 0], r[:, [1, 0]], r.gather(2, r.argmax(2, keepdim=True))",
]
THREE_LEVELS = [
    "r.sum(1), r.sum(2), r.sum(3), r.sum((1, 3)), r.sum((1, 3), True), r.mean((1, 2), True)",
    "r.softmax(2), r.cumsum(1), r.flip(2), r[:, :, 1:], r.flatten(2, 3), torch.cat([r, r], 2)",
]
CASES = [
    pytest.param(expression(source), depth, shortest, id=f"depth {depth}: {source}")
    for sources, depth, shortest in [
        (ONE_LEVEL, 1, 0),
        (NOT_EMPTY, 1, 2),
        (TWO_LEVELS, 2, 0),
        (TWO_LEVELS_NOT_EMPTY, 2, 2),
        (THREE_LEVELS, 3, 0),
    ]
    for source in sources
]


@pytest.mark.parametrize(("code", "depth", "shortest"), CASES)
def test_each_sequence_behaves_as_if_alone(code, depth, shortest):
    for sequences in batches(depth, shortest=shortest):
        assert_as_if_alone(code, sequences, rows_for(sequences, 4), depth=depth)


@pytest.mark.parametrize(("code", "depth", "shortest"), CASES)
def test_runs_on_another_device(code, depth, shortest):
    (sequences,) = batches(depth, shortest=shortest, seeds=1)
    assert_runs_on_meta(code, sequences, rows_for(sequences, 4), depth=depth)


@pytest.mark.parametrize("source", ONE_LEVEL)
def test_batch_of_empty_sequences(source):
    sequences = [torch.zeros(0, 4, dtype=torch.float64) for _ in range(2)]
    assert_as_if_alone(expression(source), sequences, rows_for(sequences, 4))


@pytest.mark.parametrize("source", ONE_LEVEL + NOT_EMPTY)
def test_empty_batch_has_the_shapes_of_a_full_one(source):
    (sequences,) = batches(shortest=2, seeds=1)
    code, ragged, rows = expression(source), build(sequences), rows_for(sequences, 4)
    expected = [(0, *result.shape[1:]) for result in code(ragged, rows)]
    assert [tuple(result.shape) for result in code(ragged[:0], rows[:0])] == expected


def test_every_function_listed_as_elementwise_is():
    sequences = [torch.rand(length, 4) for length in (2, 0, 3)]
    not_repeatable = ("rand", "empty", "bernoulli", "dropout", "normal")
    checked = set()
    for (func, rule), arity in itertools.product(RULES.items(), (1, 2, 3)):
        if rule is not pointwise or any(word in func.__name__ for word in not_repeatable):
            continue
        try:
            expected = [func(*[sequence[None]] * arity)[0] for sequence in sequences]
        except (TypeError, ValueError, RuntimeError, AssertionError):
            continue  # torch takes other arguments, other dtypes or another device
        found = Ragged.__torch_function__(func, (), [build(sequences)] * arity)
        torch.testing.assert_close(list(found), expected, equal_nan=True)
        checked.add(func.__name__)
    assert len(checked) > 130


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "source",
    [
        "F.gaussian_nll_loss(r, r * r, r.exp(), reduction=q)",
        "F.cosine_embedding_loss(r, r * r, r[..., 0].sign(), reduction=q)",
        "F.triplet_margin_loss(r, r * r, -r, reduction=q)",
        "F.multilabel_soft_margin_loss(r, (r > 1).double(), reduction=q)",
        "F.multi_margin_loss(r, r.argmin(-1), reduction=q)",
    ],
)
def test_loss_runs_over_all_real_tokens(source, reduction):
    ragged = build(next(batches()))
    found, expected = (expression(source)(r, reduction) for r in (ragged, ragged.values))
    torch.testing.assert_close(found.values if reduction == "none" else found, expected)


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("source", ["r[2]", "r.sum(1)", "r[r[..., 0] > 0].values", "r.to_padded()"])
def test_works_under_functionalize(source, count):
    def run(tokens):
        return expression(source)(Ragged.from_lengths(tokens, [2] * count))

    tokens = torch.randn(2 * count, 4)
    assert torch.equal(torch.func.functionalize(run)(tokens), run(tokens))
