"""Noticing that each rank has a dataset of its own, such as a slice or a list of files, of the same length."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchere.batches.nesting import leaves
from torchere.data.batch_checksum import checksum_of_held_data, sampled_checksum
from torchere.data.combinations import loaders_in
from torchere.data.cross_checks import warn_if_subsets_differ
from torchere.data.loader_parts import LoaderParts
from torchere.data.loaders import length_of
from torchere.data.random_states import RandomStates, States
from torchere.data.ranks import Ranks, gather_unless_alike
from torchere.data.variants import with_worker_settings
from torchere.errors import warn

_SAMPLES = 4

Fields = dict[str, list[int | None]]
"""For each field of a sample that came out the same when it was loaded again, its checksum in each probed sample."""


def warn_if_datasets_differ(loader: DataLoader[Any], parts: LoaderParts, name: str, ranks: Ranks) -> None:
    """Datasets that hold the same count as the same. Of others, all ranks load a few samples and compare them."""
    for dataset in (each.dataset for each in loaders_in(loader)):
        if warn_if_subsets_differ(dataset, name, ranks):
            return
        held = set(gather_unless_alike(checksum_of_held_data(dataset), ranks, "comparing datasets"))
        if len(held) == 1 and None not in held:
            continue
        random = parts.all_states
        mine = _probe_where_it_is_loaded(loader, partial(_probe, dataset, random, ranks.broadcast(random.now())))
        first, *others = gather_unless_alike(mine, ranks, "comparing samples")
        if any(_differ(first, other) for other in others):
            if ranks.is_global_zero:
                warn(
                    f"The {name}'s dataset gives each rank other samples for the same indices. Its batches are "
                    f"shared out, so each rank reads only 1/{ranks.data_parallel_size} of what it holds. If each rank "
                    "has a share of its own, pass Trainer(use_distributed_sampler=False). If the data is made or "
                    "split at random, call seed_everything() before that."
                )
            return


def _probe_where_it_is_loaded(loader: DataLoader[Any], probe: Any) -> Fields:
    """In a worker, if the loader has workers: a file that the dataset opened here would be shared by them all."""
    with suppress(Exception):  # It may take other keys than integers. A real fault shows when the loader runs.
        if not loader.num_workers:
            return probe(())  # type: ignore[no-any-return]
        settings = {name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context", "timeout")}
        one_empty_batch = DataLoader(
            loader.dataset, batch_sampler=[[]], num_workers=1, collate_fn=probe, generator=torch.Generator(), **settings
        )
        (fields,) = with_worker_settings(one_empty_batch, 0, None)
        return fields  # type: ignore[no-any-return]
    return {}


def _probe(dataset: Any, random: RandomStates, states: States, _: Any) -> Fields:
    """All ranks draw from the same ``states``, so random augmentation makes no difference between them."""
    length = length_of(dataset) or 0
    indices = range(0, length, max(1, length // _SAMPLES))[:_SAMPLES]
    loads = []
    for _ in range(2):
        with random.borrowed(states):
            loads.append([{path: sampled_checksum(leaf) for path, leaf in leaves(dataset[i])} for i in indices])
    once, again = ({path: [sample.get(path) for sample in load] for path in load[0]} for load in loads)
    return {path: checksums for path, checksums in once.items() if checksums == again.get(path)}


def _differ(mine: Fields, theirs: Fields) -> bool:
    """In half of the samples or more. One alone may be augmentation by a generator that could not be found."""
    pairs = (list(zip(mine[path], theirs[path], strict=True)) for path in mine.keys() & theirs.keys())
    return any(2 * sum(one != other for one, other in of_field) >= len(of_field) for of_field in pairs)
