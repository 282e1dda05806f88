"""A loader with workers resumes exactly: by index where that is known to be exact, and else by loading again."""

import ctypes
import multiprocessing
import pickle
import random
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

import torchere as pl
from torchere.data import CombinedLoader
from torchere.data.batch_checksum import sampled_checksum
from torchere.data.change_watch import watch_everything, watch_nearby
from torchere.data.worker_reports import Reporter

from jobs import on_ranks
from reference import Net, assert_same_weights, dataset, plain_loop, trainer

pytestmark = pytest.mark.usefixtures("forked_workers")  # They count their samples in LOADED.

BATCHES = 20
LOADED = multiprocessing.Value("i", 0)
LIBC = ctypes.CDLL(None)


class Shifted(Dataset):
    """Adds ``noise(self, index)`` to each sample."""

    def __init__(self, noise, samples=2 * BATCHES, **attributes):
        self.rows, self.noise = dataset(samples), noise
        vars(self).update(attributes)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with LOADED.get_lock():
            LOADED.value += 1
        inputs, targets = self.rows[index]
        return inputs + self.noise(self, index), targets


def batches(noise, attributes=None, kind=DataLoader, samples=2 * BATCHES, **arguments):
    arguments = {"batch_size": 2, "shuffle": True, "num_workers": 2} | arguments
    return kind(Shifted(noise, samples, **attributes or {}), **arguments)


def global_noise(data, index):
    return torch.rand(()).item() + random.gauss(0, 1) + np.random.randn() + get_worker_info().id


def own_noise(data, index):
    return data.generator.random()


def make_generator(worker):
    get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)


class Collate:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        inputs, targets = default_collate(samples)
        return inputs + torch.rand(4, generator=self.generator), targets


def fit(loader, seed=0, path=None, model=Net, save_every=None, **arguments):
    """With ``save_every``, it writes saved/step=N.ckpt."""
    pl.seed_everything(seed, verbose=False)
    if save_every:
        saver = pl.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=save_every, save_top_k=-1)
        arguments |= {"callbacks": saver, "enable_checkpointing": True}
    LOADED.value = 0
    (run := trainer(**arguments)).fit(model(dropout=0.5), loader, ckpt_path=path)
    return run


def samples_loaded_by_exact_resume(make_loader, step=15, **arguments):
    unbroken = fit(make_loader(), save_every=step, **arguments)
    assert_same_weights(fit(make_loader(), 1, f"saved/step={step}.ckpt", **arguments).model, unbroken.model)
    return LOADED.value


def test_an_unbroken_run_matches_a_plain_loop():
    run = fit(batches(global_noise), max_epochs=2)
    pl.seed_everything(0, verbose=False)
    assert_same_weights(run.model.net, plain_loop(batches(global_noise), epochs=2, dropout=0.5))


