"""Several real ranks against one process. Every function here runs on each rank."""

import itertools
import random
import time
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_wrapper
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, random_split
from torchmetrics.classification import BinaryAUROC, MulticlassAUROC
from torchmetrics.retrieval import RetrievalMAP

import torchere as pl
from torchere.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from torchere.distributed import collective_log
from torchere.strategies import DDPStrategy

from jobs import on_ranks
from precisions import PRECISIONS, check_precision
from reference import (
    Adversaries,
    Net,
    Scalar,
    Stream,
    adam,
    assert_same_weights,
    dataset,
    fp16,
    loader,
    numbers,
    plain_loop,
    trainer,
)
from test_compiled_update import Backend
from test_updates import Tokens, lbfgs, plain_lbfgs
from user_plugins import AllReduce


def ddp(**arguments):
    return trainer(**{"strategy": "ddp", "devices": dist.get_world_size()} | arguments)


def rank():
    return dist.get_rank()


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def fit(model, *loaders, **arguments):
    """Train, and check that the ranks end with equal weights."""
    run = ddp(**arguments)
    run.fit(model, *loaders)
    weights = of_all_ranks([parameter.tolist() for parameter in model.parameters()])
    assert all(other == weights[0] for other in weights), weights
    return run


def stream(*of_ranks):
    return DataLoader(Stream(torch.tensor(of_ranks[rank()], dtype=torch.float32)))


@on_ranks(2, 3)
def test_ranks_equal_one_process_at_the_global_batch(world):
    choose = random.Random(world).randint
    for trial in range(12):
        samples, size, accumulate = choose(1, 50), choose(1, 5), choose(1, 3)
        strategy = [DDPStrategy(), DDPStrategy(find_unused_parameters=True), AllReduce()][trial % 3]
        if trial % 4 == 3:
            strategy = DDPStrategy(gradient_as_bucket_view=False, static_graph=trial > 4)
        torch.manual_seed(trial)
        expected = plain_loop(loader(size * accumulate * world, samples, shuffle=True), 2, optimizer=adam, clip=0.5)
        torch.manual_seed(trial)
        arguments = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 0.5, "max_epochs": 2}
        fit(model := Net(optimizer=adam), loader(size, samples, shuffle=True), strategy=strategy, **arguments)
        assert_same_weights(model.net, expected, 1e-5)


@on_ranks(2)
def test_distributed_training_types_with_every_precision(world):
    for precision, strategy in itertools.product(PRECISIONS, (DDPStrategy, AllReduce)):
        check_precision(precision, exact=False, world_size=world, strategy=strategy(), devices=world)


@on_ranks(2)
def test_ranks_start_from_rank_zeros_weights(world):
    model = Net()
    model.net[0].weight.data += rank()
    assert ddp().validate(model, loader(), verbose=False) == [
        pytest.approx(trainer(devices=1).validate(Net(), loader())[0])
    ]


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(world):
    run = fit(model := Scalar(), numbers([1, torch.inf, 1, 3]), precision=fp16())
    assert model.weight.item() == -2 and run.precision_plugin.scaler.get_scale() == 512


@on_ranks(2)
def test_the_last_short_window_is_synchronised(world):
    for batches in (numbers([1, 3] * 5), stream([1] * 5, [3] * 5)):
        fit(model := Scalar(), batches, accumulate_grad_batches=4)
        assert model.gradients == pytest.approx([2, 2])


@on_ranks(2, 3)
def test_loss_weight_across_ranks(world):
    rows = torch.tensor([[4, torch.nan, torch.nan], [0, 0, 0], [torch.nan] * 3])[:world]
    run = fit(model := Tokens(), DataLoader(rows), max_epochs=2)
    assert model.gradients == pytest.approx([1, 1]) and run.callback_metrics["loss"] == pytest.approx(0, abs=1e-6)


@on_ranks(2)
def test_equal_weighting_is_a_plain_division(world):
    fit(model := Scalar(), numbers([1, 1, 4], 2), loss_weighting="equal")
    assert model.gradients == [2.5]


@on_ranks(2)
def test_lbfgs(world):
    fit(model := Net(optimizer=lbfgs), loader(5), precision=64)
    assert_same_weights(model.net, plain_lbfgs(loader(10)), 1e-8)


