"""Training types that a user could write: one whose ranks share batches in pairs, and one that owns its gradients."""

import contextlib
import io
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import torchere as pl
from torchere.callbacks import ModelCheckpoint
from torchere.utilities import grad_norm

from jobs import on_ranks
from reference import Adversaries, Net, Noisy, Thorough, assert_same_weights, fp16, loader, plain_loop, trainer
from test_updates import lbfgs


class Pairs(pl.strategies.DistributedStrategy):
    """Ranks 0 and 1 work on one batch, and ranks 2 and 3 on another, as under tensor parallelism."""

    _group = None

    @property
    def data_parallel_size(self):
        return self.world_size // 2

    @property
    def data_parallel_rank(self):
        return self.global_rank // 2

    @property
    def data_parallel_group(self):
        if Pairs._group is None:
            Pairs._group = [dist.new_group(range(first, self.world_size, 2)) for first in (0, 1)][self.global_rank % 2]
        return Pairs._group

    def synchronize(self, loss, backward, votes):
        if loss is not None:
            backward(loss)
        for parameter in (parameter for parameter in self.module.parameters() if parameter.requires_grad):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.reduce(gradient, self.data_parallel_group)
        return self.agree(votes)


class Counting(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.samples, self.seen, self.drawn = SumMetric(), [], []

    def training_step(self, batch, batch_idx):
        self.seen += batch[2].tolist()
        self.drawn.append((torch.rand(()).item(), random.random()))
        self.samples.update(len(batch[0]))
        self.log("metric", self.samples, on_step=False, on_epoch=True)
        self.log("sum", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)


@on_ranks(4)
def test_pairs_of_ranks_equal_one_process(world):
    """21 samples in batches of 2: in the last round, one pair has one sample and the other has none."""
    run = trainer(strategy=Pairs(), devices=world, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.3)
    run.fit(model := Net(), loader(2, 21))
    assert_same_weights(model.net, plain_loop(loader(8, 21), epochs=2, clip=0.3), 1e-6)
    assert run.estimated_stepping_batches == run.global_step == 6
    predictions = run.predict(model, loader(2, 21))
    if run.is_global_zero:
        torch.testing.assert_close(torch.cat(predictions), model(next(iter(loader(21, 21)))))
    for build in (Adversaries, lambda: Net(optimizer=lbfgs)):
        trainer(strategy=Pairs(), devices=world, precision=64).fit(paired := build(), loader(6, 21))
        trainer(devices=1, precision=64).fit(alone := build(), loader(12, 21))
        assert_same_weights(paired, alone, 1e-5)


@on_ranks(4, each=["seeded alike", "seeded apart"])
def test_a_pair_shares_its_data_and_random_numbers_and_counts_once(world, seeding):
    pl.seed_everything(dist.get_rank() * (seeding == "seeded apart"), verbose=False)
    (run := trainer(strategy=Pairs(), devices=world)).fit(model := Counting(), DataLoader(Noisy(21), 2, shuffle=True))
    seen, drawn = (run.strategy.gather_objects(values) for values in (model.seen, model.drawn))
    assert seen[0] == seen[1] and seen[2] == seen[3] and sorted(seen[0] + seen[2]) == list(range(21))
    assert drawn[0] == drawn[1] and drawn[2] == drawn[3] and not {*drawn[0]} & {*drawn[2]}
    assert run.callback_metrics["sum"] == run.callback_metrics["metric"] == 21


@on_ranks(4)
def test_pairs_resume_exactly(world):
    def fit(seed, path=None):
        pl.seed_everything(seed, verbose=False)
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=0 if path else -1)
        run = trainer(strategy=Pairs(), devices=world, max_epochs=2, callbacks=saver, enable_checkpointing=True)
        run.fit(model := Thorough(), DataLoader(Noisy(), 4, shuffle=True), ckpt_path=path)
        return model

    assert_same_weights(fit(0), fit(1, "step=4.ckpt"))
    assert len(torch.load("step=4.ckpt")["loops"]["ranks"]) == 2


@on_ranks(4)
def test_a_layout_that_would_skip_data_is_refused(world):
    class Lopsided(Pairs):
        data_parallel_rank = 0

    with pytest.raises(pl.ConfigurationError, match=r"data_parallel_size of 2.*\[0, 0, 0, 0\]"):
        trainer(strategy=Lopsided(), devices=world).fit(Net(), loader())


def test_a_synchronize_that_forgets_the_votes_is_named():
    class Forgetful(pl.strategies.SingleDeviceStrategy):
        def synchronize(self, loss, backward, votes):
            backward(loss)

    with pytest.raises(pl.ConfigurationError, match=r"Forgetful\.synchronize returned None.*self\.agree"):
        trainer(strategy=Forgetful()).fit(Net(), loader())


