"""The sharding of a sampler alone, with stand-ins for the ranks: up to 1,024 real processes would not fit."""

import random

from torch.utils.data import BatchSampler

from torchere.data.sampler_sharding import ShardedBatchSampler


class Rank:
    """A stand-in. Rank 0 goes first and records its broadcasts, and the others hear them in order."""

    def __init__(self, rank, world_size, said):
        self.data_parallel_rank, self.data_parallel_size, self._said, self._heard = rank, world_size, said, iter(said)

    def broadcast(self, obj, src=0):
        if self.data_parallel_rank == 0:
            self._said.append(obj)
        return next(self._heard)


def rounds_of(sampler):
    """Each round's batch or None, and how many ranks the sampler says have one."""
    batches, rounds = iter(sampler), []
    while True:
        batch, served = next(batches, None), sampler.ranks_served(len(rounds))
        if not served:
            return rounds
        rounds.append((batch, served))


def test_each_round_is_one_global_batch():
    choose = random.Random(0)
    for trial in range(150):
        world_size = 1024 if trial < 3 else round(2 ** choose.uniform(1, 10))
        size = choose.randint(1, 9)
        samples = choose.choice([0, 1, world_size * size, choose.randint(1, 6 * world_size * size)])
        order, said, stride = choose.sample(range(samples), samples), [], choose.randint(1, 3)
        sampler = BatchSampler(order, size, drop_last=False)
        of_ranks = [
            rounds_of(ShardedBatchSampler(sampler, Rank(rank, world_size, said), stride)) for rank in range(world_size)
        ]

        joined = []
        for in_round in zip(*of_ranks, strict=True):
            batches = [batch for batch, _ in in_round if batch is not None]
            assert {served for _, served in in_round} == {len(batches)}
            joined.append([index for batch in batches for index in batch])
        assert joined == list(BatchSampler(order, size * world_size, drop_last=False))