@on_ranks(2)
def test_uneven_streams_count_every_batch_once(world):
    class Model(Scalar):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean())

        def on_validation_end(self):
            self.validations = getattr(self, "validations", 0) + 1

    for second, expected in (([11, 12, 13], [6, 7, 8, 4, 5]), ([], [1, 2, 3, 4, 5])):
        for shares in (([1, 2, 3, 4, 5], second), (second, [1, 2, 3, 4, 5])):
            run = fit(model := Model(), stream(*shares), stream([1, 2], [6]), val_check_interval=2)
            assert model.gradients == pytest.approx(expected), model.gradients
            assert model.validations == 3 and run.callback_metrics["mean"] == 3


@on_ranks(2)
def test_loaders_that_are_left_as_they_are(world):
    class Epochs(DistributedSampler):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs, data = [], torch.arange(4.0)
    fit(model := Scalar(), DataLoader(data, sampler=Epochs(data, shuffle=False)), max_epochs=2)
    assert model.gradients == [0.5, 2.5] * 2 and epochs == [0, 1]
    fit(model := Scalar(), numbers([[1, 2, 3], [5]][rank()]), use_distributed_sampler=False)
    assert model.gradients == pytest.approx([3, 2, 3])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Scalar(), stream([1, 2], [1, 2]), max_epochs=2)
    assert ["same first batch" in str(warning.message) for warning in caught] == [True] * (rank() == 0)
    with pytest.raises(pl.ConfigurationError, match=r"differs between ranks.*use_distributed_sampler=False"):
        fit(Scalar(), numbers(range(3 + rank())))


@on_ranks(2)
def test_metrics_are_reduced_by_name(world):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            values = [{"a": 1, "b": 10}, {"b": 30, "a": 3, "c": 7}][rank()]
            self.log_dict(values, on_step=False, on_epoch=True)
            self.log("own", rank() + 1.0, on_step=False, on_epoch=True, rank_zero_only=True)
            self.log("sum", rank() + 1, on_step=False, on_epoch=True, reduce_fx="sum")
            self.log("synced", rank(), sync_dist=True)
            self.log("local", rank())
            return super().training_step(batch, batch_idx)

    run = fit(Model(), numbers([1, 1]), logger=pl.loggers.CSVLogger("."), log_every_n_steps=1)
    expected = {"a": 2, "b": 20, "c": 7, "own": 1, "sum": 3, "synced": 0.5, "local": rank()}
    assert {name: value.item() for name, value in run.logged_metrics.items()} == expected
    assert Path(run.log_dir, "metrics.csv").read_text().splitlines()[:2] == [
        "a,b,c,epoch,local,own,step,sum,synced",
        ",,,0,0.0,,0,,0.5",
    ]


@on_ranks(2)
def test_rank_zero_alone_logs_the_monitored_key_and_reads_log_dir(world):
    class Model(Net):
        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                assert self.trainer.log_dir.endswith("version_0")
                self.log("score", [9, 3, 1, 2][self.global_step // 3], rank_zero_only=True)

    best = ModelCheckpoint(monitor="score")
    fit(Model(), loader(), loader(), callbacks=best, enable_checkpointing=True, logger=True, max_epochs=3)
    assert [path.absolute() for path in Path().rglob("*.ckpt")] == [Path(best.best_model_path)]
    assert best.best_model_path.endswith("version_0/checkpoints/epoch=1-step=6.ckpt")


@on_ranks(2)
def test_ranks_that_return_none(world):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            return None if batch < 0 else super().training_step(batch, batch_idx)

    for strategy in ("ddp", "ddp_find_unused_parameters_true"):
        fit(model := Model(), numbers([2, -1, -1, -1, -1, 5]), strategy=strategy)
        assert model.gradients == pytest.approx([2, 5])
        fit(model := Model(), numbers([1, 2, 6, -1, 4, 2, -1, -1]), strategy=strategy, accumulate_grad_batches=2)
        assert model.gradients == pytest.approx([3, 3])


@on_ranks(2)
def test_decisions_are_taken_together(world):
    class Diverging(Scalar):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.current_epoch * [-1, 3][rank()])

    stopper = EarlyStopping("loss", patience=2)
    assert fit(Diverging(), numbers([1, 1]), numbers([1, 1]), max_epochs=9, callbacks=stopper).global_step == 3

    class Quitter(Scalar):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop |= rank() == 1 and batch_idx == 2
            return super().training_step(batch, batch_idx)

    for strategy in (DDPStrategy(), DDPStrategy(ddp_comm_hook=allreduce_hook)):
        assert fit(Quitter(), numbers(range(20)), max_epochs=9, strategy=strategy).global_step == 3


@on_ranks(2, 3)
def test_evaluation_sees_each_sample_once(world):
    class Model(pl.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)
            self.norm.running_mean += 10 * rank()  # Rank 0's must be used.

        def test_step(self, batch, batch_idx):
            self.log("mean", self.norm(batch[:, None]).mean())
            self.log("samples", len(batch), reduce_fx="sum")

    for samples, size, limit, counted in ((5, 1, None, 5), (5, 2, None, 5), (1, 1, None, 1), (101, 8, 3, 24)):
        (result,) = ddp(limit_test_batches=limit).test(Model(), numbers(range(samples), size), verbose=False)
        assert result == {"mean": pytest.approx((counted - 1) / 2, rel=1e-4), "samples": counted}


@on_ranks(2)
def test_buffers_follow_rank_zero_in_training(world):
    class Model(Scalar):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=0.5)

        def training_step(self, batch, batch_idx):
            return self.weight * self.norm(batch[:, None]).sum()

    fit(model := Model(), numbers([1, 3, 10, 30, 5, 7], 2))
    assert model.norm.running_mean.item() == 3.5


