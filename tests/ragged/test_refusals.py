import numpy as np
import pytest
import torch

from ragged.alone import expression
from unpadded import Ragged
from unpadded.ragged.ops import table


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("r.sum(0)", "sum.*mix sequences.*flat_values"),
        ("r.mean((0, 1))", "mean.*mix sequences"),
        ("r.softmax(0)", "softmax.*mix sequences"),
        ("r.flip(0)", "flip.*mix sequences"),
        ("r.flatten()", "flatten.*mix sequences.*flat_values"),
        ("F.softmax(r)", "softmax.*Give a dim"),
        ("r.sum(3)", r"sum.*dim 3 is out of range for shape \(3, None, 3\)"),
        ("r.sum((1, -2))", "twice"),
        ("r.transpose(1, 2)", r"transpose.*ragged axis.*\.sum\(dim=1\)"),
        ("r.mT", "transpose.*ragged axis"),
        ("r.permute(1, 0, 2)", "permute.*move the batch"),
        ("r.unsqueeze(1)", "unsqueeze.*dim 2 or later"),
        ("r.squeeze()", "squeeze.*Give the dim"),
        ("r.chunk(2, 1)", r"chunk.*ragged axis.*r\.chunks"),
        ("r.sort(1)", "sort.*ragged axis"),
        ("F.normalize(r, dim=0)", "normalize.*mix sequences"),
        ("r.repeat(1, 2, 1)", r"repeat.*torch\.cat"),
        ("r.narrow(1, -1, 2)", "narrow.*No sequence has 2 steps"),
        ("r.scatter(2, q[:, None].long(), 1)", "scatter.*same ragged axes"),
        ("r.scatter(1, r.long(), 1)", "scatter.*ragged axis"),
        ("q[r.long(), 0]", "only by themselves"),
        ("torch.autograd.grad(q.sum(), r)", "flat_values"),
        ("r.view(-1, 3)", "view.*Start it with 3, None"),
        ("r.view(3, -1)", "view.*Each token has 3 numbers"),
        ("torch.bmm(r, q[..., None])", r"bmm.*keys @ query\.unsqueeze\(-1\)"),
        ("q[:, None] @ r", "matmul.*ragged axis"),
        ("r @ r", "matmul.*ragged axis"),
        ("r[..., 0] @ q", "matmul.*ragged axis"),
        ("torch.einsum('btd,bsd->bts', r, r)", "einsum.*pair up a ragged axis in 'bsd'"),
        ("torch.einsum('btd->td', r)", "einsum.*starts with 'bt' or 'b'"),
        ("torch.einsum('bd->b', r)", "einsum.*a letter for each axis"),
        ("r + q", r"add.*\(3, 3\) does not broadcast.*unsqueeze\(1\)"),
        ("q * r", r"mul.*unsqueeze\(1\)"),
        ("r + r.to_padded()", "add.*from_padded"),
        ("r + q[:2, None]", "add.*3 sequences and another has 2"),
        ("r * r[..., 0]", r"mul.*unsqueeze\(-1\)"),
        ("r + q[None, :, None]", "add.*would move a ragged axis"),
        ("r - r[[1, 0, 2]]", r"sub.*Sequence \[0\] has length 2 in one operand and 0 in another"),
        ("q[:, None].add_(r)", "add.*not in place"),
        ("torch.add(q[0], r, out=r)", "add.*out="),
        ("torch.where(r > 0)", r"where.*r\[mask\]"),
        ("torch.cat([r, q], 1)", r"cat.*unsqueeze\(1\)"),
        ("torch.cat([r, q[:2, None]], 1)", "cat.*same batch size"),
        ("torch.cat([r, r[..., :1]], 1)", "cat.*feature shape"),
        ("torch.cat([r, q[:, None]], 2)", "cat.*expand_as"),
        ("torch.cat([r, r[[1, 0, 2]]], 2)", "cat.*lengths must agree"),
        ("torch.stack([r, r])", "stack.*from_list"),
        ("F.linear(r[..., 0], q)", "linear.*mix the steps"),
        ("F.layer_norm(r, (3, 3))", "layer_norm.*mix the steps"),
        ("F.pad(r, (0, 0, 1, 0), 'reflect')", r"pad.*torch\.cat"),
        ("torch.nn.PReLU(3)(r)", "prelu.*channels"),
        ("torch.nn.BatchNorm1d(3)(r)", "batch_norm.*mix sequences"),
        ("torch.nn.Conv1d(3, 3, 1)(r)", "conv1d.*to_padded"),
        ("F.scaled_dot_product_attention(r, r, r)", r"scaled_dot_product_attention.*r\.mask\(\)"),
        ("F.cross_entropy(r, q.long())", "cross_entropy.*from_padded"),
        ("F.cross_entropy(r, r[..., :1].long())", "cross_entropy.*classes are the last axis"),
        ("F.nll_loss(r, r[[1, 0, 2]].argmax(-1))", "nll_loss.*lengths must agree"),
        ("torch.fft.fft(r)", "fft does not take a Ragged.*with_flat_values"),
        ("torch.linalg.norm(r, 2)", "norm.*matrix norm"),
        ("r.__setitem__(0, 1)", "masked_fill"),
        ("bool(r == r)", "neither true nor false"),
    ],
)
def test_refusal_names_the_operation_and_a_way_out(source, message):
    # Every size is 3, so that a wrong axis could not fail by luck.
    r = Ragged.from_lengths(torch.ones(3, 3), [2, 0, 1])
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        expression(source)(r, torch.ones(3, 3))


def test_method_without_a_rule_is_absent():
    r = Ragged.from_list([[1.0]])
    assert "tanh" in dir(r) and not hasattr(r, "bmm") and not hasattr(r, "nonsense")
    with pytest.raises(AttributeError, match="diag does not take a Ragged"):
        r.diag()


def test_numpy_does_not_take_sequences_for_elements():
    r = Ragged.from_list([[1, 2], [3]])
    assert (np.int64(2) * r).tolist() == [[2, 4], [6]]
    assert (np.array([[10], [20]]) + r).tolist() == [[11, 12], [23]]
    with pytest.raises(TypeError, match=r"r\.numpy\(\)"):
        np.asarray(r)


def test_every_name_in_the_table_is_a_torch_function():
    names = [name for names, _ in table._ROWS for name in names.split()]
    in_place = {f"{name}_" for name in names}
    unknown = [name for name in names if not table._functions(name)]
    assert set(unknown) <= in_place
    assert len(names) == len(set(names))
