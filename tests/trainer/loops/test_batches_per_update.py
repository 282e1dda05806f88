"""With ``batches_per_update``, any number of ranks, and any change of it at a resume, ends on the same weights."""

import math
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

import torchere as pl
from torchere.data.round_layout import RoundLayout
from torchere.tuner import Tuner

from jobs import on_ranks
from reference import Adversaries, Net, Stream, assert_same_weights, dataset, loader, network, sgd, trainer

SAMPLES = 21  # 11 batches of 2, the last one short.


def by_hand(batches, size, epochs=2, limit=None, equal=False, validation=None, every=None, max_steps=math.inf):
    """Each update is the mean over the samples of ``size`` batches. The rate falls with each update and validation."""
    net, steps = network(), 0
    optimizer = sgd(net.parameters())
    for _ in range(epochs):
        remaining, in_epoch = islice(batches, limit), 0
        while steps < max_steps and (group := list(islice(remaining, size))):
            optimizer.zero_grad()
            for inputs, targets in group:
                share = 1 / size if equal else len(inputs) / sum(len(each) for each, _ in group)
                (share * mse_loss(net(inputs), targets)).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
            steps, in_epoch = steps + 1, in_epoch + 1
            if validation and every(in_epoch, steps):
                errors = torch.cat([(net(inputs) - targets).square() for inputs, targets in validation])
                optimizer.param_groups[0]["lr"] /= 1 + errors.mean().item() / 10
    return net


class Scheduled(Net):
    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= (
                1 + self.trainer.callback_metrics["val_loss"].item() / 10
            )

    def configure_optimizers(self):
        self.estimate, optimizer = self.trainer.estimated_stepping_batches, super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * inputs, targets) for inputs, targets in super().__iter__())


class Rotating(Sampler):
    """It counts its passes."""

    passes = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.passes += 1
        return iter([(index + 5 * self.passes) % SAMPLES for index in range(SAMPLES)])


class WithoutLength:
    def __iter__(self):
        return iter(torch.randperm(SAMPLES).tolist())


class HoldsAGenerator(Dataset):
    def __init__(self):
        self.samples, self.unused = dataset(SAMPLES), torch.Generator()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.samples[index]


shuffled = partial(loader, 2, SAMPLES, shuffle=True)
LOADERS = {
    "shuffled": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "drop_last": partial(shuffled, drop_last=True),
    "a worker": partial(shuffled, num_workers=1),
    "own __iter__": lambda: Doubling(dataset(SAMPLES), 2, shuffle=True),
    "own sampler": lambda: loader(2, SAMPLES, sampler=Rotating()),
    "no length": lambda: loader(2, SAMPLES, sampler=WithoutLength()),
    "dataset with a generator": lambda: DataLoader(HoldsAGenerator(), 2, shuffle=True),
}


def fit(world, make, size, ckpt_path=None, validation=None, **arguments):
    torch.manual_seed(0 if ckpt_path is None else 99)
    fitting = trainer(**{"devices": world, "max_epochs": 2, "batches_per_update": size} | arguments)
    fitting.fit(model := Scheduled(), make(), validation, ckpt_path=ckpt_path)
    return model


def expected(make, size, **arguments):
    torch.manual_seed(0)
    return by_hand(make(), size, **arguments)


def check(model, net):
    assert_same_weights(model.net, net, 2e-6)


class Saving(pl.Callback):
    """After each update. A rank that trains alone writes files of its own."""

    def on_train_round_end(self, trainer, module):
        if not trainer.updates.pending:
            trainer.save_checkpoint(path_of(trainer.world_size, trainer.global_step))


def path_of(world, step):
    return f"{world}_{dist.get_rank() if world == 1 and dist.is_initialized() else 0}_{step}.ckpt"