@on_ranks(2, 3)
def test_predictions_come_back_in_order(world):
    class Echo(pl.Module):
        def forward(self, batch):
            return batch

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            written.append((batch_idx, indices, prediction.tolist()))

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            assert [[prediction.tolist() for prediction in predictions]] == indices

    batches = [[0, 1], [2, 3], [4, 5], [6]]
    for workers in (0, 2):
        written = []
        outputs = ddp(callbacks=Writer("batch_and_epoch")).predict(Echo(), numbers(range(7), 2, num_workers=workers))
        assert [output.tolist() for output in outputs] == (batches[rank() :: world] if rank() else batches)
        assert written == [(index, batch, batch) for index, batch in enumerate(batches)][rank() :: world]
    own = ddp().predict(Echo(), numbers(range(7), 2), gather_predictions=False)
    assert [output.tolist() for output in own] == batches[rank() :: world]
    assert ddp().predict(Echo(), numbers(range(7), 2), return_predictions=False) is None


@on_ranks(2)
def test_the_users_order_is_shared_out(world):
    class Batches:
        """A plain class, which fills one list again and again."""

        def __iter__(self):
            batch = []
            for indices in ([7], [0, 1], [4], [2, 3], [5]):
                batch[:] = indices
                yield batch

    class Unseeded:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(300), 300))

    class Model(Scalar):
        def on_train_batch_start(self, batch, batch_idx):
            seen.extend([] if self.trainer.batch_is_borrowed else [batch.tolist()])

    data, seen = torch.arange(300.0), []
    fit(Model(), DataLoader(data, 2, sampler=range(7, -1, -1)))
    assert seen == [[7, 6], [5, 4], [3, 2], [1, 0]][rank() :: 2]
    seen = []
    fit(Model(), DataLoader(data, batch_sampler=Batches()))
    assert seen == [[7], [0, 1], [4], [2, 3], [5]][rank() :: 2]
    seen = []
    fit(Model(), DataLoader(data, sampler=Unseeded(), num_workers=1), prefetch_batches=2)
    assert sorted(value for own in of_all_ranks(seen) for (value,) in own) == data.tolist()
    seen = []
    fit(Model(), DataLoader(data, sampler=itertools.cycle(range(300))), max_steps=200)
    assert seen == [[index % 300] for index in range(rank(), 400, 2)]


@on_ranks(2)
def test_gradients_are_reduced_once_an_update(world):
    def counting_hook(state, bucket):
        state.append(1)
        return allreduce_hook(None, bucket)

    reductions = []
    strategy = DDPStrategy(ddp_comm_state=reductions, ddp_comm_hook=counting_hook, timeout=timedelta(seconds=60))
    fit(Net(), loader(1, 16), strategy=strategy, accumulate_grad_batches=2)
    assert len(reductions) == 4
    for strategy in (
        DDPStrategy(static_graph=True),
        DDPStrategy(ddp_comm_hook=allreduce_hook, ddp_comm_wrapper=fp16_compress_wrapper),
    ):
        fit(model := Net(), loader(1, 16), strategy=strategy, accumulate_grad_batches=2)
        assert_same_weights(model.net, plain_loop(loader(4, 16)), 1e-3 if strategy.ddp_comm_hook else 1e-6)


