"""Users' code on ranks that have unequal batches, none, or nothing to learn from."""

import warnings

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset, default_collate

import torchere as pl

from jobs import on_ranks
from reference import Net, assert_same_weights, dataset, loader, plain_loop, trainer
from test_live_objects import At, switching_loop, to_adam
from test_two_passes import ByClosure, InOptimizerStep, Manual, by_hand


def ddp(**options):
    return trainer(**{"strategy": "ddp", "devices": 2} | options)


class Contrastive(Net):
    def training_step(self, batch, batch_idx):
        mine = self(batch)
        everyones = self.gather(mine, sync_grads=True).reshape(-1, 2)
        return cross_entropy(mine @ everyones.T, torch.arange(len(mine)) + 4 * self.global_rank)

    def gather(self, *args, **kwargs):
        return self.all_gather(*args, **kwargs)

    def validation_step(self, batch, batch_idx):
        self.rows = len(self.all_gather(batch[0]).flatten(0, 1))


@on_ranks(2)
def test_gathering_unequal_batches_for_a_loss_is_refused_unless_the_step_allows_for_it(world):
    with pytest.raises(pl.RankError, match=r"batches have \[4, 3\] samples.*drop_last=True.*strategy.all_gather"):
        ddp().fit(Contrastive(), loader(4, 15))
    trainer(devices=1).fit(expected := Contrastive(), loader(8, 15))
    model, run = Contrastive(), ddp()
    model.gather = run.strategy.all_gather
    run.fit(model, loader(4, 15), loader(4, 7))
    assert_same_weights(model, expected, 1e-5)
    assert model.rows == 7


NO_LOSS = {
    "nan": lambda errors: {"loss": errors.mean(), "loss_weight": 0},
    "a constant": lambda errors: {"loss": torch.tensor(0.0), "loss_weight": 0},
    "a leaf": lambda errors: {"loss": torch.tensor(0.0, requires_grad=True), "loss_weight": 0},
    "a bare leaf": lambda errors: torch.tensor(0.0, requires_grad=True),
}


@on_ranks(2, each=list(NO_LOSS))
def test_a_batch_without_labels(world, kind):
    """With a weight of 0 it adds nothing. A bare zero counts as in one process that accumulates."""

    class Masked(Net):
        def training_step(self, batch, batch_idx):
            errors = (self(batch) - batch[1]).square()[batch[2]]
            return errors.mean() if len(errors) else NO_LOSS[kind](errors)

    data = TensorDataset(*dataset(24).tensors, torch.arange(24) // 4 % 2 == 0)
    ddp().fit(model := Masked(), DataLoader(data, 4))
    trainer(devices=1, accumulate_grad_batches=2).fit(alone := Masked(), DataLoader(data, 4))
    assert_same_weights(model, alone, 1e-6)
    if kind != "a bare leaf":
        assert_same_weights(model.net, plain_loop([(x[kept], y[kept]) for x, y, kept in DataLoader(data, 8)]), 1e-6)


class Collecting(Net):
    def __init__(self, average):
        super().__init__()
        self.losses, self.average = [], average

    def validation_step(self, batch, batch_idx):
        self.losses.append(loss := self.loss(batch))
        return loss

    def training_step(self, batch, batch_idx):
        return self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.log("mean", self.average(self.losses), sync_dist=True)

    def on_train_epoch_end(self):
        self.on_validation_epoch_end()


@on_ranks(2, each=["fit", "validate"])
def test_a_rank_without_any_batch(world, fn):
    for average in (lambda losses: torch.tensor(losses).mean(), lambda losses: sum(losses) / max(1, len(losses))):
        getattr(run := ddp(quiet=True), fn)(
            Collecting(lambda x, f=average: f([*map(torch.Tensor.item, x)])), loader(23)
        )
        assert run.callback_metrics["mean"].item() == pytest.approx(Net().loss(dataset().tensors).item())
    with pytest.raises(ZeroDivisionError) as raised:  # On both ranks, so that the job can go on.
        getattr(run := ddp(), fn)(Collecting(lambda losses: 1 / 0), loader(23))
    notes = getattr(raised.value, "__notes__", [])
    assert ["Rank 1 was idle" in note for note in notes] == [True] * run.global_rank


class Graph:
    """Its ``to`` works in place, as that of PyTorch Geometric's batches does. ``cpu:1`` stands in for a GPU."""

    def __init__(self, samples):
        self.inputs, self.targets = default_collate(samples)

    def to(self, device):
        self.device = torch.device(device)
        return self


@on_ranks(2)
def test_showing_a_batch_to_an_idle_rank_leaves_it_alone(world):
    class OnGraphs(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to("cpu:1")

        def on_train_batch_start(self, batch, batch_idx):
            pass

        def training_step(self, batch, batch_idx):
            devices.add(str(batch.device))
            return mse_loss(self.net(batch.inputs), batch.targets)

    devices = set()
    ddp().fit(OnGraphs(), loader(samples=20, collate_fn=Graph))
    assert devices == {"cpu:1"}


@on_ranks(2)
def test_two_passes_on_ranks(world):
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
    for kind in (Manual, InOptimizerStep, ByClosure):
        ddp().fit(model := kind(), loader(samples=19))
        assert_same_weights(model.net, by_hand(loader(8, 19)), 1e-5)


@on_ranks(2, each=["ddp", "fsdp", "ddp_zero1", "ddp_sharded"])
def test_an_optimizer_is_replaced_on_ranks(world, strategy):
    run = ddp(strategy=strategy, max_epochs=2, callbacks=At("on_train_batch_start", 4, to_adam))
    run.fit(model := Net(), loader(2))
    assert_same_weights(model.net, switching_loop(4), 1e-5)


@on_ranks(2)
def test_ranks_that_a_hook_has_given_different_weights(world):
    class Model(Net):
        def on_fit_start(self):
            torch.nn.init.orthogonal_(self.net[0].weight, generator=torch.Generator().manual_seed(self.global_rank))
            if self.is_mended:
                self.trainer.strategy.copy_module_state()

    for Model.is_mended in (False, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (run := ddp()).fit(Model(), loader())
        said = ["different values of net.0.weight" in str(warning.message) for warning in caught]
        assert said == [True] * (run.is_global_zero and not Model.is_mended)


@on_ranks(2)
def test_a_second_trainer_within_a_job(world):
    def evaluate(run, module):
        if run.is_global_zero:
            trainer(devices=1).test(module, loader(), verbose=False)
        assert ddp().validate(module, loader(), verbose=False)

    ddp(callbacks=At("on_train_batch_end", 1, evaluate)).fit(model := Net(), loader())
    assert_same_weights(model.net, plain_loop(loader(8)), 1e-6)
