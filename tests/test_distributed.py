"""Two gloo processes on this machine, against one process on the joined batch.

Run as a script, this file is one of the two.
"""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import unpadded as up

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="no torch.distributed")

MODES = {
    "plain": {},
    "static_graph": {"static_graph": True},
    "find_unused_parameters": {"find_unused_parameters": True},
}
# For each update, the lengths on either rank: uneven, and once with no token on one of them.
UPDATES = [([5, 0, 3], [2]), ([1], [4, 6, 2]), ([3, 2], [0, 0]), ([2, 2], [7])]
LENGTHS = [3, 0, 7, 1, 4, 7, 2, 5, 1, 0, 6]


class Model(nn.Module):
    def __init__(self, mode):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lstm = nn.Embedding(9, 3), up.nn.LSTM(3, 4, bidirectional=True)
        self.cell, self.classify = nn.GRUCell(8, 4), nn.Linear(4, 9)
        self.unused = None if mode == "plain" else nn.Linear(2, 2)
        self.double()

    def step(self, x, h):
        h = self.cell(x, h)
        return self.classify(h), h

    def forward(self, ids):
        xs, _ = self.lstm(self.embed(ids))
        return up.scan(self.step, xs, torch.zeros(len(xs), 4, dtype=xs.dtype))[0]


def batch(update, rank):
    lengths, generator = UPDATES[update][rank], torch.Generator().manual_seed(2 * update + rank)
    return up.Ragged.from_lengths(torch.randint(9, (sum(lengths),), generator=generator), lengths)


def train(model, batches, mean):
    """The loss and the gradients of each update."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.5), []
    for ids in batches:
        optimizer.zero_grad()
        logits = model(ids)
        assert isinstance(logits, up.Ragged) and torch.equal(logits.offsets, ids.offsets)
        loss = mean(F.cross_entropy(logits, (ids + 1) % 9, reduction="none"))
        loss.backward()
        grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        history.append((loss.detach(), grads))
        optimizer.step()
    return history


def work(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 120))
    batches = [batch(update, rank) for update in range(len(UPDATES))]
    found = {"batches": list(up.data.TokenBatchSampler(LENGTHS, 9))}
    found["all batches"] = list(up.data.TokenBatchSampler(LENGTHS, 9, world_size=1))
    for mode, options in MODES.items():
        model = DistributedDataParallel(Model(mode), **options)
        found[mode] = train(model, batches, up.data.global_token_mean)
    found["local mean"] = train(DistributedDataParallel(Model("plain")), batches[:1], torch.mean)
    own_group, _ = dist.new_subgroups(group_size=1)
    found["own group"] = up.data.global_token_mean(torch.full((3,), rank + 1.0), group=own_group)
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("names a POSIX system's loopback interface")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    workers = [subprocess.Popen([sys.executable, __file__, r, folder], env=env) for r in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def in_one_process(mode):
    joined = [torch.cat([batch(update, 0), batch(update, 1)]) for update in range(len(UPDATES))]
    return train(Model(mode), joined, torch.mean)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_are_those_of_one_process_on_the_joined_batch(ranks, mode):
    histories = in_one_process(mode), ranks[0][mode], ranks[1][mode]
    for (loss, grads), first, second in zip(*histories, strict=True):
        torch.testing.assert_close([first[1], second[1]], [grads, grads], rtol=0, atol=1e-12)
        torch.testing.assert_close((first[0] + second[0]) / 2, loss)


def test_each_ranks_own_mean_gives_other_gradients(ranks):
    (_, grads), (_, wanted) = ranks[0]["local mean"][0], in_one_process("plain")[0]
    assert not torch.allclose(grads[-1], wanted[-1], atol=1e-3)


def test_tokens_are_counted_within_the_given_group(ranks):
    assert [found["own group"] for found in ranks] == [1, 2]


def test_sampler_takes_its_rank_from_the_process_group(ranks):
    for rank, found in enumerate(ranks):
        wanted = up.data.TokenBatchSampler(LENGTHS, 9, rank=rank, world_size=2)
        assert found["batches"] == list(wanted)
        assert found["all batches"] == list(up.data.TokenBatchSampler(LENGTHS, 9))


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