@on_ranks(2)
def test_collectives_after_a_run(world):
    strategy = fit(model := Net(), loader()).strategy
    mine = torch.tensor([rank() + 1.0])
    assert [strategy.reduce(mine, reduce_op=op).item() for op in ("mean", "sum", "min", dist.ReduceOp.MAX)] == [
        1.5,
        3,
        1,
        2,
    ]
    assert mine == rank() + 1 and strategy.broadcast({"from": rank()}, src=1) == {"from": 1}
    assert strategy.reduce_boolean_decision(rank() == 1, all=False) and not strategy.reduce_boolean_decision(
        rank() == 1
    )
    assert pl.rank_zero_only(lambda: "ran")() == ("ran" if rank() == 0 else None)
    gathered = model.all_gather({"number": rank(), "rows": [mine.expand(3)]})
    assert gathered["number"].tolist() == [0, 1] and gathered["rows"][0].tolist() == [[1] * 3, [2] * 3]
    rows = torch.arange(202).view(101, 2)
    assert torch.equal(model.all_gather(rows.split([56, 45])[rank()]).flatten(0, 1), rows)
    assert torch.equal(model.all_gather(rows if rank() else torch.empty(0)).flatten(0, 1), rows)
    with pytest.raises(pl.RankError, match=r"different numbers of batches.*torch\.cat"):
        model.all_gather([mine] * (1 + rank()))
    with pytest.raises(pl.RankError, match="rank 0 is at 'barrier'; rank 1 is at 'broadcast'"):
        strategy.broadcast(1) if rank() else strategy.barrier()


@on_ranks(2, 3)
def test_torchmetrics_equal_one_processs_even_with_an_empty_rank(world):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.binary, self.multiclass, self.lists = BinaryAUROC(), MulticlassAUROC(2), RetrievalMAP()

        def test_step(self, batch, batch_idx):
            logits, labels = self(batch), (batch[1][:, 0] > 0).long()
            self.binary.update(logits[:, 0].sigmoid(), labels)
            self.multiclass.update(logits.softmax(1), labels)
            self.lists.update(logits[:, 0].sigmoid(), labels, torch.zeros_like(labels))
            self.log_dict({"binary": self.binary, "lists": self.lists})

        def on_test_epoch_end(self):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")
                self.log("by hand", self.multiclass.compute())

    for size in (23, 5):
        (expected,) = trainer(devices=1).test(Model(), loader(size), verbose=False)
        assert ddp().test(Model(), loader(size), verbose=False) == [pytest.approx(expected)]
    if rank() == 0:  # A Trainer of its own must not wait for the other ranks.
        assert trainer(devices=1).test(Model(), loader(), verbose=False) == [pytest.approx(expected)]


class Contrastive(Net):
    def training_step(self, batch, batch_idx):
        mine = self(batch)
        everyones = self.all_gather(mine, sync_grads=True).reshape(-1, 2)
        return cross_entropy(mine @ everyones.T, torch.arange(len(mine)) + 4 * self.global_rank)


@on_ranks(2)
def test_a_collective_in_the_step(world):
    """Without drop_last it ends the job, as test_failures.py shows."""
    trainer(devices=1).fit(expected := Contrastive(), loader(8, drop_last=True))
    fit(model := Contrastive(), loader(4, drop_last=True))
    assert_same_weights(model, expected, 1e-5)


@on_ranks(2)
def test_an_unused_parameter(world):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.spare = nn.Parameter(torch.ones(1))

    with pytest.raises(
        pl.ConfigurationError, match=r"no gradient in this step: spare\..*ddp_find_unused_parameters_true"
    ):
        fit(Model(), loader())
    fit(model := Model(), loader(5), strategy="ddp_find_unused_parameters_true")
    assert model.spare == 1  # Weight decay would have moved it, had the idle rank given it a gradient.
    assert_same_weights(model.net, plain_loop(loader(10)), 1e-5)


