"""One process against a hand-written loop."""

import gc
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import torchere as pl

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
    network,
    numbers,
    plain_loop,
    sgd,
    trainer,
)
from user_plugins import Counting


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("samples", [23, 24])
def test_float32_ends_on_the_plain_loops_bits(own_generator, samples):
    def shuffled():
        return loader(samples=samples, shuffle=True, generator=torch.Generator() if own_generator else None)

    torch.manual_seed(3)
    expected = plain_loop(shuffled(), epochs=3, dropout=0.3, optimizer=adam, clip=0.5)
    after = torch.get_rng_state()
    torch.manual_seed(3)
    model = Net(dropout=0.3, optimizer=adam)
    pl.Trainer(accelerator="cpu", max_epochs=3, gradient_clip_val=0.5).fit(model, shuffled())
    assert_same_weights(model.net, expected)
    assert torch.equal(torch.get_rng_state(), after)


def test_the_sanity_check_leaves_no_trace():
    def train(steps):
        torch.manual_seed(0)
        generator, model = torch.Generator().manual_seed(0), Net(dropout=0.3)
        loaders = loader(shuffle=True, generator=generator), loader(generator=generator), loader()
        trainer(max_epochs=2, num_sanity_val_steps=steps).fit(model, *loaders[:2])
        trainer(num_sanity_val_steps=steps).fit(model, *loaders[::2])
        return model

    assert_same_weights(train(2), train(0))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("strategy", ["single_device", "dp", "dp_threads", "user"])
def test_every_training_type_with_every_precision(strategy, precision):
    """ddp and a user's distributed training type go through the same check in test_ranks.py."""
    arguments = {
        "single_device": {"strategy": "single_device"},
        "dp": {"strategy": "dp", "devices": 2},
        "dp_threads": {"strategy": pl.strategies.DataParallelStrategy(threaded=True), "devices": 3},
        "user": {"strategy": Counting()},
    }[strategy]
    check_precision(precision, exact="dp" not in strategy, **arguments)


def test_precision_16_scales_the_loss_on_the_cpu():
    class Tiny(Scalar):
        def training_step(self, batch, batch_idx):
            return (self.weight.half() * 1e-4).float() * 1e-4  # Unscaled, this gradient is 0 in float16.

    model = Tiny()
    trainer(precision=16).fit(model, numbers([1]))
    assert model.gradients == [pytest.approx(1e-8, rel=1e-2)]


def test_stage_contexts_default_to_the_forward_context():
    class OnlyTraining(pl.PrecisionPlugin):
        def forward_context(self):
            return torch.autocast("cpu", torch.bfloat16)

        def val_step_context(self):
            return torch.autocast("cpu", torch.float16)

    class Model(Net):
        def forward(self, batch):
            dtypes[self.trainer.state.stage] = (output := super().forward(batch)).dtype
            return output

    dtypes = {}
    trainer(precision=OnlyTraining(), num_sanity_val_steps=0).fit(Model(), loader(), loader())
    assert dtypes == {"train": torch.bfloat16, "validate": torch.float16}


def test_accumulation_and_dp_give_the_large_batchs_update():
    choose = random.Random(0).randint
    for _ in range(25):
        samples, size, accumulate, replicas = choose(1, 40), choose(1, 7), choose(1, 4), choose(1, 3)
        batches = DataLoader(Stream(dataset(samples)), size) if choose(0, 1) else loader(size, samples)
        model = Net()
        arguments = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 0.7, "max_epochs": 2}
        trainer(strategy="dp", devices=replicas, **arguments).fit(model, batches)
        assert_same_weights(model.net, plain_loop(loader(size * accumulate, samples), 2, clip=0.7), 1e-5)


def test_accumulating_full_batches_ends_on_the_plain_loops_bits():
    net = network()
    optimizer = sgd(net.parameters())
    for index, (inputs, targets) in enumerate(loader(samples=24), 1):
        (mse_loss(net(inputs), targets) / 3).backward()
        if index % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    trainer(accumulate_grad_batches=3).fit(model := Net(), loader(samples=24))
    assert_same_weights(model.net, net)


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(("weighting", "expected"), [("samples", [1, 1]), ("equal", [1, 0.25])])
def test_a_short_last_window(sized, weighting, expected):
    batches = numbers([1] * 5) if sized else DataLoader(Stream(torch.ones(5)))
    run = trainer(accumulate_grad_batches=4, loss_weighting=weighting)
    run.fit(model := Scalar(), batches)
    assert model.gradients == expected and run.global_step == 2


class Tokens(Scalar):
    """Each row of a batch is the loss of one token, or NaN for padding."""

    def training_step(self, batch, batch_idx):
        tokens = batch[~batch.isnan()]
        loss = ((self.weight + 1) * tokens).mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(tokens))
        return {"loss": loss, "loss_weight": torch.tensor(len(tokens))}


