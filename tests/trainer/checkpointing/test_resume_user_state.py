"""What users keep in their own samplers, streams, hooks and attributes also comes through a SIGTERM."""

import random
import signal
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

import torchere as pl
from torchere.callbacks import EarlyStopping, EMAWeightAveraging

from reference import Net, Noisy, assert_same_weights, dataset, loader, trainer
from test_resume import StatefulDataLoader

ROUNDS = 3
MOMENTS = [("on_train_batch_end", 2), ("on_train_batch_end", 5), ("on_train_batch_end", 6), ("on_train_epoch_end", 2)]


def at(hook, call, action):
    """A callback that acts on that call of that hook."""
    calls = count(1)

    def method(self, trainer, *arguments):
        if not trainer.sanity_checking and next(calls) == call:
            action(trainer)

    return type("At", (pl.Callback,), {hook: method})()


def terminate(trainer):
    signal.raise_signal(signal.SIGTERM)


def run_twice(program, moment, action=terminate):
    """The unbroken run and the resumed one. ``program()`` gives a model, its loaders and the Trainer's arguments."""

    def fit(seed, *more, ckpt_path=None):
        pl.seed_everything(seed, verbose=False)
        model, loaders, arguments = program()
        arguments["callbacks"] = [*arguments.get("callbacks", ()), *more]
        (run := trainer(**{"max_epochs": 4} | arguments)).fit(model, *loaders, ckpt_path=ckpt_path)
        return run

    unbroken = fit(0)
    if action is terminate:
        with pytest.raises(SystemExit, match="143"):
            fit(0, at(*moment, action))
    else:
        fit(0, at(*moment, action))
    return unbroken, fit(1, ckpt_path="checkpoints/interrupted.ckpt")


def assert_resumes_exactly(program, moment, **options):
    unbroken, resumed = run_twice(program, moment, **options)
    assert resumed.global_step == unbroken.global_step
    assert_same_weights(resumed.model, unbroken.model)


def save(trainer):
    trainer.save_checkpoint("checkpoints/interrupted.ckpt")


# Data


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        self.generator.shuffle(order := list(range(12)))
        return iter(order)


class Buckets:
    """Shuffles its lists in place, so each epoch's order builds on the one before."""

    def __init__(self):
        self.buckets, self.epochs = np.arange(12).reshape(ROUNDS, 4).tolist(), torch.zeros((), dtype=torch.int64)

    def __iter__(self):
        self.epochs += 1
        for part in (self.buckets, *self.buckets):
            random.shuffle(part)
        return ([(index + int(self.epochs)) % 12 for index in bucket] for bucket in self.buckets)


class BuiltLate:
    def __init__(self, batch):
        self.batches, self.is_built, self.batch = [], False, batch

    def __iter__(self):
        if not self.is_built:
            self.batches += [self.batch(range(start, start + 4)) for start in range(0, 12, 4)]
            self.is_built = True
        return iter(self.batches)


class Augmented(Noisy):
    def __init__(self):
        super().__init__(12, noise=0)
        self.transforms = [{"generator": torch.Generator().manual_seed(1)}]

    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs + torch.rand(4, **self.transforms[0]), *rest


class Stateful(IterableDataset):
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Endless(Stateful):
    def __iter__(self):
        while True:
            self.position += 1
            yield Noisy(99)[self.position]


class EndlessWithNumpy(Endless):
    def state_dict(self):
        return {"position": np.array([self.position])}

    def load_state_dict(self, state):
        self.position = int(state["position"][0])


class StartsAnew(Stateful):
    """A loaded state holds for one pass."""

    start = 0

    def load_state_dict(self, state):
        self.start = state["position"]

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 12:
            self.position += 1
            yield Noisy()[self.position]


class KeepsItsStart(StartsAnew):
    """A stand-in for a stream of Hugging Face's datasets, which starts every pass from the state that it was given."""

    def set_epoch(self, epoch):
        pass

    def __iter__(self):
        start = self.start
        for sample in super().__iter__():
            self.start = start
            yield sample


