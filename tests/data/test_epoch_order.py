"""Ranks find their own batches without being sent the others', and still get those of one process."""

import pickle
import random
from itertools import chain, islice, product

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

import torchere as pl
from torchere.data.epoch_order import EpochOrder, can_draw_at_once
from torchere.strategies import SingleDeviceStrategy

from jobs import on_ranks
from reference import Scalar, trainer

SAMPLES = 23


def seeded():
    return torch.Generator().manual_seed(5)


AT_ONCE = {
    "sequential": lambda n: data.SequentialSampler(range(n)),
    "shuffled": lambda n: data.RandomSampler(range(n)),
    "shuffled by its own generator": lambda n: data.RandomSampler(range(n), generator=seeded()),
    "subset": lambda n: data.SubsetRandomSampler(np.arange(n)[::-1]),
    "weighted": lambda n: data.WeightedRandomSampler(torch.arange(1.0, n + 1), n, generator=seeded()),
    "list": lambda n: list(range(n))[::-1],
}


class Reversing(data.Sampler):
    def __init__(self, samples):
        self.order = list(range(samples))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.order.reverse()
        return iter(self.order)


class DrawsAsItGoes(Reversing):
    """Each rank's random stream soon gives it other indices."""

    def __iter__(self):
        return (random.randrange(len(self)) for _ in self.order)


WALKED = {
    "with replacement": lambda n: data.RandomSampler(range(n), replacement=True),
    "subset of a tensor": lambda n: data.SubsetRandomSampler(torch.arange(n)),
    "the user's": Reversing,
    "drawing as it goes": DrawsAsItGoes,
}


def test_the_batches_and_the_random_state_are_the_samplers_own():
    alone = SingleDeviceStrategy()
    for make, size, drop_last, offset, limit in product(AT_ONCE.values(), (1, 4), (False, True), (0, 2), (None, 3, 5)):
        outcomes = []
        for is_ours in (True, False):
            torch.manual_seed(0)
            batcher, batches = BatchSampler(make(SAMPLES), size, drop_last), []
            for _ in range(2):
                if is_ours:
                    assert can_draw_at_once(batcher)
                    order = EpochOrder(batcher, offset, limit, alone)
                    assert order.draw()
                    while len(taken := order.take(2)) == 2:
                        batches += taken
                    batches += taken
                else:
                    batches += islice(batcher, offset, limit)
            outcomes.append((batches, torch.rand(()).item()))
        assert outcomes[0] == outcomes[1]


def test_a_sampler_that_shuffles_in_another_way_is_walked(monkeypatch):
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda self: iter(torch.randperm(len(self)).tolist()))
    assert not can_draw_at_once(BatchSampler(data.RandomSampler(range(9)), 2, False))


class Noting(Scalar):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, self.global_rank, batch.tolist()))
        return self.weight * 0


def batches_of_all_ranks(loader, strategy="ddp"):
    fitting = trainer(strategy=strategy, devices=dist.get_world_size(), max_epochs=2)
    fitting.fit(model := Noting(), loader)
    return [batch for *_, batch in sorted(chain(*fitting.strategy.gather_objects(model.seen)))]


class Counting(pl.strategies.DDPStrategy):
    """Counts the bytes of the objects that are sent while the epochs run."""

    sent = 0

    def broadcast(self, obj, src=0):
        return self._counted(super().broadcast(obj, src))

    def gather_objects(self, obj, purpose="gather_objects"):
        return self._counted(super().gather_objects(obj, purpose))

    def _counted(self, received):
        self.sent += len(pickle.dumps(received))
        return received


@on_ranks(2, each=[*AT_ONCE, *WALKED])
def test_ranks_get_the_batches_of_one_process_and_are_sent_no_indices(world, name):
    sent = []
    for batch_size in (300, 3000):
        samples = 7 * batch_size - 1
        plain, given = (DataLoader(range(samples), batch_size, sampler=(AT_ONCE | WALKED)[name](samples)) for _ in "12")
        pl.seed_everything(0, verbose=False)
        expected = [batch.tolist() for _ in range(2) for batch in plain]
        pl.seed_everything(0, verbose=False)
        strategy = Counting()
        assert batches_of_all_ranks(given, strategy) == expected
        sent.append(strategy.sent - len(pickle.dumps(expected)))  # Less the test's own gathering.
    assert (sent[1] < sent[0] + 5000) == (name != "drawing as it goes")


@on_ranks(2)
def test_rank_zeros_order_counts_where_the_ranks_draw_others(world):
    def weighted(rank):
        weights = torch.arange(1.0, SAMPLES + 1) ** (1 + rank)
        return DataLoader(range(SAMPLES), 2, sampler=data.WeightedRandomSampler(weights, SAMPLES))

    torch.manual_seed(0)
    expected = [batch.tolist() for _ in range(2) for batch in weighted(0)]
    torch.manual_seed(0)
    assert batches_of_all_ranks(weighted(dist.get_rank())) == expected
