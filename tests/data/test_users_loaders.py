"""Users' loaders and samplers keep their behaviour, and changes to them count, as in a hand-written loop."""

import multiprocessing
import random
import warnings
from contextlib import contextmanager
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

import torchere as pl
from torchere.data import DataFetcher

from jobs import on_ranks
from reference import Net, Scalar, Stream, assert_same_weights, dataset, numbers, plain_loop, trainer
from test_resume import StatefulDataLoader


class Seeing(Scalar):
    """``seen`` has each epoch's batches. ``at_start(epoch)`` and ``after_step(epoch, index)`` are hooks."""

    def __init__(self, at_start=None, after_step=None):
        super().__init__()
        self.at_start, self.after_step = at_start, after_step
        self.seen, self.lengths, self.last, self.validated = [], [], [], []

    def on_train_epoch_start(self):
        self.seen.append([])
        if self.at_start:
            self.at_start(self.current_epoch)

    def training_step(self, batch, batch_idx):
        self.seen[-1].append(batch.tolist())
        self.last += [batch_idx] * self.trainer.is_last_batch
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.after_step:
            self.after_step(self.current_epoch, batch_idx)

    def on_train_epoch_end(self):
        self.lengths.append(self.trainer.num_training_batches)

    def predict_step(self, batch, batch_idx):
        return batch.tolist()


class Validating(Seeing):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated += [] if self.trainer.sanity_checking else [batch.tolist()]


def by_hand(batches, at_start=None, after_step=None, epochs=3):
    seen = []
    for epoch in range(epochs):
        if at_start:
            at_start(epoch)
        seen.append([])
        for index, batch in enumerate(batches):
            seen[-1].append(batch.tolist())
            if after_step:
                after_step(epoch, index)
    return seen


def of_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def fit(model, *loaders, world=1, **arguments):
    """Each epoch's batches, those of all ranks in the loader's order."""
    trainer(**{"max_epochs": 3, "devices": world} | arguments).fit(model, *loaders)
    if world == 1:
        return model.seen
    epochs = zip(*of_all_ranks(model.seen), strict=True)
    return [[own[i] for i in range(len(ranks[0])) for own in ranks if i < len(own)] for ranks in epochs]


