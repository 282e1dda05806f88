"""Wherever a loader keeps its state, a resume restores it, or names the object."""

import random
import signal
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, default_collate

import torchere as pl
from torchere.data import reachable
from torchere.data.loader_parts import LoaderParts
from torchere.trainer.checkpointing.migrations import generators_by_path

from jobs import TESTS
from reference import Net, assert_same_weights, dataset, trainer
from test_resume_user_state import MOMENTS, Collecting, Thawing, Unfreezing, at, run_twice, terminate

SAMPLES = 12
MODULES_GENERATOR = np.random.default_rng()


class Augmented(Dataset):
    def __init__(self, augment, samples=SAMPLES):
        self.rows, self.augment = dataset(samples), augment

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        loaded.append(index)
        inputs, targets = self.rows[index]
        return self.augment(inputs), targets


loaded = []


def shift(inputs, generator):
    return inputs + generator.random()


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return inputs + torch.rand(4, generator=self.generator)

    def collate(self, samples):
        inputs, targets = default_collate(samples)
        return self(inputs), targets


@dataclass(slots=True)
class Slotted:
    generator: random.Random

    def __call__(self, inputs):
        return shift(inputs, self.generator)


def in_a_closure():
    generator = np.random.RandomState(0)
    return lambda inputs: shift(inputs, generator)


def from_the_module():
    MODULES_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return lambda inputs: shift(inputs, MODULES_GENERATOR)


class Warmup:
    """A transform that declares its state."""

    strength = 0.0

    def __call__(self, inputs):
        self.strength += 0.01
        return inputs * self.strength

    def state_dict(self):
        return {"strength": self.strength}

    def load_state_dict(self, state):
        self.strength = state["strength"]


class Counting:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(self.passes)).tolist())


class Batches:
    def __init__(self, base):
        self.base = base

    def __iter__(self):
        order = list(self.base)
        return (sorted(order[start : start + 4]) for start in range(0, SAMPLES, 4))


class Curriculum:
    """Its state holds its place in the epoch too."""

    def __init__(self):
        self.scores, self.queue = torch.linspace(0, 1, SAMPLES), deque()

    def __iter__(self):
        if not self.queue:
            self.scores = (self.scores * 7.3 + 0.1) % 1
            self.queue.extend(self.scores.argsort().tolist())
        while self.queue:
            yield self.queue.popleft()

    def state_dict(self):
        return {"scores": self.scores, "queue": list(self.queue)}

    def load_state_dict(self, state):
        self.scores, self.queue = state["scores"], deque(state["queue"])


class Resumable:
    """A loaded state makes its next pass begin further on, as with torchdata's samplers."""

    def __init__(self):
        self.seed, self.yielded, self.start = 0, 0, 0

    def __iter__(self):
        self.seed += not self.start
        order, self.yielded, self.start = random.Random(self.seed).sample(range(SAMPLES), SAMPLES), self.start, 0
        for index in order[self.yielded :]:
            self.yielded += 1
            yield index

    def state_dict(self):
        return {"seed": self.seed, "yielded": self.yielded}

    def load_state_dict(self, state):
        self.seed, self.start = state["seed"], state["yielded"]


