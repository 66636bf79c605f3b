"""Lightning and accelerate. Run as a script, this file is one of two processes of either."""

import dataclasses
import json
import os
import random
import socket
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
import pytorch_lightning as lightning
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning.utilities.data import _update_dataloader, extract_batch_size
from torch.utils.data import DataLoader, DistributedSampler

import unpadded as up
from unpadded.data import TokenBatchSampler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(pytorch_)?lightning")
SIZES, EPOCHS = list(range(1, 41)), 6
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def loader(kind=TokenBatchSampler):
    samples = [{"x": torch.ones(size, 1), "ids": [[0]] * size} for size in SIZES]
    return DataLoader(samples, batch_sampler=kind(SIZES, 80), collate_fn=up.data.collate)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen, self.validated = torch.nn.Linear(1, 2), {}, {}

    def train_dataloader(self):
        return loader()

    def training_step(self, batch, _):
        lengths = batch["x"].lengths
        self.seen.setdefault(self.current_epoch, []).append(lengths.tolist())
        assert (batch["x"].dtype, batch["ids"].dtype) == (self.layer.weight.dtype, torch.int64)
        self.log("length", lengths.double().mean(), on_step=False, on_epoch=True)
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch, _):
        self.validated.setdefault(self.current_epoch, []).append(batch["x"].lengths.tolist())

    def predict_step(self, batch, _):
        return self.layer(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    options = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, **QUIET, **options}
    return lightning.Trainer(accelerator="cpu", enable_model_summary=False, **options)


def assert_whole_epochs(*ranks):
    """Each rank is a list of epochs, and each of those a list of the lengths in a batch."""
    for epoch in zip(*ranks, strict=True):
        batches = list(chain(*epoch))
        assert sorted(chain(*batches)) == SIZES and max(map(sum, batches)) <= 80
    assert len({len(epoch) for rank in ranks for epoch in rank}) == 1
    assert len(set(map(str, ranks[0]))) == len(ranks[0]) == EPOCHS


def test_lightning_shuffles_and_finishes_every_epoch():
    alone = TokenBatchSampler(SIZES, 80)
    assert len({alone.set_epoch(epoch) or len(alone) for epoch in range(EPOCHS)}) > 1
    task, fitter = Task(), trainer()
    fitter.fit(task, loader(), loader())
    assert_whole_epochs(list(task.seen.values()))
    assert_whole_epochs(list(task.validated.values()))
    assert fitter.callback_metrics["length"].item() == pytest.approx(20.5)
    predictions = fitter.predict(task, loader())
    assert sorted(chain(*(batch.lengths.tolist() for batch in predictions))) == SIZES


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_lightning_casts_the_tokens(precision):
    trainer(max_epochs=1, precision=precision).fit(task := Task())
    assert task.layer.weight.dtype != torch.float32 and sorted(chain(*task.seen[0])) == SIZES


def test_lightning_maps_over_a_copy_and_counts_sequences():
    documents = up.Ragged.from_list([[[1], [2, 3], []], []])
    assert apply_to_collection(documents, torch.Tensor, torch.neg).tolist()[0][1] == [-2, -3]
    assert documents.tolist()[0][1] == [2, 3]
    with pytest.raises(ValueError, match="offsets must end"):
        apply_to_collection(documents, torch.Tensor, lambda tensor: tensor[:1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        documents.values = documents.values
    assert extract_batch_size({"x": documents, "y": torch.zeros(2)}) == 2


def test_lightning_gives_a_copy_of_any_subclass_its_rank():
    class Mine(TokenBatchSampler):
        def __init__(self, sizes, budget):
            super().__init__(sizes, budget, seed=3)

    given = loader(Mine)
    for rank in range(3):
        rebuilt = _update_dataloader(given, DistributedSampler(SIZES, 3, rank)).batch_sampler
        assert list(rebuilt) == list(TokenBatchSampler(SIZES, 80, seed=3, rank=rank, world_size=3))
    assert list(given.batch_sampler) == list(TokenBatchSampler(SIZES, 80, seed=3))


def test_epochs_that_a_trainer_sets_keep_their_length_and_every_promise():
    for seed in range(60):
        rng = random.Random(seed)
        ranks, longest = rng.randint(1, 3), rng.choice([3, 20])
        lengths = [rng.randint(0, longest) for _ in range(6 * rng.randint(1, 12))]
        budget = longest + rng.choice([0, 5, 40])
        samplers = [
            TokenBatchSampler(lengths, budget, rank=rank, world_size=ranks) for rank in range(ranks)
        ]
        count = len(samplers[0])
        for epoch in range(4):
            shares = [sampler.sampler.set_epoch(epoch) or list(sampler) for sampler in samplers]
            assert {len(share) for share in shares} == {count} and all(chain(*shares))
            assert sorted(chain(*chain(*shares))) == list(range(len(lengths)))
            assert max(sum(lengths[at] for at in batch) for batch in chain(*shares)) <= budget
        resumed = TokenBatchSampler(lengths, budget, rank=0, world_size=ranks)
        resumed.load_state_dict(samplers[0].state_dict(1))
        assert list(resumed) == shares[0][1:]


def in_two_processes(program, folder):
    if sys.platform == "win32":
        pytest.skip("names a POSIX system's loopback interface")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, program, rank],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=folder,
        )
        for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def with_lightning():
    found = {}
    for name, loaders in (("built first", [loader(), loader()]), ("built in a hook", [])):
        trainer(devices=2, strategy="ddp").fit(task := Task(), *loaders)
        found[name] = list(task.seen.values())
    return found


def with_accelerate():
    from accelerate import Accelerator

    early, accelerator, found = loader(), Accelerator(cpu=True), {}
    assert accelerator.num_processes == 2
    for name, given in (("built first", early), ("built after", loader())):
        model, batches = accelerator.prepare(torch.nn.Linear(1, 2), given)
        found[name] = [[] for _ in range(EPOCHS)]
        for epoch in found[name]:
            for batch in batches:
                accelerator.backward(model(batch["x"]).sum())
                epoch.append(batch["x"].lengths.tolist())
            assert len(epoch) == len(batches)
    accelerator.dataloader_config.dispatch_batches = True
    with pytest.warns(UserWarning, match="drops the samples left over"):
        len(accelerator.prepare(loader()))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("program", ["lightning", "accelerate"])
def test_two_processes_see_every_sample_once(program, tmp_path):
    pytest.importorskip("accelerate" if program == "accelerate" else "pytorch_lightning")
    first, second = in_two_processes(program, tmp_path)
    assert len(first) == 2
    for name in first:
        assert_whole_epochs(first[name], second[name])


if __name__ == "__main__":
    found = {"lightning": with_lightning, "accelerate": with_accelerate}[sys.argv[1]]()
    Path(f"{sys.argv[2]}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