@contextmanager
def warns_once(text, world=1):
    """On rank 0. With None for ``text``, there must be no warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=UserWarning)
        warnings.filterwarnings("ignore", "Training has spent|This DataLoader will create")
        yield
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    is_expected = text is not None and (world == 1 or dist.get_rank() == 0)
    assert [bool(text) and text in message for message in messages] == [True] * is_expected, messages


class Values(data.Dataset):
    def __init__(self, size=12):
        self.size, self.scale = size, 1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor(float(index * self.scale))


# Subclasses


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        vars(self)["batch_sampler"] = Forever(self.batch_sampler)
        self.stream = super().__iter__()

    def __len__(self):
        return 5

    def __iter__(self):
        return islice(self.stream, len(self))


class Repeating(DataLoader):
    def __len__(self):
        return 7

    def __iter__(self):
        return islice((batch for _ in count() for batch in DataLoader.__iter__(self)), len(self))


class CountsPasses(DataLoader):
    passes = 0

    def __iter__(self):
        for batch in super().__iter__():
            yield batch + 100 * self.passes
        self.passes += 1


class Sized(Stream):
    def __len__(self):
        return len(self.items)


class Refills(DataLoader):
    def __iter__(self):
        buffer = torch.zeros(self.batch_size)
        return (buffer.copy_(batch) for batch in super().__iter__())


class CollatesByProperty(DataLoader):
    collate_fn = property(lambda self: self.negated, lambda self, value: None)

    def negated(self, samples):
        return -torch.stack(samples)


class Growing(data.Sampler):
    """Its length for a pass is known only once that has begun."""

    size = 2

    def __len__(self):
        return self.size

    def __iter__(self):
        self.size += 3
        return iter(range(self.size))


class ShufflesToCount(data.Sampler):
    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        return iter(random.sample(range(12), 12))


class Rotating(BatchSampler):
    passes = 0

    def __iter__(self):
        yield from ([(index + self.passes) % 12 for index in batch] for batch in super().__iter__())
        self.passes += 1


SUBCLASSES = {
    "one iterator": lambda: OneIterator(Values(), 4, shuffle=True),
    "repeating": lambda: Repeating(Values(), 4, shuffle=True),
    "counts passes": lambda: CountsPasses(Values(11), 4, shuffle=True),
    "counts passes, with a worker": lambda: CountsPasses(Values(), 3, num_workers=1),
    "counts passes, over a stream": lambda: CountsPasses(Sized(torch.arange(8.0)), 4),
    "refills a buffer": lambda: Refills(Values(), 2),
    "property": lambda: CollatesByProperty(Values(), 4),
    "growing sampler": lambda: DataLoader(Values(), 2, sampler=Growing()),
    "sampler that shuffles to count": lambda: DataLoader(Values(), 2, sampler=ShufflesToCount()),
    "batch sampler": lambda: DataLoader(Values(), batch_sampler=Rotating(range(12), 3, False)),
}


def check_subclass(name, world):
    pl.seed_everything(0, verbose=False)
    expected = by_hand(plain := SUBCLASSES[name](), epochs=4)
    pl.seed_everything(0, verbose=False)
    given = SUBCLASSES[name]()
    assert [epoch for _ in range(2) for epoch in fit(Seeing(), given, world=world, max_epochs=2)] == expected, name
    for part in (lambda each: each, lambda each: each.batch_sampler):
        assert getattr(part(given), "passes", None) == getattr(part(plain), "passes", None), name
    assert given.worker_init_fn is given.multiprocessing_context is None


@pytest.mark.parametrize("name", SUBCLASSES)
def test_a_subclass_gives_a_plain_loops_batches(name):
    check_subclass(name, 1)


@on_ranks(2)
def test_a_subclass_gives_them_on_several_ranks(world):
    for name in (name for name in SUBCLASSES if "stream" not in name):
        check_subclass(name, world)


def check_weights_and_predictions(world):
    class Doubling(DataLoader):
        def __iter__(self):
            return ((2 * inputs, targets) for inputs, targets in super().__iter__())

    trainer(devices=world, accumulate_grad_batches=2).fit(model := Net(), Doubling(dataset(), 4 // world))
    assert_same_weights(model.net, plain_loop(Doubling(dataset(), 8)), 1e-6)

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
            assert batch_indices == prediction

    predicted = trainer(devices=world, callbacks=Writer()).predict(Seeing(), CountsPasses(Values(9), 4))
    assert predicted == [[0, 1, 2, 3], [4, 5, 6, 7], [8]] or dist.get_rank()


def test_a_subclass_weighs_its_batches_and_predicts_in_order():
    check_weights_and_predictions(1)


def check_resume(make, world, step):
    def rest(seed, ckpt_path=None, **arguments):
        pl.seed_everything(seed, verbose=False)
        (run := trainer(devices=world, max_epochs=3, **arguments)).fit(model := make(), ckpt_path=ckpt_path)
        run.save_checkpoint("saved.ckpt")
        return [batch for epoch in model.seen for batch in epoch]

    assert rest(0) == rest(0, max_steps=step) + rest(1, "saved.ckpt")


class WithLoader(Seeing):
    def __init__(self, batches, change=None):
        super().__init__(change and (lambda epoch: change(batches, epoch)))
        self.batches = batches

    def train_dataloader(self):
        return self.batches


def halve(batches, epoch):
    batches.batch_sampler.batch_size //= 2


RESUMED = {
    "counts passes": lambda: WithLoader(CountsPasses(Values(), 2, shuffle=True)),
    "growing sampler": lambda: WithLoader(DataLoader(Values(), sampler=Growing())),
    "halved batch size": lambda: WithLoader(DataLoader(Values(), 8, shuffle=True), halve),
    "batch sampler": lambda: WithLoader(DataLoader(Values(), batch_sampler=Rotating(range(12), 2, False))),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_is_exact(name):
    for step in (8, 12):
        check_resume(RESUMED[name], 1, step)


@on_ranks(2)
def test_weights_predictions_and_resumes_on_several_ranks(world):
    check_weights_and_predictions(world)
    for name in ("counts passes", "growing sampler", "halved batch size"):
        check_resume(RESUMED[name], world, 7)


@on_ranks(2)
def test_a_checkpoint_whose_sampler_was_drawn_ahead(world):
    class Cursor(data.Sampler):
        position = 0

        def __iter__(self):
            self.position = 0
            while self.position < 8:
                self.position += 1
                yield self.position - 1

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    (run := trainer(devices=world, max_steps=1)).fit(Scalar(), DataLoader(Values(), sampler=Cursor()))
    run.save_checkpoint("saved.ckpt")
    checkpoint = torch.load("saved.ckpt")
    for saved in checkpoint["loops"]["ranks"]:  # As a release wrote it that shared out every sampler in advance.
        del saved["position"]["stride"]
        saved["position"]["objects"]["sampler"].update(state_dict={"position": 8}, attributes={"position": 8})
    torch.save(checkpoint, older := f"older_{dist.get_rank()}.ckpt")
    trainer(devices=world).fit(model := Scalar(), DataLoader(Values(), sampler=Cursor()), ckpt_path=older)
    assert model.gradients == [2.5, 4.5, 6.5]


def test_a_fetcher_leaves_open_an_iterator_that_the_loader_keeps():
    class Keeping:
        stream = (torch.tensor(number) for number in count())

        def __iter__(self):
            return self.stream

    assert [int(next(iter(DataFetcher(Keeping())))) for _ in range(2)] == [0, 1]


def test_an_iterator_that_starts_anew_by_itself():
    class Resetting:
        """A stand-in for DALI's iterator with auto_reset."""

        position = 0

        def __len__(self):
            return 3

        def __iter__(self):
            return self

        def __next__(self):
            self.position = (self.position + 1) % 4
            if not self.position:
                raise StopIteration
            return torch.tensor(float(self.position))

    assert fit(model := Validating(), Resetting(), Resetting()) == by_hand(Resetting())
    assert [sorted(model.validated[start : start + 3]) for start in (0, 3, 6)] == [[1, 2, 3]] * 3


