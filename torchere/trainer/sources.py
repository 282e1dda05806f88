"""Where a run's loaders come from, and how their batches reach the device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import SequentialSampler

from torchere.configs import is_config, to_builtin
from torchere.data.combinations import combine
from torchere.data.combined import CombinedLoader
from torchere.data.distributed_loader import LoaderSettings
from torchere.data.loader_collections import flatten, is_collection_of_loaders
from torchere.data.loaders import allows_variants, is_indexed
from torchere.data.origins import Origins
from torchere.data.variants import Unshuffled
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, warn
from torchere.hooks import DataHooks, overrides
from torchere.module import Module
from torchere.plugins.precision.true_dtype import TruePrecisionPlugin
from torchere.profilers import PassThroughProfiler
from torchere.trainer.state import TRAIN, Stage
from torchere.trainer.transfers import transfer_for

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Sources:
    """A loader that was passed to the Trainer wins over the data module's, and that over the module's."""

    def __init__(self, module: Module, datamodule: DataModule | None, given: dict[Stage, Any]) -> None:
        for stage, loader in given.items():
            if isinstance(loader, DataModule) and datamodule is None:
                datamodule, given = loader, given | {stage: None}
        if datamodule is not None and any(loader is not None for loader in given.values()):
            raise ConfigurationError("Both loaders and a datamodule were passed. Pass one or the other.")
        self.module = module
        self.datamodule = datamodule
        self._given = {stage: loader for stage, loader in given.items() if loader is not None}
        self._made: dict[Stage, Any] = {}
        self._origins: dict[Stage, Origins] = {}
        self.unused: set[Stage] = set()
        """Stages that have a loader but no step."""

    def hook(self, name: str) -> Callable[..., Any] | None:
        owners = (owner for owner in (self.datamodule, self.module) if owner is not None)
        return next((getattr(owner, name) for owner in owners if overrides(owner, name, DataHooks)), None)

    def has(self, stage: Stage) -> bool:
        return stage in self._given or self.hook(f"{stage.short}_dataloader") is not None

    def get(self, stage: Stage) -> Any:
        """The loader or loaders as the user gave them. A hook is asked once, until ``forget``."""
        if stage not in self._made:
            make = self.hook(f"{stage.short}_dataloader")
            made = self._given[stage] if stage in self._given else make() if make else None
            self._made[stage] = to_builtin(made) if is_config(made) else made  # Hydra builds several into a config.
        return self._made[stage]

    def peek(self, stage: Stage) -> Any:
        return self._made.get(stage)

    def forget(self, stage: Stage) -> None:
        self._made.pop(stage, None)
        self._origins.pop(stage, None)

    def is_passed(self, stage: Stage) -> bool:
        """Whether the stage's loader was passed to the Trainer, and so comes from no hook."""
        return stage in self._given

    def unasked(self) -> Sources:
        """The same sources for another run, which asks the hooks for loaders of its own."""
        other = copy.copy(self)
        other._made, other._origins = {}, {}
        return other

    def listed(self, stage: Stage, trainer: Trainer) -> list[Any]:
        """The loaders that the stage reads one after another."""
        if not getattr(trainer, f"limit_{stage.short}_batches") or stage in self.unused or not self.has(stage):
            return []
        return _as_list(self.get(stage), stage, may_be_absent=stage.short == "val" and trainer.state.fn == "fit")

    def warn_if_replaced(self, stage: Stage, loaders: list[Any]) -> None:
        """The stage's hook is not asked again, so it does not help to replace what it has made its ``loaders`` from."""
        name = f"{stage.short}_dataloader"
        if stage in self._given or (hook := self.hook(name)) is None:
            return
        if stage not in self._origins:
            self._origins[stage] = Origins(hook, self._made.get(stage), loaders)
        elif replaced := self._origins[stage].take_replaced(hook, loaders):
            warn(
                f"{replaced} was replaced, but {name}() is asked only once, so the run goes on with the loader that it "
                "has. Pass Trainer(reload_dataloaders_every_n_epochs=1), or change that loader itself."
            )

    def open(self, stage: Stage, trainer: Trainer) -> list[tuple[Any, LoaderSettings]]:
        """Each loader of the stage, with how to read it."""
        limit, loaders = partial(getattr, trainer, f"limit_{stage.short}_batches"), self.listed(stage, trainer)
        if trainer.overfit_batches and trainer.state.fn == "fit":
            loaders = [_unshuffled(loader, trainer) for loader in loaders]
        loaders = [combine(loader) if isinstance(loader, CombinedLoader) else loader for loader in loaders]
        lacks_workers = not all(getattr(loader, "num_workers", 0) for loader in loaders)
        if trainer.dataloader_prefetch_factor and lacks_workers and trainer.is_global_zero:
            warn(
                f"dataloader_prefetch_factor is how far a DataLoader's workers read ahead, but the {stage.short} "
                "loader has none. Set num_workers on it, or load in a thread with Trainer(prefetch_batches=...)."
            )
        before_hook, transfer_hook = self.hook("on_before_batch_transfer"), self.hook("transfer_batch_to_device")
        return [
            (
                loader,
                LoaderSettings(
                    name=f"{stage.short} loader" + (f" {index}" if len(loaders) > 1 else ""),
                    limit=limit,
                    training=stage == TRAIN,
                    may_shard=trainer.use_distributed_sampler,
                    device=trainer.strategy.batch_device,
                    transfer=transfer_for(trainer.accelerator, before_hook, transfer_hook, index),
                    prefetch_batches=_batches_ahead(trainer, loader),
                    prefetch_factor=trainer.dataloader_prefetch_factor,
                    trainer=trainer,
                    batches_per_update=trainer.batches_per_update if trainer.state.fn == "fit" else None,
                    owners=(self.module, self.datamodule),
                    profiler=None if type(trainer.profiler) is PassThroughProfiler else trainer.profiler,
                ),
            )
            for index, loader in enumerate(loaders)
        ]