class CountingStream(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return (dataset()[index] for index in random.Random(self.passes).sample(range(SAMPLES), SAMPLES))


class ResumableStream(Resumable, IterableDataset):
    def __iter__(self):
        return map(dataset().__getitem__, super().__iter__())


class DrawsWithItsDataset:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return (self.generator.randrange(SAMPLES) for _ in range(SAMPLES))


def sharing_a_generator():
    generator = random.Random(0)
    return DataLoader(Augmented(Slotted(generator)), 4, sampler=DrawsWithItsDataset(generator))


def deeply_nested():
    augment = Slotted(random.Random(0))
    for _ in range(20):
        augment = partial(lambda inner, inputs: inner(inputs), augment)
    return DataLoader(Subset(ConcatDataset([Augmented(augment)]), range(SAMPLES)), 4, shuffle=True)


SKIPPED_UNLOADED = {
    "module": lambda: DataLoader(Augmented(Shift()), 4, shuffle=True),
    "slots": lambda: DataLoader(Augmented(Slotted(random.Random(0))), 4),
    "partial": lambda: DataLoader(Augmented(partial(shift, generator=np.random.default_rng(0))), 4),
    "closure": lambda: DataLoader(Augmented(in_a_closure()), 4),
    "variable of a module": lambda: DataLoader(Augmented(from_the_module()), 4),
    "collate method": lambda: DataLoader(Augmented(torch.tanh), 4, collate_fn=Shift().collate),
    "last of a hundred": lambda: DataLoader(ConcatDataset([*[dataset(0)] * 99, Augmented(Shift())]), 4),
    "deeply nested": deeply_nested,
    "transform with a state_dict": lambda: DataLoader(Augmented(Warmup()), 4),
    "sampler in a sampler": lambda: DataLoader(Augmented(torch.tanh), batch_sampler=Batches(Counting())),
    "sampler with a state_dict": lambda: DataLoader(Augmented(torch.tanh), 4, sampler=Curriculum()),
    "sampler with a starting point": lambda: DataLoader(Augmented(torch.tanh), 4, sampler=Resumable()),
}
EXACT = SKIPPED_UNLOADED | {
    "generator shared with the sampler": sharing_a_generator,
    "stream that counts": lambda: DataLoader(CountingStream(), 4),
    "stream with a state_dict": lambda: DataLoader(ResumableStream(), 4),
    "state_dict beside workers": lambda: DataLoader(Augmented(Shift()), 4, sampler=Curriculum(), num_workers=1),
}


class Undeclared(Curriculum):
    state_dict = load_state_dict = property()


class Endless:
    def __init__(self):
        self.indices = cycle(range(11))

    def __iter__(self):
        return (next(self.indices) for _ in range(SAMPLES))


class UndeclaredWarmup(Warmup):
    state_dict = load_state_dict = property()


NAMED = {
    "Undeclared.scores": lambda: DataLoader(dataset(), 4, sampler=Undeclared()),
    "Endless.indices": lambda: DataLoader(dataset(), 4, sampler=Endless()),
    "UndeclaredWarmup.strength": lambda: DataLoader(Augmented(UndeclaredWarmup()), 4),
}


@pytest.mark.parametrize("moment", MOMENTS[1:])
@pytest.mark.parametrize("name", EXACT)
def test_it_is_restored(name, moment, capsys):
    loaded.clear()
    unbroken, resumed = run_twice(lambda: (Net(dropout=0.5), [EXACT[name]()], {"max_epochs": 3}), moment)
    assert_same_weights(resumed.model, unbroken.model)
    said = capsys.readouterr().err
    assert "lacks" not in said and "other batches" not in said
    if name in SKIPPED_UNLOADED:
        assert len(loaded) == 2 * 3 * SAMPLES and "again" not in said


@pytest.mark.parametrize("name", NAMED)
def test_what_cannot_be_restored_is_named(name, capsys):
    run_twice(lambda: (Net(), [NAMED[name]()], {}), MOMENTS[1])
    assert name in capsys.readouterr().err


def test_a_step_may_change_a_samplers_declared_state():
    class Model(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.train_dataloader.sampler.scores[batch_idx] += outputs["loss"]

    unbroken, resumed = run_twice(lambda: (Model(), [EXACT["sampler with a state_dict"]()], {}), MOMENTS[1])
    assert_same_weights(resumed.model, unbroken.model)


def test_a_search_that_gives_up_says_where(monkeypatch, capsys):
    monkeypatch.setattr(reachable, "BUDGET", 50)
    parts = [Augmented(torch.tanh, 1) for _ in range(60)]
    run_twice(lambda: (Net(), [DataLoader(ConcatDataset(parts), 20)], {}), MOMENTS[0])
    assert "dataset.datasets[" in (said := capsys.readouterr().err) and "too many to search" in said


def test_samples_that_are_plain_data_use_up_none_of_the_budget():
    samples = [{"path": f"{index}.png", "boxes": [(index, 1.5)]} for index in range(1000)]
    assert list(reachable.Search({"samples": samples, "generator": MODULES_GENERATOR}, []).found) == ["generator"]


def test_loading_again_is_announced_and_hears_a_signal(capsys):
    class Stream(IterableDataset):
        def __iter__(self):
            for index in range(40):
                loaded.append(index)
                if index == signal_at:
                    signal.raise_signal(signal.SIGTERM)
                yield dataset(40)[index]

    def fit(seed, *callbacks, **arguments):
        torch.manual_seed(seed)
        trainer(callbacks=callbacks).fit(model := Net(dropout=0.5), DataLoader(Stream()), **arguments)
        return model

    signal_at = None
    unbroken = fit(0)
    with pytest.raises(SystemExit, match="143"):
        fit(0, at("on_train_batch_end", 35, terminate))
    signal_at, loaded[:] = 3, []
    with pytest.raises(SystemExit, match="143"):
        fit(1, ckpt_path="last")
    assert len(loaded) == 8 and "first 35 batches again" in capsys.readouterr().err
    signal_at = None
    assert_same_weights(fit(2, ckpt_path="last"), unbroken)


@pytest.mark.parametrize("seed", range(40))
def test_any_way_to_train_and_to_be_stopped_is_exact_or_announced(seed, capsys):
    choose = random.Random(seed).choice
    name = choose([*EXACT, *NAMED])
    model = choose([Net, Collecting, Thawing, partial(Unfreezing, "on_train_epoch_start")])
    settings = {
        "accumulate_grad_batches": choose([1, 1, 2]),
        "val_check_interval": choose([None, 1, 2]),
        "limit_train_batches": choose([None, None, 2]),
        "max_steps": choose([-1, -1, 5]),
        "gradient_clip_val": choose([None, 0.1]),
    }
    callbacks = choose([[], [pl.callbacks.EMAWeightAveraging], [partial(pl.callbacks.EarlyStopping, "val_loss", 9, 5)]])
    hook = choose(["on_train_batch_end", "on_train_batch_start", "on_train_epoch_start", "on_train_epoch_end"])

    def program():
        loaders = [(EXACT | NAMED)[name](), DataLoader(dataset(4), 2)]
        return model(), loaders, settings | {"callbacks": [make() for make in callbacks]}

    unbroken, resumed = run_twice(program, (hook, choose([1, 2] if "epoch" in hook else [1, 2, 3, 4])))
    pairs = zip(resumed.model.parameters(), unbroken.model.parameters(), strict=True)
    if not all(one.equal(other) for one, other in pairs):
        assert name in NAMED and name in capsys.readouterr().err, (name, model, settings, callbacks, hook)


# Format 2 lists the same states by position.


def fit_fixture(seed, ckpt_path=None, **arguments):
    """It must stay as it is. The fixture is from ``fit_fixture(0, max_steps=5).save_checkpoint(path)``."""
    data = Augmented(lambda inputs: shift(inputs, data.generators[1]))
    data.generators = [np.random.default_rng(1), random.Random(2)]
    train = DataLoader(data, 4, sampler=Counting(), generator=torch.Generator().manual_seed(3))
    torch.manual_seed(seed)
    (fitted := trainer(max_epochs=3, **arguments)).fit(Net(dropout=0.5), train, ckpt_path=ckpt_path)
    return fitted


def test_the_loaders_state_in_a_checkpoint_of_format_2():
    resumed = fit_fixture(1, TESTS / "fixtures" / "format_2_loader_state.ckpt")
    assert_same_weights(resumed.model, fit_fixture(0).model, 1e-6)  # Another processor may round differently.


def test_format_2_did_not_count_subclasses_of_generators():
    class Dice(random.Random):
        pass

    batches = DataLoader(torch.utils.data.TensorDataset(torch.zeros(4)))
    batches.dataset.dice, batches.dataset.noise = Dice(), random.Random()
    distributed = SimpleNamespace(loader=batches, parts=LoaderParts(batches, None, ()))
    assert generators_by_path(["saved"], [distributed]) == [{"dataset.noise": "saved"}]