LOADERS = {
    "numpy's generator": lambda: DataLoader(dataset(), 4, sampler=OwnGenerator(np.random.default_rng(0))),
    "numpy's old generator": lambda: DataLoader(dataset(), 4, sampler=OwnGenerator(np.random.RandomState(0))),
    "Python's generator": lambda: DataLoader(dataset(), 4, sampler=OwnGenerator(random.Random(0))),
    "shuffled in place": lambda: DataLoader(dataset(), batch_sampler=Buckets()),
    "built late": lambda: DataLoader(dataset(), batch_sampler=BuiltLate(list)),
    "built late, of what is not kept": lambda: DataLoader(dataset(), batch_sampler=BuiltLate(set)),
    "the dataset's generator": lambda: DataLoader(Subset(Augmented(), range(12)), 4, shuffle=True),
    "stateful, with workers": lambda: StatefulDataLoader(Noisy(12), 4, shuffle=True, num_workers=2),
    "stateful stream, with workers": lambda: StatefulDataLoader(StartsAnew(), 4, num_workers=1),
    "endless": lambda: StatefulDataLoader(Endless(), 4),
    "endless, with numpy": lambda: StatefulDataLoader(EndlessWithNumpy(), 4),
    "starts anew": lambda: StatefulDataLoader(StartsAnew(), 4),
    "keeps its start": lambda: StatefulDataLoader(KeepsItsStart(), 4),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("name", LOADERS)
def test_loaders_with_a_state_of_their_own(name, moment, capsys):
    limit = ROUNDS if name.startswith("endless") else None
    assert_resumes_exactly(lambda: (Net(dropout=0.5), [LOADERS[name]()], {"limit_train_batches": limit}), moment)
    assert " may " not in capsys.readouterr().err


@pytest.mark.parametrize("moment", [("on_train_batch_end", 8), ("on_train_batch_end", 11), ("on_train_epoch_end", 3)])
def test_a_reloaded_loader_draws_the_same_subset(moment):
    class Model(Net):
        def train_dataloader(self):
            return DataLoader(Subset(dataset(), torch.randperm(23)[:12].tolist()), 4)

    assert_resumes_exactly(lambda: (Model(), [], {"reload_dataloaders_every_n_epochs": 2}), moment)


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_sampler_goes_on_sharing_its_indices_with_a_hook(moment):
    class Pool:
        def __init__(self, indices):
            self.indices = indices

        def __iter__(self):
            return iter(self.indices)

    class Growing(Net):
        def on_train_epoch_end(self):
            self.pool += [len(self.pool), len(self.pool) + 1]

    def program():
        (model := Growing()).pool = list(range(10))
        return model, [DataLoader(dataset(), 4, sampler=Pool(model.pool))], {}

    assert_resumes_exactly(program, moment)


def test_a_subclass_of_the_stateful_loader_gets_plain_batches():
    class Doubling(type(StatefulDataLoader([0]))):
        def __iter__(self):
            return ((2 * inputs, targets) for inputs, targets in super().__iter__())

    (run := trainer()).fit(Net(), Doubling(dataset(), 4, num_workers=1))
    assert run.global_step == 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("workers", [0, 1])
def test_transfer_hooks_and_a_collate_function_that_draw(workers, device, forked_workers):
    class Model(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + torch.rand(4, device=batch[0].device), batch[1]

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch[0].to(device) + torch.rand(4, device=device), batch[1].to(device)

    def collate(samples):
        inputs, targets = (part.to("cpu" if workers else device) for part in torch.utils.data.default_collate(samples))
        return inputs + torch.randn_like(inputs), targets

    arguments = {"accelerator": device, "devices": 1}
    assert_resumes_exactly(
        lambda: (Model(0.5), [loader(num_workers=workers, collate_fn=collate)], arguments), MOMENTS[0]
    )


def test_what_cannot_be_found_again_is_said(capsys):
    class Sampled(IterableDataset):
        """Its draws alternate with the model's."""

        def __iter__(self):
            return (dataset()[int(torch.randint(23, ()))] for _ in range(12))

    run_twice(lambda: (Net(dropout=0.5), [DataLoader(Sampled(), 4)], {}), MOMENTS[0])
    assert "gave other batches than before" in capsys.readouterr().err
    run_twice(lambda: (Net(), [iter(loader(1))], {"limit_train_batches": ROUNDS}), MOMENTS[-1])
    assert "is an iterator, which begins again" in capsys.readouterr().err
    for hook in ("on_train_batch_start", "on_validation_start"):
        run_twice(lambda: (Net(), [loader(), loader()], {}), (hook, 2), save)
        assert "partway through an update or amid validation" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "is_said"), [(4, True), (3, False)], ids=["within an epoch", "between epochs"])