class FlatGradients(pl.strategies.SingleDeviceStrategy):
    """Moves each gradient into one flat buffer as soon as it is made, so ``p.grad`` is always None."""

    def wrap(self, optimizers):
        self._named = dict(self.module.named_parameters())
        sizes = [parameter.numel() for parameter in self._named.values()]
        self.flat = torch.zeros(sum(sizes))
        self._views = {p: view.view_as(p) for p, view in zip(self._named.values(), self.flat.split(sizes), strict=True)}
        self._holders = {optimizer: self._holder_for(optimizer) for optimizer in optimizers}
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._take) for parameter in self._views]
        return optimizers

    def _holder_for(self, optimizer):
        stand_ins = []
        for parameter in optimizer.param_groups[0]["params"]:
            stand_ins.append(torch.zeros_like(parameter))
            stand_ins[-1].grad = self._views[parameter]
        return torch.optim.SGD(stand_ins)

    def _take(self, parameter):
        self._views[parameter] += parameter.grad
        parameter.grad = None

    def gradient_holder(self, optimizer):
        return self._holders[optimizer]

    def zero_grad(self, optimizer):
        self._holders[optimizer].zero_grad(set_to_none=False)

    def optimizer_step(self, optimizer, closure=None):
        """torch's optimizers read ``p.grad``, so it is set for this moment alone."""
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = self._views[parameter]
        optimizer.step()
        optimizer.zero_grad()

    def named_gradients(self):
        return {name: self._views[parameter] for name, parameter in self._named.items()}

    def load_gradients(self, gradients):
        for name, gradient in gradients.items():
            self._views[self._named[name]].copy_(gradient)

    def release_gradients(self):
        self.flat.zero_()

    def teardown(self):
        for hook in self._hooks:
            hook.remove()
        super().teardown()


class Watched(Net):
    def __init__(self):
        super().__init__()
        self.norms = []

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer):
        is_flat = isinstance(self.trainer.strategy, FlatGradients)
        assert all((parameter.grad is None) == is_flat for parameter in self.parameters())
        self.norms.append(grad_norm(self, 2)["grad_2.0_norm_total"].item())


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("precision", [lambda: 32, fp16, lambda: fp16(2**17)], ids=["32", "16", "16, overflowing"])
def test_flat_gradients_are_weighed_unscaled_and_clipped(precision, algorithm):
    def fit(strategy):
        clipping = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
        run = trainer(strategy=strategy, precision=precision(), max_epochs=2, accumulate_grad_batches=2, **clipping)
        run.fit(model := Watched(), loader(5), loader())
        return model

    flat, usual = fit(FlatGradients()), fit("single_device")
    assert_same_weights(flat, usual)
    assert flat.norms == pytest.approx(usual.norms, nan_ok=True) and len(flat.norms) == 6


def test_flat_gradients_under_manual_optimisation():
    trainer(strategy=FlatGradients(), precision=fp16()).fit(flat := Adversaries(), loader())
    trainer(precision=fp16()).fit(usual := Adversaries(), loader())
    assert_same_weights(flat, usual)


def test_flat_gradients_that_wait_for_a_step_are_in_the_checkpoint():
    class Model(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 3:
                self.trainer.save_checkpoint("between.ckpt")

    trainer().fit(usual := Model(), loader())
    trainer(strategy=FlatGradients()).fit(Model(), loader())
    trainer(strategy=FlatGradients()).fit(resumed := Model(), loader(), ckpt_path="between.ckpt")
    assert_same_weights(resumed, usual)


class ErrorFeedback(pl.strategies.DistributedStrategy):
    """Sends gradients coarsely rounded, and adds what the rounding lost on this rank to its next ones."""

    def wrap(self, optimizers):
        self.residuals = {name: torch.zeros_like(parameter) for name, parameter in self.module.named_parameters()}
        return optimizers

    def synchronize(self, loss, backward, votes):
        backward(loss)
        for name, parameter in self.module.named_parameters():
            exact = parameter.grad + self.residuals[name]
            self.residuals[name].copy_(exact - (sent := exact.round(decimals=1)))
            parameter.grad = self.reduce(sent)
        return self.agree(votes)

    def state_dict(self):
        return self.residuals

    def load_state_dict(self, state_dict):
        self.residuals = state_dict


@on_ranks(4)
def test_each_rank_gets_its_strategys_state_back(world):
    def fit(path=None, **arguments):
        run = trainer(**{"strategy": ErrorFeedback(), "devices": world, "max_epochs": 2} | arguments)
        run.fit(Net(), loader(2, 24), ckpt_path=path)
        return run

    fit(max_steps=4).save_checkpoint("stopped.ckpt")
    assert_same_weights(fit("stopped.ckpt").model, fit().model)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        other = fit("stopped.ckpt", strategy="ddp")
    assert ("the state of ErrorFeedback" in said.getvalue()) == other.is_global_zero
