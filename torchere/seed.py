"""Seeding, saving and restoring the global generators of torch, numpy and ``random``."""

import os
import random
import sys
from array import array
from typing import Any

import numpy
import torch

from torchere.errors import ConfigurationError
from torchere.rank_zero import rank_zero_only

_SEEDS = range(2**32)  # What numpy accepts.


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, numpy and ``random``, and return the seed.

    Without ``seed`` it is ``PL_GLOBAL_SEED`` from the environment, or else 0. With ``workers``, loader
    workers draw different numbers on each rank even where the loader's batches are not shared out.
    """
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
    if seed not in _SEEDS:
        raise ConfigurationError(f"seed_everything({seed}): choose a seed from 0 to {_SEEDS[-1]}.")
    os.environ["PL_GLOBAL_SEED"] = str(seed)
    os.environ["PL_SEED_WORKERS"] = str(int(workers))
    _seed_generators(seed)
    if verbose and rank_zero_only.rank == 0:
        print(f"Seed: {seed}", file=sys.stderr)
    return seed


def workers_are_seeded() -> bool:
    """Whether the program called ``seed_everything(workers=True)``."""
    return os.environ.get("PL_SEED_WORKERS") == "1"


def branch_off(rank: int) -> None:
    """Move to a random stream that depends on the current one and on ``rank``.

    ``torch.initial_seed()`` goes on telling how the program was seeded.
    """
    seeded = torch.get_rng_state()
    reseed_for(rank)
    _take_seed_of(seeded)


def reseed_devices() -> None:
    """Give the devices a new seed, without starting their driver. The host's generator goes on as it would have.

    Ranks that this process starts seed their devices with ``torch.initial_seed()``. After they have used that seed, the
    next ranks need another, or they would draw the same numbers again.
    """
    state = torch.get_rng_state()
    torch.manual_seed((torch.initial_seed() + 1 + int(torch.randint(len(_SEEDS) - 1, ()))) % len(_SEEDS))
    seeded = torch.get_rng_state()
    torch.set_rng_state(state)
    _take_seed_of(seeded)


def _take_seed_of(state: torch.Tensor) -> None:
    """A state begins with its seed, which ``torch.initial_seed()`` reports and no draw depends on."""
    torch.set_rng_state(torch.cat([state[:8], torch.get_rng_state()[8:]]))


def reseed_for(rank: int) -> None:
    """The same with a new ``torch.initial_seed()``, from which a ``worker_init_fn`` may seed other generators."""
    _seed_generators((int(torch.randint(len(_SEEDS), ())) + rank) % len(_SEEDS))


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    numpy.random.seed(seed)


def host_random_state() -> dict[str, Any]:
    """The state of the three generators, as tensors and plain values that a checkpoint can hold."""
    version, words, gauss = random.getstate()
    packed = torch.frombuffer(array("q", words), dtype=torch.int64)  # torch.tensor would be slow, for every epoch.
    name, keys, *rest = numpy.random.get_state(legacy=True)
    return {
        "torch": torch.get_rng_state(),
        "python": (version, packed, gauss),
        "numpy": (name, torch.from_numpy(numpy.asarray(keys, "int64")), *rest),
    }


def set_host_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, keys, *rest = state["numpy"]
    numpy.random.set_state((name, keys.numpy().astype("uint32"), *rest))
