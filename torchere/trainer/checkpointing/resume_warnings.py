"""Telling the user when a resumed run cannot end on the bits of the unbroken one."""

from collections.abc import Iterator
from typing import Any

from torchere.trainer.loaders import Loaders

OTHER_BATCHES = (
    "On the way back to the saved position the train loader gave other batches than before. Unless that is only "
    "augmentation, or a step that changes its batch, this epoch may repeat some samples and skip others. Let the "
    "sampler or stream draw its order from a generator of its own, or give the loader a state_dict."
)


def what_is_unsaved(names: list[str]) -> str | None:
    if not names:
        return None
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    return (
        f"The checkpoint lacks what had changed during training in {listed}. If batches or steps depend on that, "
        "this run differs from the unbroken one. Give a part of a loader state_dict() and load_state_dict(), with "
        "plain data, and save an attribute of the module in on_save_checkpoint."
    )


def what_is_uncalled(methods: list[str]) -> str | None:
    if not methods:
        return None
    return (
        f"The checkpoint was saved before {', '.join(methods)} had been called for the last batch or validation run, "
        "and what that needs is gone. If it changes how training goes, this run differs from the unbroken one. Save "
        "in on_train_round_end or on_train_epoch_end instead."
    )


def what_is_inexact(loaders: Loaders, epoch: int, saved: dict[str, Any], saved_ranks: int) -> str | None:
    """``saved`` is the state that this rank resumes from."""
    if "random" not in saved:
        return "Lightning keeps no random state, so the data is shuffled anew."
    train, all_loaders = loaders.train, [loader for of_stage in loaders.values() for loader in of_stage]
    with_workers = [loader for loader in all_loaders if getattr(loader.loader, "num_workers", 0)]
    other_ranks, position = saved_ranks != train.ranks.data_parallel_size, saved.get("position", {})
    saved_workers = (position.get("worker_states") or {}).get("num_workers")
    batch_size = getattr(train.loader, "batch_size", None)
    saved_batch_size = position.get("batch_size", batch_size)
    of_order = {
        f"it was saved within an epoch with batch_size={saved_batch_size}": (
            saved_batch_size != batch_size and (position["rounds"] or position["offset"])
        ),
        f"it was saved by {saved_ranks} ranks, which shared out this loader in another way": (
            other_ranks and position.get("rounds") and not train.follows_any_layout
        ),
        "the train loader is an iterator, which begins again without its earlier epochs": (
            isinstance(train.loader, Iterator) and epoch and not hasattr(train.loader, "state_dict")
        ),
        "it was saved partway through an update, where the stream's own state was already further on": (
            not saved["is_exact"] and position and "loader" not in position and train.carried_over() is not None
        ),
    }
    of_bits = {
        f"it was saved by {saved_ranks} ranks": other_ranks,
        "it was saved partway through an update or amid validation": not saved["is_exact"],
        f"it was saved with num_workers={saved_workers}, and each worker draws its own random numbers": (
            saved_workers not in (None, getattr(train.loader, "num_workers", 0))
        ),
        'compile="update" had gone over to other graphs, which this run will do at other steps': (
            saved.get("has_changed_graphs")
        ),
        "random draws in persistent workers cannot be restored": any(
            getattr(loader.loader, "persistent_workers", False) for loader in with_workers
        ),
        "the loader's own state leaves out random draws in its workers": (
            train in with_workers
            and position.get("loader") is not None
            and not (train.restores_its_workers and "workers" in position)
        ),
        "a loading thread had taken the state_dict of the sampler or dataset further on": (
            train.settings.prefetch_batches
            and position.get("rounds")
            and any(watched.uses_state_dict for watched in train.parts.objects.values())
        ),
        "random draws in a loading thread cannot be restored": any(
            loader.settings.prefetch_batches and loader not in with_workers for loader in all_loaders
        ),
    }
    for causes, effect in (
        (of_order, "Some samples may be repeated and others skipped"),
        (of_bits, "The order of the data is kept, but the run may not end on the same bits"),
    ):
        if found := [cause for cause, applies in causes.items() if applies]:
            return f"{effect}: {'; '.join(found)}."
    return None
