"""What a rank need not hear from the others, it is not sent; and the results are those of hearing everything."""

import json
import math
import os
import socket
import struct
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.distributed import reductions
from torchere.errors import CheckpointError, RankError
from torchere.plugins.io import mapped
from torchere.strategies.shared_state import checksums

from jobs import PYTHON, on_ranks
from jobs import run as run_job
from reference import Net, Noisy, Scalar, Thorough, assert_same_weights, loader, numbers, plain_loop, trainer

MB = 2**20


def ddp(**options):
    return trainer(**{"strategy": "ddp", "devices": dist.get_world_size()} | options)


def bytes_received():
    """By all of this process's TCP connections, as Linux counts them."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as copy:
                    total += struct.unpack_from("Q", copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 128)[0]
    return total or pytest.skip("needs a kernel that counts a connection's bytes")


@pytest.mark.processes
def test_a_step_moves_the_same_bytes_on_any_number_of_ranks():
    """Simulated, on torch's fake process group. Beside rank 0, a save adds only the size of each rank's record."""
    program = "import json, benchmarks.scale as s; print(json.dumps([s.costs_of_ranks(n, 4) for n in (8, 128)]))"
    costs = json.loads(run_job(PYTHON, "-c", program).output.splitlines()[-1])
    few, many = ([{name: moved for name, (_, moved) in of_rank.items()} for of_rank in size] for size in costs)
    assert 0 < few[0]["step"] == few[1]["step"] == many[0]["step"] == many[1]["step"]
    assert many[1]["save"] - few[1]["save"] < 10 * 120 and many[0]["save"] > 15 * few[0]["save"]


# Uneven rounds


class WithBackbone(Net):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Parameter(torch.ones(MB), requires_grad=False)
        self.teacher = nn.Parameter(torch.arange(5.0), requires_grad=False)
        self.register_buffer("table", torch.ones(MB))
        self.register_buffer("queue", torch.arange(2.0**14))

    def training_step(self, batch, batch_idx):
        self.teacher.data.copy_(self.teacher.roll(1))  # That changes neither its version counter nor its sum.
        self.queue.data.copy_(self.queue.roll(1))
        return self.loss(batch)

    def on_train_start(self):
        self.received = -bytes_received()

    def on_train_end(self):
        self.received += bytes_received()


@on_ranks(3)
def test_an_uneven_round_sends_only_the_frozen_weights_that_changed(world):
    strategy = pl.strategies.DDPStrategy(broadcast_buffers=False)
    ddp(strategy=strategy).fit(model := WithBackbone(), loader(4, 16))
    assert model.received < MB
    assert model.teacher.equal(torch.arange(5.0).roll(2)) and model.queue.equal(torch.arange(2.0**14).roll(2))
    assert_same_weights(model.net, plain_loop(loader(12, 16)), 1e-6)


@on_ranks(3)
def test_every_change_of_a_tensor_on_one_rank_is_found(world):
    def tensors():
        return [
            *(torch.arange(600_000.0), torch.ones(2048, dtype=torch.float64), torch.arange(12.0).view(3, 4).t()),
            *(torch.ones(4097, dtype=torch.bfloat16)[1:], torch.zeros(3, dtype=torch.bool), torch.tensor(1j)),
            *(torch.ones(3, 3)[:1, 0], torch.tensor([math.nan, 1])),
        ]

    def swap_rows(tensor):
        tensor[:2048] = tensor[:2048].roll(1024)

    changes = [swap_rows, torch.neg_, lambda t: t[2, 1].zero_(), lambda t: t[-1].zero_(), lambda t: t[1].fill_(True)]
    changes += [torch.neg_, torch.neg_, lambda t: t[1].zero_()]
    strategy, empty, sparse = ddp().strategy, torch.ones(0), torch.eye(2).to_sparse()
    assert checksums.differing(strategy, [*tensors(), empty], "a test") == []
    assert checksums.differing(strategy, [sparse], "a test")[0] is sparse
    for index, change in enumerate(changes):
        own = tensors()
        if dist.get_rank() == 1:
            change(own[index])
        assert list(map(id, checksums.differing(strategy, own, "a test"))) == [id(own[index])]


# Metrics


class Recording(pl.loggers.Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.values |= metrics


@on_ranks(3, each=["the same names", "other names"])
def test_logged_values_are_reduced_by_name(world, names):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            rank, options = self.global_rank, {"sync_dist": True, "on_step": True, "on_epoch": True}
            for reduction in ("mean", "sum", "min", "max")[:: -1 if rank else 1]:
                self.log(reduction, [-2.0, -5.0, -3.0][rank], reduce_fx=reduction, batch_size=rank + 1, **options)
                self.log(f"nan_{reduction}", math.nan if rank == 1 else 1.0, reduce_fx=reduction, **options)
            self.log("infinite", -math.inf if rank == 2 else 1.0, reduce_fx="min", **options)
            self.log("weightless", 1.0, batch_size=0, **options)
            if names == "other names" and rank:
                self.log("some", float(rank), reduce_fx="min", **options)
            return super().training_step(batch, batch_idx)

    (run := ddp(logger=Recording(), log_every_n_steps=1)).fit(Model(), numbers(range(3)))
    right = {"mean": -21 / 6, "sum": -10, "min": -5, "max": -2, "infinite": -math.inf, "weightless": math.nan}
    right |= {f"nan_{reduction}": math.nan for reduction in ("mean", "sum", "min", "max")}
    right |= {"some": 1} if names == "other names" else {}
    assert {name: float(run.callback_metrics[name]) for name in right} == pytest.approx(right, nan_ok=True)
    assert {name: run.logged_metrics[f"{name}_step"].item() for name in right} == pytest.approx(right, nan_ok=True)
    if run.is_global_zero:
        assert {name: run.logger.values[f"{name}_step"] for name in right} == pytest.approx(right, nan_ok=True)


@on_ranks(3)
def test_a_monitored_value_is_the_mean_over_the_ranks_that_have_it(world):
    (run := ddp()).fit(Scalar(), numbers(range(3)))
    rank = run.global_rank
    run.metrics.for_callbacks = {"alike": 0.1, "apart": float(rank)} | ({"some": 0.7, f"of_{rank}": 1} if rank else {})
    assert [run.read_metric(name) for name in ("alike", "apart", "some", "none")] == [0.1, 1, 0.7, None]
    with pytest.raises(pl.ConfigurationError, match="from: alike, apart, of_1, of_2, some"):
        run.read_metric("none", "A test")
    with pytest.raises(RankError, match="rank 0 is at 'reading alike'; rank 1 is at 'reading apart'"):
        run.read_metric("apart" if rank else "alike")


@on_ranks(3)
def test_a_training_type_needs_only_gather_objects(world):
    class Plain(pl.strategies.DDPStrategy):
        reduce_numbers = pl.strategies.TrainingTypePlugin.reduce_numbers
        gather_on_rank_zero = pl.strategies.TrainingTypePlugin.gather_on_rank_zero

    for strategy in (ddp().strategy, ddp(strategy=Plain()).strategy):
        rank = strategy.global_rank
        assert strategy.reduce_numbers([rank] * 9, "sum", "a test") == [3] * 9
        assert reductions.distinct(strategy, "b" if rank == 1 else "a", "a test") == ["a", "b"]
        assert strategy.reduce_numbers([rank, -rank], "max", "a test") == [2, 0]


# Checkpoints


class WithState(pl.strategies.DDPStrategy):
    loaded = None

    def state_dict(self):
        return {"residuals": torch.full((MB // 4,), float(self.global_rank))}

    def load_state_dict(self, state_dict):
        self.loaded = state_dict["residuals"]


def fit(seed, path=None, strategy="ddp", callbacks=(), **options):
    pl.seed_everything(seed, verbose=False)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=0 if path else -1)
    options = {"max_epochs": 2, "enable_checkpointing": True} | options
    run = ddp(strategy=strategy, callbacks=[*callbacks, saver], **options)
    run.fit(Thorough(), DataLoader(Noisy(), 4, shuffle=True), ckpt_path=path)
    return run


@on_ranks(3)
def test_only_rank_zero_is_sent_the_states_of_the_ranks(world):
    before = bytes_received()
    run = fit(0, strategy=WithState(), max_steps=3)
    received = bytes_received() - before
    assert received > 2 * MB if run.is_global_zero else received < MB / 2
    held = [record is not None for record in run.final_record["ranks"]]
    assert held == [run.is_global_zero or rank == run.global_rank for rank in range(world)]
    run.save_checkpoint("after.ckpt")
    resumed = fit(1, "after.ckpt", WithState())
    assert resumed.strategy.loaded.eq(run.global_rank).all()
    assert_same_weights(resumed.model, fit(0).model)


@on_ranks(3)
def test_a_training_type_that_writes_from_every_rank_gets_whole_checkpoints(world):
    class OnEachDisk(pl.strategies.DDPStrategy):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.checkpoint_io.save_checkpoint(checkpoint, f"of_{self.global_rank}.ckpt")

    unbroken = fit(0, strategy=OnEachDisk())
    assert_same_weights(fit(1, "of_2.ckpt").model, unbroken.model)


@on_ranks(3)
def test_a_file_that_a_hook_wrote_from_another_rank_is_refused(world):
    class Copying(pl.Callback):
        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            torch.save(checkpoint, f"of_{trainer.global_rank}.ckpt")

    fit(0, callbacks=[Copying()])
    with pytest.raises(CheckpointError, match="lacks the state of rank 0"):
        trainer(devices=1).fit(Thorough(), loader(), ckpt_path="of_1.ckpt")


@on_ranks(3, each=[2, 3, 7])
def test_a_resume_reads_only_the_records_that_a_rank_takes_over(world, saved_ranks):
    """Saved again before training goes on, they are all there again."""
    if fit(0).is_global_zero:
        checkpoint = torch.load("step=3.ckpt")
        records = checkpoint["loops"]["ranks"]
        checkpoint["loops"]["ranks"] = [records[i % 3] | {"mark": torch.tensor([i])} for i in range(saved_ranks)]
        torch.save(checkpoint, "marked.ckpt")
    dist.barrier()

    class Watching(pl.Callback):
        def on_load_checkpoint(self, trainer, pl_module, checkpoint):
            self.records = mapped.borrow(checkpoint, "loops")["ranks"]

        def on_fit_start(self, trainer, pl_module):
            self.read = [i for i, record in enumerate(self.records) if not mapped.is_mapped(record["mark"])]
            trainer.save_checkpoint("again.ckpt")

    run = fit(1, "marked.ckpt", callbacks=[watching := Watching()])
    assert watching.read == (list(range(run.global_rank, saved_ranks, world)) or [0])
    assert [record["mark"].item() for record in torch.load("again.ckpt")["loops"]["ranks"]] == list(range(saved_ranks))