def test_another_batch_size_is_said_where_it_repeats_samples(steps, is_said, capsys):
    (stopped := trainer(max_epochs=3, max_steps=steps)).fit(Net(), loader(4, 12))
    stopped.save_checkpoint("stopped.ckpt")
    trainer(max_epochs=3).fit(Net(), loader(3, 12), ckpt_path="stopped.ckpt")
    assert ("skipped: it was saved within an epoch with batch_size=4" in capsys.readouterr().err) == is_said


# Modules


class Annealed(Net):
    temperature = 1.0

    def on_train_epoch_start(self):
        self.temperature *= 0.5

    def on_train_epoch_end(self):
        self.temperature += 0.1

    def training_step(self, batch, batch_idx):
        return self.temperature * self.loss(batch)


class AnnealedInHooks(Annealed):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint):
        self.temperature = checkpoint["temperature"]


class AnnealedInExtraState(Annealed):
    def get_extra_state(self):
        return torch.tensor(self.temperature, dtype=torch.float64)

    def set_extra_state(self, state):
        self.temperature = state.item()


class Thawing(Net):
    def __init__(self):
        super().__init__(dropout=0.5)
        self.net[0].requires_grad_(False)

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.net[0].requires_grad_(True)
            self.net[2].eval()


class Collecting(Net):
    def __init__(self):
        super().__init__()
        self._losses = []

    def training_step(self, batch, batch_idx):
        self._losses.append((loss := self.loss(batch)).detach())
        return loss

    def on_train_epoch_end(self):
        self.net[0].bias.data += torch.stack(self._losses).mean()
        self._losses.clear()