def test_the_layout_gives_each_batch_one_round_within_its_update():
    for ranks in (1, 2, 3, 7):
        for size in (1, 2, 5, 6):
            layout, batch = RoundLayout(ranks, size), 0
            for index in range(12):
                width = min(ranks, size - batch % size)
                assert (layout.batches_in(index), layout.width(index)) == (batch, width)
                assert {layout.rounds_for(batch + more + 1) for more in range(width)} == {index + 1}
                batch += width


# One run


@pytest.mark.parametrize("make", [shuffled, lambda: DataLoader(Stream(dataset(SAMPLES)), 2)], ids=["indexed", "stream"])
def test_one_process_accumulates_that_many(make):
    check(fit(1, make, 5), expected(make, 5))


@on_ranks(2, each=["ddp", "ddp_find_unused_parameters_true", "ddp_zero1", "ddp_sharded", "fsdp"])
def test_the_ranks_need_not_divide_it(world, strategy):
    if strategy == "ddp_sharded":
        pytest.importorskip("fairscale")
    for size in (1, 3, 4) if strategy == "ddp" else (1, 3):
        model = fit(world, shuffled, size, strategy=strategy)
        check(model, expected(shuffled, size))
        assert model.estimate == model.trainer.global_step == 2 * math.ceil(11 / size)


@on_ranks(2)
def test_equal_weights_and_limits_count_the_loaders_batches(world):
    check(fit(world, shuffled, 5, loss_weighting="equal"), expected(shuffled, 5, equal=True))
    check(fit(world, shuffled, 5, max_steps=4), expected(shuffled, 5, max_steps=4))
    for limit, batches in ((7, 7), (0.6, 6)):
        model = fit(world, shuffled, 5, limit_train_batches=limit)
        check(model, expected(shuffled, 5, limit=batches))
        assert model.estimate == 4
    assert fit(world, shuffled, 5, fast_dev_run=2).trainer.global_step == 2


# Resuming


@on_ranks(2, each=list(LOADERS))
def test_a_resume_on_other_ranks_ends_on_the_same_weights(world, name):
    make = LOADERS[name]
    net = expected(make, 5)
    for before in (1, world):
        check(fit(before, make, 5, callbacks=Saving()), net)
    for before, step, after in ((1, 1, world), (world, 1, 1), (1, 3, world), (world, 3, 1), (world, 2, world)):
        check(fit(after, make, 5, path_of(before, step)), net)


@on_ranks(2)
def test_the_ranks_may_change_twice_in_an_epoch(world):
    make, limit = LOADERS["own generator"], {"limit_train_batches": 10}
    fit(world, make, 3, callbacks=Saving(), max_steps=1, **limit)
    fit(1, make, 3, path_of(world, 1), callbacks=Saving(), max_steps=2, **limit)
    model = fit(world, make, 3, path_of(1, 2), callbacks=Saving(), strategy="fsdp", **limit)
    check(model, net := expected(make, 3, limit=10))
    check(fit(1, make, 3, path_of(world, 4), **limit), net)


INTERVALS = {
    "batches": ({"val_check_interval": 10}, lambda in_epoch, in_all: in_epoch == 2),
    "fraction": ({"val_check_interval": 0.4}, lambda in_epoch, in_all: True),
    "across epochs": ({"val_check_interval": 10, "check_val_every_n_epoch": None}, lambda _, in_all: in_all % 2 == 0),
}


@on_ranks(2, each=list(INTERVALS))
def test_validation_comes_after_the_same_updates_and_sees_the_same_batches(world, name):
    (arguments, every), validation = INTERVALS[name], loader(2, 11, drop_last=True)
    net = expected(shuffled, 5, validation=validation, every=every)
    for before, after in ((1, world), (world, 1)):
        check(fit(before, shuffled, 5, None, validation, callbacks=Saving(), **arguments), net)
        for step in (1, 2):
            check(fit(after, shuffled, 5, path_of(before, step), validation, **arguments), net)