@on_ranks(2)
def test_sparse_gradients_on_an_uneven_round(world):
    class Model(Scalar):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)

        def training_step(self, batch, batch_idx):
            return self.table(batch.long()).mean() + self.weight

    fit(model := Model(), numbers([0, 1, 2]))
    assert model.table.weight.flatten().tolist() == [-0.5, -0.5, -1]


@on_ranks(2)
def test_random_split(world):
    torch.manual_seed(rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Net(), DataLoader(random_split(dataset(), [20, 3])[0]))
    assert ["seed_everything" in str(warning.message) for warning in caught] == [True] * (rank() == 0)

    class Data(pl.DataModule):
        def prepare_data(self):
            torch.rand(3)

        def setup(self, stage):
            self.part = random_split(dataset(), [20, 3])[0]
            assert len({tuple(indices) for indices in of_all_ranks(self.part.indices)}) == 1

        def train_dataloader(self):
            return DataLoader(self.part, 3, shuffle=True)

        test_dataloader = train_dataloader

    pl.seed_everything(4)
    fit(model := Net(dropout=0.5), Data()).test(model, Data(), verbose=False)


@on_ranks(3)
def test_ranks_draw_different_noise(world):
    class Model(Scalar):
        def on_train_batch_start(self, batch, batch_idx):
            self.noise = torch.rand(()).item()

    fit(model := Model(), numbers(range(3)))
    assert len(set(of_all_ranks(model.noise))) == 3


@on_ranks(2)
def test_an_idle_rank_runs_the_batch_hooks_and_catches_up_with_the_step(world):
    class Model(Scalar):
        annealed = 1

        def training_step(self, batch, batch_idx):
            self.weight.data += 100
            self.trainer.save_checkpoint(f"{self.global_step}.ckpt")
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 2

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.annealed *= 0.5
            self.log("batches", float(outputs["loss"] != 0), on_step=False, on_epoch=True, reduce_fx="sum")

    run = fit(model := Model(), numbers([1, 1, 1]), max_epochs=2)
    assert model.annealed == 1 / 16 and run.callback_metrics["batches"] == 3
    assert model.weight.item() == 400 - (2 + 4 + 8 + 16)
    assert sorted(path.name for path in Path().glob("*.ckpt")) == ["0.ckpt", "1.ckpt", "2.ckpt", "3.ckpt"]


@on_ranks(2, 3)
def test_manual_optimisation(world):
    trainer(devices=1, max_epochs=2).fit(expected := Adversaries(), loader(5 * world))
    for cls in (DDPStrategy, pl.strategies.ZeroRedundancyStrategy):
        run = fit(model := Adversaries(), loader(5), strategy=cls(find_unused_parameters=True), max_epochs=2)
        assert_same_weights(model, expected, 1e-5)
        assert run.callback_metrics["samples"] == 23
    for precision in (fp16(), "bf16-mixed"):
        arguments = {"strategy": "ddp_find_unused_parameters_true", "max_epochs": 2, "precision": precision}
        fit(model := Adversaries(), loader(5), **arguments)
        assert_same_weights(model, expected, 1e-2)


@on_ranks(2)
def test_prepare_data_runs_once_and_setup_waits(world):
    class Data(pl.DataModule):
        def prepare_data(self):
            time.sleep(0.3)
            with Path("prepared").open("a") as file:
                file.write(str(rank()))

        def setup(self, stage):
            assert Path("prepared").read_text() == "0"

        def train_dataloader(self):
            return loader()

    fit(Net(), Data())


@on_ranks(2)
def test_combined_loaders_are_dealt(world):
    class Model(Scalar):
        def training_step(self, batch, batch_idx):
            return self.weight * (batch["tens"].mean() + batch["ones"].mean())

    fit(model := Model(), {"tens": numbers([10, 20, 30, 40, 50]), "ones": numbers([1, 2, 3], num_workers=1)})
    assert model.gradients == pytest.approx([16.5, 37, 52])


@on_ranks(2)
def test_compiled_steps_and_averaged_weights(world):
    def averaged():
        return pl.callbacks.EMAWeightAveraging(decay=0.5)

    trainer(devices=1, callbacks=averaged()).fit(expected := Net(), loader(10))
    fit(model := Net(), loader(5), compile={"backend": "aot_eager"}, callbacks=averaged())
    assert_same_weights(model, expected, 1e-5)