@pytest.mark.parametrize("arguments", [{"accumulate_grad_batches": 3}, {"strategy": "dp", "devices": 3}])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_loss_weight_gives_the_joined_batchs_loss_and_gradient(arguments, order):
    rows = torch.tensor([[4, torch.nan, torch.nan], [0, 0, 0], [torch.nan] * 3])[list(order)]
    run = trainer(**arguments)
    run.fit(model := Tokens(), DataLoader(rows, 3 if "devices" in arguments else 1))
    assert model.gradients == [pytest.approx(1.0)] and run.callback_metrics["loss"] == 1.0


def test_a_window_without_weight_makes_no_update():
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 else {"loss": self.loss(batch), "loss_weight": 0}

    with pytest.warns(UserWarning, match="nothing was trained"):
        trainer(accumulate_grad_batches=2).fit(model := Skipping(), loader())
    assert_same_weights(model.net, network())


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_skips_the_step_and_its_scheduler(fused):
    """The warning about a scheduler that steps first would be an error here."""

    class Model(Scalar):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), fused=fused)
            return [optimizer], [{"scheduler": StepLR(optimizer, 1), "interval": "step"}]

    run = trainer(precision=fp16())
    run.fit(model := Model(), numbers([torch.inf, 1, 1]))
    assert run.optimizers[0].state[model.weight]["step"] == 2
    assert run.lr_scheduler_configs[0].scheduler.last_epoch == 2
    assert run.precision_plugin.scaler.get_scale() == 512


class Manual(Scalar):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.weight * batch.mean())
        self.clip_gradients(optimizer, 1.0)
        optimizer.step()


@pytest.mark.parametrize("way", ["automatic", "manual", "accumulated", "by value"])
def test_clipping_sees_true_gradients_under_fp16(way):
    model = Manual() if way == "manual" else Scalar()
    arguments = {
        "automatic": {"gradient_clip_val": 1},
        "manual": {},
        "accumulated": {"gradient_clip_val": 1, "accumulate_grad_batches": 4},
        "by value": {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
    }[way]
    trainer(precision=fp16(), **arguments).fit(model, numbers([10] * (3 if way == "accumulated" else 1)))
    assert model.weight.item() == pytest.approx(-1)


@pytest.mark.parametrize("weights", [(100_000, 100_000), (1, 100_000)])
def test_large_weights_do_not_overflow_fp16(weights):
    def steps_taken(weights):
        class Model(Net):
            def training_step(self, batch, batch_idx):
                return {"loss": self.loss(batch), "loss_weight": weights[batch_idx % 2]}

        run = trainer(precision=fp16(4096), strategy=Counting(), accumulate_grad_batches=2, max_epochs=3)
        run.fit(Model(), loader())
        return run.strategy.steps

    assert steps_taken(weights) == steps_taken((1, 1)) == 9


class TwoOptimizers(pl.Module):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(())), nn.Parameter(torch.ones(()))

    def configure_optimizers(self):
        return torch.optim.SGD([self.first], lr=1), torch.optim.SGD([self.second], lr=1)


def test_an_optimizer_without_gradients_does_nothing_under_fp16():
    class Model(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.first * batch.mean())
            for optimizer in self.optimizers():
                optimizer.step()

    trainer(precision=fp16()).fit(model := Model(), numbers([1, 2]))
    assert (model.first.item(), model.second.item()) == (-3, 1)