def _unshuffled(loader: Any, trainer: Trainer) -> Any:
    """The same batches in every epoch, if the loader made its batch sampler itself."""
    if isinstance(loader, CombinedLoader):
        in_order = CombinedLoader(loader.iterables, loader.mode)
        in_order.flattened = [_unshuffled(part, trainer) for part in loader.flattened]
        return in_order
    if not is_indexed(loader) or not loader.batch_size:
        return loader
    if allows_variants(loader):
        return Unshuffled(loader)
    if type(loader.sampler) is not SequentialSampler and trainer.is_global_zero:
        warn(
            f"overfit_batches cannot turn off the shuffling of a {type(loader).__name__}, which iterates in a way of "
            "its own, so epochs may have different batches. Build it with shuffle=False."
        )
    return loader


def _batches_ahead(trainer: Trainer, loader: Any) -> int | None:
    precision = trainer.precision_plugin
    if (
        trainer.prefetch_batches
        and isinstance(precision, TruePrecisionPlugin)
        and not getattr(loader, "num_workers", 0)
    ):
        if trainer.is_global_zero:
            warn(
                f"No thread loads ahead: precision={precision.precision!r} changes the default dtype of the whole "
                "process during each step, and a dataset would make its tensors in that. Give the loader workers."
            )
        return None
    return trainer.prefetch_batches


def _as_list(given: Any, stage: Stage, may_be_absent: bool) -> list[Any]:
    """A collection of loaders is combined for training, and read one after another in evaluation."""
    if may_be_absent and (given is None or (isinstance(given, (list, tuple, Mapping)) and not given)):
        return []
    if given is None:
        raise ConfigurationError(f"{stage.short}_dataloader() returned None. Return a DataLoader.")
    if isinstance(given, CombinedLoader):
        _check_combined(given, stage)
        return given.flattened if given.mode == "sequential" else [given]
    if not is_collection_of_loaders(given):
        return [given]
    return [CombinedLoader(given, "max_size_cycle")] if stage == TRAIN else flatten(given)


def _check_combined(combined: CombinedLoader, stage: Stage) -> None:
    if combined.mode == "sequential" and stage == TRAIN:
        raise ConfigurationError(
            'A CombinedLoader with mode="sequential" cannot be trained on, because training_step has no '
            "dataloader_idx. Choose another mode, or join the datasets with torch's ConcatDataset."
        )
    if combined.limits is not None:
        warn(f"The Trainer does not heed CombinedLoader.limits. Pass Trainer(limit_{stage.short}_batches=...).")