SKIPPED = {
    "global generators": lambda: batches(global_noise),
    "generator of the dataset": lambda: batches(own_noise, {"generator": random.Random(0)}),
    "generator from worker_init_fn": lambda: batches(own_noise, worker_init_fn=make_generator),
    "generator of collate_fn": lambda: batches(global_noise, collate_fn=Collate()),
    "generator of the loader": lambda: batches(global_noise, generator=torch.Generator().manual_seed(0)),
    "no batch size": lambda: batches(global_noise, samples=BATCHES, batch_size=None),
    "paths": lambda: batches(lambda data, i: len(str(data.files[i])), {"files": [Path(str(i)) for i in range(40)]}),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_batches_that_are_done_are_skipped(name, capsys):
    left, checked = 5, 5
    assert samples_loaded_by_exact_resume(SKIPPED[name]) == (left + checked) * (SKIPPED[name]().batch_size or 1)
    assert "again" not in capsys.readouterr().err


def test_a_combined_loader_skips_too():
    class Model(Net):
        def loss(self, batch):
            return sum(map(super().loss, batch))

    def combined():
        return CombinedLoader([batches(global_noise, num_workers=1) for _ in range(2)])

    assert samples_loaded_by_exact_resume(combined, model=Model) == 10 * 4


def test_every_batch_goes_to_the_worker_that_had_it():
    unbroken = fit(batches(global_noise, num_workers=3), save_every=2)
    for step, first_loaded in {2: 0, 14: 9, 16: 12}.items():
        resumed = fit(batches(global_noise, num_workers=3), 1, f"saved/step={step}.ckpt")
        assert_same_weights(resumed.model, unbroken.model)
        assert LOADED.value == 2 * (BATCHES - first_loaded)


@pytest.mark.parametrize("arguments", [{"prefetch_batches": 3}, {"accumulate_grad_batches": 3}], ids=str)
def test_with_a_loading_thread_or_accumulation(arguments):
    step = 15 // arguments.get("accumulate_grad_batches", 1)
    assert samples_loaded_by_exact_resume(SKIPPED["global generators"], step, **arguments) == 2 * 10


@pytest.mark.cuda
def test_with_pinned_memory_and_a_batch_copied_ahead():
    loaded = samples_loaded_by_exact_resume(
        lambda: batches(global_noise, pin_memory=True), accelerator="cuda", devices=1
    )
    assert loaded == 2 * 10


@pytest.mark.parametrize("epoch", [0, 1])
def test_persistent_workers_go_on_into_later_epochs(epoch, capsys):
    def persistent():
        return batches(global_noise, persistent_workers=True)

    loaded = samples_loaded_by_exact_resume(persistent, epoch * BATCHES + 15, max_epochs=epoch + 2)
    assert loaded <= 2 * (10 + BATCHES + 5 * epoch)  # Workers that a later epoch finds running have loaded five.
    assert "again" not in capsys.readouterr().err and not multiprocessing.active_children()


def test_a_checkpoint_from_just_after_a_resume_skips_too():
    unbroken = fit(batches(global_noise), save_every=14)
    fit(batches(global_noise), 1, "saved/step=14.ckpt", max_steps=15).save_checkpoint("again.ckpt")
    assert torch.load("again.ckpt", weights_only=True)["loops"]["ranks"][0]["position"]["worker_states"]["first"] == 10
    assert_same_weights(fit(batches(global_noise), 2, "again.ckpt").model, unbroken.model)
    assert LOADED.value == 2 * 10


def counting(data, index):
    data.calls += 1
    return data.calls / 100


def counting_rarely(data, index):
    """The batches that a resume checks show no sign of it."""
    data.seen["first"] |= index == 0
    return float(index >= 36 and data.seen["first"])


def making_a_generator_late(data, index):
    data.generator = data.generator or np.random.default_rng(get_worker_info().seed)
    return data.generator.random()


def counting_in_the_module(data, index):
    """It has an effect only after the batches that a resume checks."""
    global calls
    calls += 1
    return float(calls > 17)


calls = 0


def drawing_in_c(data, index):
    return LIBC.rand() / 2**31 + random.random()


def seed_c(worker):
    LIBC.srand(get_worker_info().seed % 2**31)


def failing_out_of_turn(data, index):
    assert LIBC.rand() == data.expected[index]
    return 0.0


def expecting_its_turn():
    LIBC.srand(1)
    attributes = {"expected": [LIBC.rand() for _ in range(2 * BATCHES)]}
    return batches(
        failing_out_of_turn, attributes, shuffle=False, num_workers=1, worker_init_fn=lambda _: LIBC.srand(1)
    )


class ShufflesAtOnce:
    """It draws before the loader draws its workers' seed, and has another order each time that it is begun."""

    def __iter__(self):
        return iter(torch.randperm(2 * BATCHES).tolist())


class OwnIteration(DataLoader):
    def __iter__(self):
        return ((2 * inputs, targets) for inputs, targets in super().__iter__())


LOADED_AGAIN = {
    "counter": lambda: batches(counting, {"calls": 0}),
    "rare change": lambda: batches(counting_rarely, {"seen": {"first": False}}, shuffle=False),
    "generator made on first use": lambda: batches(making_a_generator_late, {"generator": None}),
    "variable of a module": lambda: batches(counting_in_the_module),
    "generator in C": lambda: batches(drawing_in_c, worker_init_fn=seed_c),
    "in C, own sampler": lambda: batches(drawing_in_c, worker_init_fn=seed_c, shuffle=False, sampler=ShufflesAtOnce()),
    "in C, persistent": lambda: batches(drawing_in_c, worker_init_fn=seed_c, persistent_workers=True),
    "in C, seeded loader": lambda: batches(drawing_in_c, worker_init_fn=seed_c, generator=torch.Generator()),
    "error in the wrong state": expecting_its_turn,
    "subclass that iterates": lambda: batches(global_noise, kind=OwnIteration),
}


@pytest.mark.parametrize("name", LOADED_AGAIN)
def test_other_state_is_reached_by_loading_again(name, capsys):
    assert samples_loaded_by_exact_resume(LOADED_AGAIN[name]) >= 2 * BATCHES
    assert "first 15 batches again" in capsys.readouterr().err


def test_another_number_of_workers_or_an_older_checkpoint_loads_again(capsys):
    unbroken = fit(batches(lambda data, index: 0.0), save_every=15)
    checkpoint = torch.load("saved/step=15.ckpt")
    del checkpoint["loops"]["ranks"][0]["position"]["worker_states"]
    torch.save(checkpoint, "older.ckpt")
    for path, workers in (("saved/step=15.ckpt", 1), ("older.ckpt", 2)):
        assert_same_weights(fit(batches(lambda data, index: 0.0, num_workers=workers), 1, path).model, unbroken.model)
        assert LOADED.value == 2 * BATCHES
        assert ("saved with num_workers=2" in capsys.readouterr().err) == (workers == 1)


@on_ranks(2)
def test_ranks_skip_together_or_load_again_together(world):
    def in_c_on_rank_1():
        noise = drawing_in_c if torch.distributed.get_rank() else global_noise
        return batches(noise, samples=78, worker_init_fn=seed_c)

    own = BATCHES - torch.distributed.get_rank()  # The last round is uneven.
    assert samples_loaded_by_exact_resume(lambda: batches(global_noise, samples=78), devices=world) == 2 * (own - 10)
    assert samples_loaded_by_exact_resume(in_c_on_rank_1, 14, devices=world) > 2 * own


def test_a_spawned_worker_is_not_sent_the_trainer():
    reporter = Reporter(print, default_collate, (lambda: "cannot be pickled",), {})
    collate = pickle.loads(pickle.dumps(reporter.collate))
    assert collate([1, 2])[0].tolist() == [1, 2]


# What counts as a change, and as the same batch


class Slots:
    __slots__ = ("value",)


def counter_in_a_closure():
    total = 0

    def add():
        nonlocal total
        total += 1

    return add


CHANGES = {
    "attribute": (lambda: SimpleNamespace(value=0), lambda part: setattr(part, "value", 1)),
    "slot": (Slots, lambda part: setattr(part, "value", 1)),
    "closure": (counter_in_a_closure, lambda part: part()),
    "nested list": (lambda: {"lists": ([0],)}, lambda part: part["lists"][0].append(1)),
    "set": (set, lambda part: part.add(1)),
    "tensor": (lambda: torch.zeros(2), lambda part: part.add_(1)),
    "array": (lambda: np.zeros((2, 2)).T, lambda part: part.fill(1)),
}
FAR_CHANGES = {
    "large cache": (lambda: [None] * 1000, lambda part: part.__setitem__(500, 1)),
    "one sample": (lambda: [{"visits": 0} for _ in range(1000)], lambda part: part[500].update(visits=1)),
    "large array": (lambda: np.zeros(10**5), lambda part: part.__setitem__(77, 1)),
    "class variable": (lambda: type("Counted", (), {"calls": 0})(), lambda part: setattr(type(part), "calls", 1)),
}


@pytest.mark.parametrize("name", CHANGES | FAR_CHANGES)
def test_a_change_is_noticed(name):
    make, change = (CHANGES | FAR_CHANGES)[name]
    roots = {"dataset": SimpleNamespace(part=make())}
    watches = [watch_everything(roots, ()), *([watch_nearby(roots, ())] if name in CHANGES else [])]
    assert not any(watch.has_changed() for watch in watches)
    change(roots["dataset"].part)
    assert all(watch.has_changed() for watch in watches)


def test_an_iterator_counts_as_changed():
    assert watch_nearby({"dataset": SimpleNamespace(numbers=count())}, ()).has_changed()


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.full((100, 1000), x),
        lambda x: {"a": [torch.full((3,), x, dtype=torch.bfloat16)]},
        lambda x: torch.full((3,), x).to_sparse(),
        lambda x: SimpleNamespace(text=str(x), nothing=None),
        lambda x: np.array([[x], "a"], dtype=object),
    ],
)
def test_a_checksum_tells_batches_apart(make):
    assert sampled_checksum(make(1.0)) == sampled_checksum(make(1.0)) != sampled_checksum(make(2.0))


def test_a_batch_that_cannot_be_read_has_no_checksum():
    assert sampled_checksum([torch.zeros(1), object()]) is None