class AccumulatingByHand(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx == ROUNDS - 1:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("cls", [AnnealedInHooks, AnnealedInExtraState, Thawing, Collecting, AccumulatingByHand])
def test_modules_with_a_state_of_their_own(cls, moment):
    assert_resumes_exactly(lambda: (cls(), [loader(samples=12), loader()], {}), moment)


@pytest.mark.parametrize("cls", [AnnealedInHooks, AnnealedInExtraState, Thawing, Collecting])
def test_the_same_after_an_epoch_that_was_cut_short(cls):
    (stopped := trainer(max_epochs=3, max_steps=5)).fit(cls(), loader(samples=12))
    stopped.save_checkpoint("stopped.ckpt")
    trainer(max_epochs=3).fit(resumed := cls(), loader(samples=12), ckpt_path="stopped.ckpt")
    torch.manual_seed(0)
    trainer(max_epochs=3).fit(unbroken := cls(), loader(samples=12))
    assert_same_weights(resumed, unbroken)


class Counted:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountedData(Counted, pl.DataModule):
    def train_dataloader(self):
        return loader(samples=12)


class CountedStrategy(Counted, pl.strategies.SingleDeviceStrategy):
    pass


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_an_epoch_hook_acts_once_on_the_data_module_and_the_strategy(hook):
    def count_up(self, trainer, module):
        trainer.datamodule.count += 1
        trainer.strategy.count += 1

    def fit(path=None, **arguments):
        counting = type("Counting", (pl.Callback,), {hook: count_up})()
        run = trainer(max_epochs=3, strategy=CountedStrategy(), callbacks=counting, **arguments)
        run.fit(Net(), CountedData(), ckpt_path=path)
        return run

    fit(max_steps=5).save_checkpoint("stopped.ckpt")
    resumed = fit("stopped.ckpt")
    assert (resumed.datamodule.count, resumed.strategy.count) == (3, 3)


@pytest.mark.parametrize("moment", [("on_train_batch_end", 4), ("on_train_batch_end", 5)])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_module_that_saves_its_loaders_state_itself(workers, moment):
    class Data(pl.DataModule):
        def __init__(self):
            super().__init__()
            self.loader = StatefulDataLoader(dataset(12), 4, shuffle=True, num_workers=workers)

        def train_dataloader(self):
            return self.loader

        def state_dict(self):
            return self.loader.state_dict()

        def load_state_dict(self, state):
            self.loader.load_state_dict(state)

    assert_resumes_exactly(lambda: (AnnealedInHooks(dropout=0.5), [Data()], {}), moment)


def test_a_checkpoint_from_validation_keeps_the_modes_of_training():
    assert_resumes_exactly(lambda: (Thawing(), [loader(), loader()], {}), ("on_validation_end", 2), action=save)


@pytest.mark.parametrize("moment", [("on_train_batch_end", 8), ("on_train_epoch_end", 2), ("on_train_epoch_start", 3)])
def test_a_hook_that_freezes_the_model_just_to_save_it(moment):
    def save_frozen(trainer):
        trainer.model.freeze()
        save(trainer)
        trainer.model.unfreeze()

    assert_resumes_exactly(lambda: (Thawing(), [loader()], {}), moment, action=save_frozen)


class Unfreezing(Net):
    def __init__(self, hook):
        super().__init__(dropout=0.5)
        self.net[0].requires_grad_(False)
        setattr(self, hook, self.unfreeze_first_layer)

    def configure_optimizers(self):
        return self.make_optimizer(self.net[3].parameters())

    def unfreeze_first_layer(self):
        if self.current_epoch == 1 or self.on_train_start == self.unfreeze_first_layer:
            self.optimizers().add_param_group({"params": self.net[0].requires_grad_(True).parameters(), "lr": 0.02})


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_epoch_end"])
def test_a_parameter_group_that_a_hook_added_resumes(hook, moment):
    assert_resumes_exactly(lambda: (Unfreezing(hook), [loader(samples=12)], {}), moment)


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_the_same_if_the_epoch_that_added_it_was_cut_short(hook):
    (stopped := trainer(max_epochs=3, max_steps=5)).fit(Unfreezing(hook), loader(samples=12))
    stopped.save_checkpoint("stopped.ckpt")
    trainer(max_epochs=3).fit(resumed := Unfreezing(hook), loader(samples=12), ckpt_path="stopped.ckpt")
    torch.manual_seed(0)
    trainer(max_epochs=3).fit(unbroken := Unfreezing(hook), loader(samples=12))
    assert_same_weights(resumed, unbroken)


def test_a_group_of_parameters_that_the_model_lacks_is_named():
    class Model(Net):
        def on_train_start(self):
            self.optimizers().add_param_group({"params": torch.zeros(1, requires_grad=True)})

    with pytest.raises(pl.CheckpointError, match=r"has 2 parameter groups.*has 1.*frozen until"):
        run_twice(lambda: (Model(), [loader()], {}), MOMENTS[0])


class CollectingInAHelper(Collecting):
    def on_train_epoch_start(self):
        self._losses = []

    @torch.no_grad()
    def on_train_epoch_end(self):
        self.add_mean()

    def add_mean(self):
        self.net[0].bias += torch.stack(self._losses).mean()


@pytest.mark.parametrize("moment", MOMENTS)
def test_outputs_are_saved_however_the_hook_gets_at_them(moment):
    assert_resumes_exactly(lambda: (CollectingInAHelper(), [loader(samples=12)], {}), moment)


def test_a_list_that_is_large_or_cannot_be_saved_is_named(capsys):
    class Model(Collecting):
        def on_train_epoch_start(self):
            self.shards, self.objects = [torch.zeros(2**19)], [object()]

    with pytest.warns(UserWarning, match=r"Model\.shards adds 2\.0 MiB"):
        assert_resumes_exactly(lambda: (Model(), [loader(samples=12)], {}), MOMENTS[0])
    assert "changed during training in Model.objects." in capsys.readouterr().err


# Stopping


@pytest.mark.parametrize(("stop_at", "signal_at", "min_epochs", "steps"), [(5, 5, 0, 5), (2, 4, 2, 6), (6, 6, 0, 6)])
def test_a_stop_that_is_still_to_come_outlasts_a_signal(stop_at, signal_at, min_epochs, steps):
    class Stopper(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == stop_at

    def program():
        return Collecting(), [loader(samples=12)], {"callbacks": [Stopper()], "min_epochs": min_epochs}

    unbroken, resumed = run_twice(program, ("on_train_batch_end", signal_at))
    assert resumed.global_step == unbroken.global_step == steps
    assert_same_weights(resumed.model, unbroken.model)


def test_a_signal_in_the_last_update_leaves_its_validation_and_hooks_to_the_next_job():
    class Model(Collecting):
        def on_validation_end(self):
            validated.append(self.global_step)

    def program(steps=4):
        arguments = {"max_steps": steps, "val_check_interval": 2, "num_sanity_val_steps": 0}
        return Model(), [loader(shuffle=True), loader()], arguments

    validated = []
    unbroken, resumed = run_twice(program, ("on_train_batch_end", 4))
    assert validated == [2, 4] * 2
    assert_same_weights(resumed.model, unbroken.model)
    resumed.save_checkpoint("ended.ckpt")
    for seed, path in enumerate((None, "ended.ckpt")):  # And training can still go on from there.
        pl.seed_everything(seed, verbose=False)
        model, loaders, arguments = program(9)
        trainer(max_epochs=4, **arguments).fit(model, *loaders, ckpt_path=path)
        unbroken = model if path is None else unbroken
    assert_same_weights(model, unbroken)


# Callbacks


class ValidatesOtherWeights(pl.Callback):
    def on_validation_start(self, trainer, module):
        module.net[0].weight.data *= -1

    on_validation_end = on_validation_start


def test_a_signal_during_validation_on_swapped_weights():
    def program():
        return Net(), [loader(), loader(1)], {"callbacks": [ValidatesOtherWeights(), EarlyStopping("val_loss", 9, 2)]}

    assert_resumes_exactly(program, ("on_validation_batch_end", 25))


def test_a_save_just_before_the_average_is_updated():
    def program():
        return Net(), [loader()], {"callbacks": [EMAWeightAveraging(decay=0.5)]}

    assert_resumes_exactly(program, ("on_train_batch_end", 8), action=save)


def test_a_signal_with_the_last_hook_still_ends_the_job():
    assert_resumes_exactly(lambda: (Net(), [loader()], {}), ("on_train_end", 1))


@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_a_run_that_stopped_early_stays_stopped_unless_it_gets_more_patience(at_epoch_end):
    def steps(patience):
        stopper = EarlyStopping("val_loss", min_delta=9, patience=patience, check_on_train_epoch_end=at_epoch_end)
        run = trainer(max_epochs=9, callbacks=stopper, enable_checkpointing=True)
        run.fit(Net(), loader(), loader(), ckpt_path="last")
        return run.global_step

    assert [steps(2), steps(2), steps(3)] == [18, 18, 24]


def test_the_validation_that_follows_a_stop_does_not_use_up_patience():
    def program():
        return (
            Net(),
            [loader(), loader()],
            {"callbacks": [EarlyStopping("val_loss", 9, 2, check_on_train_epoch_end=False)]},
        )

    class Stopper(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = trainer.global_step == 8

    model, loaders, arguments = program()
    (stopped := trainer(max_epochs=9, callbacks=[Stopper(), *arguments["callbacks"]])).fit(model, *loaders)
    stopped.save_checkpoint("stopped.ckpt")
    model, loaders, arguments = program()
    (resumed := trainer(max_epochs=9, **arguments)).fit(model, *loaders, ckpt_path="stopped.ckpt")
    assert resumed.global_step == 18