def test_an_optimizer_may_accumulate_while_the_scale_changes():
    class Model(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            often, seldom = self.optimizers()
            self.manual_backward((self.first + self.second) * batch.mean())
            for optimizer in (often, seldom) if batch_idx == 2 else (often,):
                optimizer.step()
                optimizer.zero_grad()

    trainer(precision=fp16(growth_interval=1)).fit(model := Model(), numbers([1, 2, 4]))
    assert (model.first.item(), model.second.item()) == (-7, -6)


def test_a_manual_step_under_autocast_sees_the_weights_that_it_has_just_changed():
    class Model(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(batch))
                self.optimizers().step()

    trainer(precision="bf16").fit(model := Model(), loader())
    twice = [batch for batch in loader() for _ in range(2)]
    assert_same_weights(model.net, plain_loop(twice, precision="bf16-mixed"))


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")


def plain_lbfgs(batches):
    net = network().double()
    optimizer = lbfgs(net.parameters())
    for inputs, targets in batches:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = mse_loss(net(inputs.double()), targets.double())
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
    return net


@pytest.mark.parametrize(
    ("size", "arguments"), [(12, {}), (6, {"accumulate_grad_batches": 2}), (12, {"strategy": "dp", "devices": 2})]
)
def test_lbfgs_equals_the_plain_loop(size, arguments):
    trainer(precision=64, **arguments).fit(model := Net(optimizer=lbfgs), loader(size))
    assert_same_weights(model.net, plain_lbfgs(loader(12)), 1e-9 if arguments else 1e-14)


def test_lbfgs_with_fp16_is_refused_before_any_step():
    with pytest.raises(pl.ConfigurationError, match=r"LBFGS.*16-mixed.*bf16-mixed"):
        trainer(precision=16).fit(model := Net(optimizer=lbfgs), loader())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_each_modules_mode_is_restored_after_validation():
    class Model(Net):
        def forward(self, batch):
            modes.add((self.trainer.training, self.net[0].training, self.net[3].training))
            return super().forward(batch)

    modes, model = set(), Model()
    model.net[0].eval()
    trainer(max_epochs=2).fit(model, loader(), loader())
    assert modes == {(True, False, True), (False, False, False)}


@pytest.mark.parametrize(
    ("form", "rates"),
    [
        (lambda o: ([o], [StepLR(o, 1, 0.5)]), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda o: [{"optimizer": o, "lr_scheduler": StepLR(o, 1, 0.5)}], [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (lambda o: ([o], [{"scheduler": StepLR(o, 1, 0.5), "frequency": 2}]), [1, 1, 1, 1, 0.5, 0.5]),
        (lambda o: ([o], [{"scheduler": StepLR(o, 1, 0.5), "interval": "step"}]), [2**-n for n in range(6)]),
        (
            lambda o: {"optimizer": o, "lr_scheduler": ReduceLROnPlateau(o, factor=0.5, patience=0), "monitor": "flat"},
            [1, 1, 1, 1, 0.5, 0.5],
        ),
    ],
)
def test_schedulers(form, rates):
    class Model(Scalar):
        def configure_optimizers(self):
            return form(super().configure_optimizers())

        def on_before_optimizer_step(self, optimizer):
            seen.append(optimizer.param_groups[0]["lr"])

        def on_train_epoch_end(self):
            self.log("flat", 1.0)

    seen = []
    trainer(max_epochs=3, accumulate_grad_batches=2).fit(Model(), numbers(range(3)))
    assert seen == rates


def test_the_parts_of_an_update_can_be_overridden():
    class Model(Scalar):
        def backward(self, loss):
            (2 * loss).backward()

        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.clip_gradients(optimizer, 3, "value")

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = 10**batch_idx
            optimizer.step(closure=optimizer_closure)

    trainer(precision=fp16()).fit(model := Model(), numbers([1, 5]))
    assert model.weight.item() == -(2 + 30)


def python_calls(work):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    gc.collect()  # Otherwise the finalizers of what earlier tests left behind may be counted.
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def test_a_step_adds_few_python_calls():
    class Bare(Net):
        def training_step(self, batch, batch_idx):
            return mse_loss(self.net(batch[0]), batch[1])

    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := mse_loss(self.net(batch[0]), batch[1]), on_epoch=True, prog_bar=True)
            return loss

    def by_hand(batches):
        model = Bare()
        optimizer = model.configure_optimizers()
        for index, batch in enumerate(batches):
            optimizer.zero_grad()
            model.training_step(batch, index).backward()
            optimizer.step()

    def per_step(train):
        train(loader())  # Imports and caches.
        short, long = (python_calls(lambda steps=steps: train(loader(1, steps))) for steps in (100, 300))
        return (long - short) / 200

    bare = per_step(lambda batches: trainer().fit(Bare(), batches))
    assert bare - per_step(by_hand) <= 30
    assert per_step(lambda batches: trainer().fit(Logging(), batches)) - bare <= 10


@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name != "user"])
def test_manual_optimisation_of_a_gan_with_every_precision(precision):
    expected = Adversaries()
    optimizers = expected.configure_optimizers()
    for batch in loader():
        for optimizer, loss in zip(optimizers, expected.losses(batch), strict=True):
            expected.zero_grad()
            loss().backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            optimizer.step()
    trainer(precision=fp16() if precision == "16-mixed" else precision).fit(model := Adversaries(), loader())
    assert_same_weights(model.float(), expected, max(PRECISIONS[precision][1], 1e-6))


def test_gradients_are_dropped_before_validation_and_after_fit():
    class Model(Net):
        def on_validation_start(self):
            has_gradients.append(self.net[0].weight.grad is not None)

    has_gradients = []
    run = trainer(accumulate_grad_batches=2, val_check_interval=3, num_sanity_val_steps=0)
    run.fit(model := Model(), loader(), loader())
    assert has_gradients == [True, False]  # The first validation falls within an update.
    assert_same_weights(model.net, plain_loop(loader(8)), 1e-6)
    trainer().fit(model, loader())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_manual_step_keeps_the_gradients_that_it_is_accumulating_across_validation():
    class Model(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if batch_idx and batch_idx % 2 == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch) / 2)

    trainer(val_check_interval=1).fit(model := Model(), [*loader(4, 24), next(iter(loader()))], loader())
    assert_same_weights(model.net, plain_loop(loader(8, 24)), 1e-6)