@on_ranks(2)
def test_a_resume_after_an_epochs_validation_keeps_the_next_epochs_order(world):
    validation = loader(2, 11)
    net = expected(shuffled, 5, validation=validation, every=lambda in_epoch, _: in_epoch == 3)
    for before, after, at_end in ((1, world, False), (world, 1, False), (world, 1, True)):
        folder = f"{path_of(before, at_end)}.all"
        saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_end)
        fit(before, shuffled, 5, None, validation, callbacks=saver, enable_checkpointing=True)
        dist.barrier()
        check(fit(after, shuffled, 5, f"{folder}/epoch=0.ckpt", validation), net)


@on_ranks(2)
def test_a_run_that_accumulated_can_go_on_with_it_and_the_other_way_round(world):
    make = partial(loader, 2, 24, shuffle=True)
    net, accumulating = expected(make, 6), {"accumulate_grad_batches": 3}
    fit(world, make, None, callbacks=Saving(), max_steps=1, **accumulating)
    check(fit(world, make, 6, path_of(world, 1), callbacks=Saving()), net)
    check(fit(world, make, None, path_of(world, 3), **accumulating), net)


# What is refused


def test_it_excludes_other_ways_to_size_an_update():
    for bad in (0, 2.5, True, "4"):
        with pytest.raises(pl.ConfigurationError, match="batches_per_update"):
            trainer(batches_per_update=bad)
    with pytest.raises(pl.ConfigurationError, match="batches_per_update=4 and accumulate_grad_batches=2"):
        trainer(batches_per_update=4, accumulate_grad_batches=2)
    with pytest.raises(pl.ConfigurationError, match=r"automatic_optimization = False.*batches_per_update=4"):
        trainer(batches_per_update=4).fit(Adversaries(), loader())
    with pytest.raises(pl.ConfigurationError, match=r"GradientAccumulationScheduler.*batches_per_update=4"):
        fit(1, shuffled, 4, callbacks=pl.callbacks.GradientAccumulationScheduler({1: 2}))
    for name in ("accumulate_grad_batches", "batches_per_update"):
        assigning = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _, name=name: setattr(trainer, name, 2))
        with pytest.raises(pl.ConfigurationError, match=name):
            fit(1, shuffled, 4, callbacks=assigning)


@pytest.mark.parametrize(("interval", "fix"), [(6, "a multiple of 4, such as 8"), (16, "an epoch has only 3")])
def test_validation_must_fall_between_updates(interval, fix):
    with pytest.raises(pl.ConfigurationError, match=fix):
        fit(1, shuffled, 4, None, loader(), val_check_interval=interval)


def test_a_loader_that_cannot_start_anywhere_keeps_its_update_size_within_an_epoch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(1, LOADERS["own __iter__"], 4, callbacks=Saving(), max_steps=1)
    with pytest.raises(pl.ConfigurationError, match=r"after 4 batches.*batches_per_update=3"):
        fit(1, LOADERS["own __iter__"], 3, path_of(1, 1))


@on_ranks(2)
def test_ranks_that_read_loaders_of_their_own_are_refused(world):
    for make, arguments, cause in (
        (lambda: DataLoader(Stream(dataset()), 2), {}, "is a stream"),
        (lambda: loader(sampler=DistributedSampler(dataset(), world, dist.get_rank())), {}, "DistributedSampler"),
        (loader, {"use_distributed_sampler": False}, "use_distributed_sampler=False"),
    ):
        with pytest.raises(pl.ConfigurationError, match=f"batches_per_update=4 .*{cause}"):
            fit(world, make, 4, **arguments)


def test_the_search_for_a_learning_rate_takes_one_loss_for_each_update():
    results = [
        Tuner(trainer(**size)).lr_find(Net(), loader(2, 24), num_training=6, update_attr=False).results
        for size in ({"batches_per_update": 3}, {"accumulate_grad_batches": 3})
    ]
    assert results[0] == results[1]