@on_ranks(2)
def test_a_compiled_update_ends_at_the_collective(world):
    for precision, accumulate, tolerance in (("32-true", 1, 1e-5), ("32-true", 2, 1e-5), ("16-mixed", 1, 5e-3)):
        options = {"max_epochs": 2, "accumulate_grad_batches": accumulate, "gradient_clip_val": 0.5}
        options |= {"compile": {"mode": "update", "backend": (backend := Backend())}}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "compile=")
            fit(model := Net(), loader(2, 21), precision=fp16() if precision == "16-mixed" else precision, **options)
        expected = plain_loop(loader(4 * accumulate, 21), epochs=2, clip=0.5, precision=precision)
        assert_same_weights(model.net, expected, tolerance)
        assert backend.graphs == ["forward", "step"]


@on_ranks(3)
def test_fast_dev_run_gives_every_rank_a_batch(world):
    class Model(Net):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            seen.append(batch_idx)

    seen = []
    fit(Model(), loader(), loader(), fast_dev_run=True)
    assert seen == [rank()]


@on_ranks(2)
def test_a_rank_without_a_loss_treats_the_averaged_gradients_as_the_others_do(world):
    class Masking(Net):
        def training_step(self, batch, batch_idx):
            return None if self.global_rank == 1 and batch_idx == 0 else self.loss(batch)

        def on_after_backward(self):
            self.net[0].weight.grad[0] = 0

    fit(model := Masking(optimizer=adam), loader(5), max_epochs=2)
    assert torch.equal(model.net[0].weight[0], Net().net[0].weight[0])


@on_ranks(2)
def test_a_manual_step_that_one_rank_skips_is_an_error_on_all(world):
    class Skipping(Adversaries):
        def training_step(self, batch, batch_idx):
            return None if rank() else super().training_step(batch, batch_idx)

    with pytest.raises(pl.RankError, match=r"same calls of manual_backward.*multiply its loss by 0"):
        fit(Skipping(), loader(), strategy="ddp_find_unused_parameters_true")


@on_ranks(2)
def test_a_slow_rank_is_not_taken_for_one_out_of_step(world):
    class Slow(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            time.sleep(1.0 * (batch_idx == rank()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collective_log, "PATIENCE", 0.1)
        fit(model := Slow(), loader(4))
    assert_same_weights(model.net, plain_loop(loader(8)), 1e-5)


@on_ranks(2)
def test_a_seeded_program_draws_alike_on_all_ranks_after_a_run(world):
    pl.seed_everything(1)
    fit(Net(dropout=0.5), loader(shuffle=True))
    assert len(set(of_all_ranks((torch.rand(()).item(), random.random(), np.random.rand())))) == 1


@on_ranks(2)
def test_a_limit_draws_no_more_from_the_sampler_than_is_trained_on(world):
    batches = DataLoader(torch.arange(2000.0), sampler=itertools.count())
    fit(model := Scalar(), batches, limit_train_batches=2, max_epochs=2)
    assert model.gradients == [0.5, 2.5, 4.5, 6.5]


@on_ranks(2)
def test_a_sampler_of_index_tensors_weighs_its_batches(world):
    fit(model := Scalar(), DataLoader(torch.tensor([1.0, 1, 4]), None, sampler=torch.arange(3).split(2)))
    assert model.gradients == pytest.approx([2])


@on_ranks(2)
def test_drop_last_on_very_uneven_streams_warns(world):
    for longer, warnings_expected in ((3, 0), (4, 1)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own = Stream(torch.arange(2.0 if rank() else float(longer)) + rank())
            assert fit(Scalar(), DataLoader(own, drop_last=True)).global_step == 2
        assert sum(of_all_ranks(sum("several batches unread" in str(w.message) for w in caught))) == warnings_expected


@on_ranks(2)
def test_a_callbacks_own_metric_with_an_empty_rank(world):
    class Scorer(pl.Callback):
        def __init__(self):
            self.metrics = {"auroc": BinaryAUROC()}

        def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.metrics["auroc"].update(batch[0][:, 0].sigmoid(), (batch[1][:, 0] > 0).long())

        def on_test_epoch_end(self, trainer, module):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")
                module.log("auroc", self.metrics["auroc"].compute())

    (expected,) = trainer(devices=1, callbacks=Scorer()).test(Net(), loader(23), verbose=False)
    assert ddp(callbacks=Scorer()).test(Net(), loader(23), verbose=False) == [pytest.approx(expected)]