def test_a_stop_iteration_from_the_dataset_is_reported():
    labels = iter(range(2))
    with warns_once("raised StopIteration"):
        fit(Seeing(), numbers(range(4), collate_fn=lambda samples: samples[0] + next(labels)), max_epochs=1)


class Draws(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


@on_ranks(2)
def test_ranks_workers_and_epochs_draw_different_numbers_and_a_rerun_the_same(world):
    class Model(Scalar):
        def on_train_batch_start(self, batch, batch_idx):
            self.draws = [*getattr(self, "draws", []), *batch.flatten().tolist()]

    def draws():
        pl.seed_everything(3)
        (run := trainer(devices=dist.get_world_size(), max_epochs=2)).fit(Model(), DataLoader(Draws(), num_workers=2))
        return [value for own in run.strategy.gather_objects(run.model.draws) for value in own]

    first = draws()
    assert len(set(first)) == 8 * 3 and draws() == first


# Changes during a run


def setting(owner, name, *values):
    return lambda batches, epoch: setattr(owner(batches), name, values[epoch])


def in_which_process(samples):
    return torch.stack(samples) + 100 * (data.get_worker_info() is not None)


def weighted():
    return DataLoader(Values(), 2, sampler=data.WeightedRandomSampler(torch.ones(12), 8))


def negated(samples):
    return -torch.stack(samples)


COLLATE = setting(lambda batches: batches, "collate_fn", torch.stack, negated, torch.stack)
CHANGES = {
    "batch size": (lambda: DataLoader(Values(), 4), setting(lambda b: b.batch_sampler, "batch_size", 6, 1, 5)),
    "length": (lambda: DataLoader(Values(), 2, shuffle=True), setting(lambda b: b.dataset, "size", 4, 17, 9)),
    "transform": (lambda: DataLoader(Values(), 4), setting(lambda b: b.dataset, "scale", 1, 2, 3)),
    "collate_fn": (lambda: DataLoader(Values(), 4), COLLATE),
    "collate_fn, with a worker": (lambda: DataLoader(Values(), 4, num_workers=1), COLLATE),
    "collate_fn, stateful": (lambda: StatefulDataLoader(Values(), 4, num_workers=1), COLLATE),
    "num_workers": (
        lambda: DataLoader(Values(), 4, collate_fn=in_which_process, num_workers=1),
        setting(lambda batches: batches, "num_workers", 0, 1, 0),
    ),
    "weights": (weighted, setting(lambda b: b.sampler, "weights", *torch.eye(12)[:3])),
    "num_samples": (weighted, setting(lambda b: b.sampler, "num_samples", 4, 11, 6)),
    "sampler": (
        lambda: DataLoader(Values(), 2),
        setting(lambda b: b.batch_sampler, "sampler", range(4), range(3, 12), [5, 1, 2]),
    ),
}


def check_change(name, world):
    make, change = CHANGES[name]
    torch.manual_seed(0)
    plain = make()
    expected = by_hand(plain, lambda epoch: change(plain, epoch))
    torch.manual_seed(0)
    model = Seeing(lambda epoch: change(model.trainer.train_dataloader, epoch))
    assert fit(model, make(), world=world) == expected, name
    assert model.lengths == [-(-len(epoch) // world) for epoch in expected], name
    assert model.last == [length - 1 for length in model.lengths] or world > 1


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_epochs_takes_effect(name):
    check_change(name, 1)


@on_ranks(2)
def test_it_takes_effect_on_several_ranks(world):
    for name in ("batch size", "length", "collate_fn", "num_workers", "weights", "num_samples", "sampler"):
        check_change(name, world)


def check_batch_size_within_an_epoch(world, kind):
    def program():
        batches = DataLoader(Values(24), batch_sampler=kind(range(24), 4, False))

        def after_step(epoch, index):
            batches.batch_sampler.batch_size = 2 if epoch < 2 else 6

        return batches, after_step

    batches, after_step = program()
    expected = by_hand(batches, None, lambda epoch, index: (index + 1) % world or after_step(epoch, index))
    batches, after_step = program()
    return fit(Seeing(after_step=after_step), batches, world=world) == expected


def test_a_batch_size_that_changes_within_an_epoch():
    assert check_batch_size_within_an_epoch(1, BatchSampler)


@on_ranks(2)
def test_within_an_epoch_on_several_ranks(world):
    assert check_batch_size_within_an_epoch(world, type("Own", (BatchSampler,), {}))
    with warns_once("changed within an epoch", world):
        check_batch_size_within_an_epoch(world, BatchSampler)
    for size in (1, 6):
        own = DataLoader(values := Values(24), 2, sampler=DistributedSampler(values))
        model = Seeing(after_step=lambda *_: setattr(own.batch_sampler, "batch_size", size))  # noqa: B023
        for epoch in fit(model, own, world=world):
            assert sorted(value for batch in epoch for value in batch) == list(range(24))


def test_changes_to_validation_loaders_and_to_combined_and_unshuffled_ones():
    def at_start(epoch):
        model.trainer.val_dataloaders[0].dataset.size = 2 + 2 * epoch

    fit(model := Validating(at_start), numbers([1]), [DataLoader(Values(), 2)], max_epochs=2)
    assert model.validated == [[0, 1], [0, 1], [2, 3]]

    model = WithLoader(DataLoader(Values(4), 8, shuffle=True), halve)
    assert fit(model, max_epochs=2, overfit_batches=1.0) == [[[0, 1, 2, 3]], [[0, 1], [2, 3]]]

    class Combining(Seeing):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"] + batch["b"], batch_idx)

    model = Combining(lambda epoch: model.trainer.train_dataloader.update(b=numbers([10] * (epoch + 1))))
    assert fit(model, {"a": numbers([1]), "b": numbers([0])}, max_epochs=2) == [[[11]], [[11], [11]]]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_change_that_persistent_workers_cannot_see_is_reported(is_shared):
    (values := Values(2)).scale = torch.ones(()).share_memory_() if is_shared else 1

    def at_start(epoch):
        values.scale += 1

    with warns_once(None if is_shared else "dataset.scale of the train loader has changed"):
        seen = fit(Seeing(at_start), DataLoader(values, 2, num_workers=1, persistent_workers=True))
    assert [epoch[0][1] for epoch in seen] == ([2, 3, 4] if is_shared else [2, 2, 2])


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize(("name", "value"), [("loader", numbers([7])), ("values", [torch.ones(())]), ("batch_size", 3)])
def test_replacing_what_a_data_module_made_its_loader_from(name, value, reloads):
    class Data(pl.DataModule):
        def __init__(self):
            super().__init__()
            self.values, self.batch_size = Values(4), 2
            self.loader = numbers([1]) if name == "loader" else None

        def train_dataloader(self):
            return self.loader or DataLoader(self.values, self.batch_size)

    model = Seeing(after_step=lambda *_: setattr(model.trainer.datamodule, name, value))
    with warns_once(None if reloads else f"Data.{name} was replaced"):
        seen = fit(model, Data(), reload_dataloaders_every_n_epochs=reloads)
    assert (seen[1] != seen[0]) == bool(reloads)


def test_a_data_modules_batch_size_may_change_with_its_loaders():
    class Data(pl.DataModule):
        def train_dataloader(self):
            self.batch_size = 4
            return DataLoader(Values(4), self.batch_size)

    def at_start(epoch):
        model.trainer.datamodule.batch_size = model.trainer.train_dataloader.batch_sampler.batch_size = 4 >> epoch

    model = Seeing(at_start)
    assert list(map(len, fit(model, Data()))) == [1, 2, 4]


def test_a_validation_loader_that_is_replaced_in_its_list():
    model = Validating(lambda epoch: model.trainer.val_dataloaders.__setitem__(0, numbers([epoch])))
    fit(model, numbers([1]), [numbers([9])])
    assert model.validated == [[0], [1], [2]]


# Data that is already shared out


class Indices(data.Sampler):
    def __init__(self, draw, length=None):
        self.draw, self.length = draw, length

    def __iter__(self):
        return iter(self.draw())

    def __len__(self):
        return self.length


class Augmented(data.Dataset):
    def __init__(self, values):
        self.read, self.generator = values.__getitem__, np.random.default_rng()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.read(index) + torch.rand(()) + self.generator.random()


def sampled(sampler, size=64):
    return DataLoader(Values(size), 4, sampler=sampler)


@on_ranks(2)
def test_data_that_is_already_shared_out_is_reported(world):
    class Skipping(DataLoader):
        def __iter__(self):
            return islice(super().__iter__(), rank, None, 2)

    rank = dist.get_rank()
    share, values = range(rank, 64, 2), torch.arange(64.0)
    for batches in (
        sampled(share),
        sampled(data.SubsetRandomSampler(share)),
        sampled(data.SubsetRandomSampler(share), size=1000),
        sampled(Indices(lambda: torch.randperm(64)[rank::2], 32)),
        sampled(Indices(lambda: torch.randint(64, (64,))[rank::2].tolist(), 32)),
        sampled(Indices(lambda: (index for _ in count() for index in random.sample(share, 32)))),
        sampled(data.WeightedRandomSampler(torch.arange(64) % 2 == rank, 64)),
        DataLoader(values, batch_sampler=list(BatchSampler(range(64), 4, False))[rank::2]),
        DataLoader(Subset(values, share), 4, shuffle=True),
        DataLoader(values[rank::2], 4, shuffle=True),
        DataLoader(Augmented(values[rank::2]), 4),
        DataLoader(Augmented(values[rank::2]), 4, num_workers=1),
        Skipping(values, 4, shuffle=True),
    ):
        with warns_once("use_distributed_sampler=False", world):
            fit(Seeing(), batches, world=world, max_epochs=1, limit_train_batches=8)


@on_ranks(2)
def test_ranks_that_are_only_seeded_differently_get_no_warning(world):
    seed, values = 5 + dist.get_rank(), torch.arange(64.0)
    pl.seed_everything(seed, verbose=False)
    generator, own = torch.Generator().manual_seed(seed), random.Random(seed)
    for batches in (
        DataLoader(values, 4, shuffle=True, generator=generator),
        sampled(data.RandomSampler(values, num_samples=32)),
        sampled(data.WeightedRandomSampler(values, 32)),
        sampled(data.WeightedRandomSampler(values, 32, replacement=False, generator=generator)),
        sampled(data.SubsetRandomSampler(range(32))),
        sampled(data.SubsetRandomSampler(own.sample(range(64), 51))),
        DataLoader(values, 4, sampler=Indices(lambda: own.sample(range(64), 32), 32), num_workers=1),
        sampled(Indices(lambda: np.random.permutation(64)[:32], 32)),
        sampled(Indices(lambda: np.random.default_rng(seed).permutation(64), 64)),
        DataLoader(Augmented(values), 4),
        DataLoader(Augmented(values), 4, num_workers=1),
        CountsPasses(Augmented(values), 4, shuffle=True),
    ):
        assert len(fit(Seeing(), batches, world=world, max_epochs=1)[0]) == len(batches)


@on_ranks(2)
def test_combined_loaders_of_which_one_is_shared_out(world):
    class Model(Seeing):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0], batch_idx)

    for sampler, text in (
        (DistributedSampler(range(64)), "to all of them"),
        (range(dist.get_rank(), 64, 2), "already"),
    ):
        with warns_once(text, world):
            fit(Model(), [sampled(sampler), sampled(None)], world=world, max_epochs=1)


# Even batches


@on_ranks(2)
def test_drop_last_gives_every_rank_a_full_batch_in_every_step(world):
    class Model(Validating):
        def validation_step(self, batch, batch_idx):
            assert self.all_gather(batch).shape == (2, 4)
            super().validation_step(batch, batch_idx)

    values, own = Values(23), Stream(torch.arange(13.0 + 4 * dist.get_rank()) + dist.get_rank())
    for make, rounds in (
        (lambda: DataLoader(values, 4, shuffle=True, drop_last=True), 2),
        (lambda: DataLoader(values, batch_sampler=BatchSampler(Indices(lambda: range(23)), 4, True)), 2),
        (lambda: DataLoader(values, 4, sampler=DistributedSampler(values), drop_last=True), 3),
        (lambda: CountsPasses(values, 4, drop_last=True), 2),
        (lambda: DataLoader(own, 4, drop_last=True), 3),
    ):
        for limit, validated in ((1.0, rounds), (3, 1) if rounds == 2 else (1, 1)):
            fit(model := Model(), make(), make(), world=world, max_epochs=1, limit_val_batches=limit)
            assert [len(batch) for batch in model.seen[0]] == [4] * rounds
            assert [len(batch) for batch in model.validated] == [4] * validated


# set_epoch


class Told(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(8, generator=torch.Generator().manual_seed(self.epoch)).float())


class ToldThroughMemory(Told):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    epoch = property(lambda self: self.shared.value, lambda self, epoch: setattr(self.shared, "value", epoch))


class ToldValues(Values):
    def set_epoch(self, epoch):
        self.scale = epoch + 1


UNTOLD = {
    "stream": (Told, lambda told: DataLoader(told, 4)),
    "persistent worker": (ToldThroughMemory, lambda told: DataLoader(told, 4, num_workers=1, persistent_workers=True)),
    "wrapped": (Told, lambda told: DataLoader(data.ChainDataset([told]), 4)),
    "iterable": (Told, lambda told: told),
    "indexed": (ToldValues, lambda told: DataLoader(Subset(told, range(8)), 4, shuffle=True)),
}


@pytest.mark.parametrize("name", UNTOLD)
def test_set_epoch_that_nobody_calls_gets_one_warning(name):
    kind, make = UNTOLD[name]
    with warns_once(f"{kind.__name__} has a set_epoch"):
        fit(Seeing(), make(kind()), max_epochs=4 if name == "stream" else 2)


@pytest.mark.parametrize("name", UNTOLD)
def test_a_program_that_calls_it_keeps_its_numbers(name):
    kind, make = UNTOLD[name]
    for number in (lambda epoch: 7, lambda epoch: epoch // 2):
        plain, told = kind(), kind()
        torch.manual_seed(0)
        expected = by_hand(make(plain), lambda epoch: plain.set_epoch(number(epoch)))  # noqa: B023
        torch.manual_seed(0)
        assert fit(Seeing(lambda epoch: told.set_epoch(number(epoch))), make(told)) == expected  # noqa: B023


def test_other_ways_to_call_it_get_no_warning(forked_workers):
    class Wrapper(data.IterableDataset):
        def __init__(self):
            self.inner, self.epochs = Told(), count()

        def __iter__(self):
            self.inner.set_epoch(next(self.epochs))
            return iter(self.inner)

    told = Told()
    for model, batches in (
        (Seeing(after_step=lambda epoch, index: index and told.set_epoch(epoch + 1)), DataLoader(told, 4)),
        (Seeing(), DataLoader(Wrapper(), 4, num_workers=1, persistent_workers=True)),
    ):
        assert len(set(map(str, fit(model, batches)))) == 3


def test_a_stream_that_a_reload_hands_out_again():
    with warns_once("Told has a set_epoch"):
        fit(WithLoader(DataLoader(Told(), 4)), reload_dataloaders_every_n_epochs=1)
