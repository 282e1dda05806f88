"""The data of a project, in one object."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchere.checkpoint_format import check_format
from torchere.hooks import DataHooks
from torchere.hyperparameters import HyperparametersMixin, construct, with_hparams_of
from torchere.plugins.io import TorchCheckpointIO, mapped
from torchere.plugins.io.base import Location

if TYPE_CHECKING:
    from torchere.trainer import Trainer

D = TypeVar("D", bound="DataModule")


class DataModule(DataHooks, HyperparametersMixin):
    """Prepares data and makes loaders. Override the hooks that you need."""

    trainer: Trainer | None = None

    def state_dict(self) -> dict[str, Any]:
        """State to keep in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def on_exception(self, exception: BaseException) -> None: ...

    @classmethod
    def from_datasets(
        cls: type[D],
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **datamodule_kwargs: Any,
    ) -> D:
        """One with a plain loader for each dataset, or for each in a list or dict. Training data is shuffled.

        The constructor gets the further keywords, and ``batch_size`` and ``num_workers`` if it takes them.
        """
        settings = {"batch_size": batch_size, "num_workers": num_workers}
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        built = cls(**datamodule_kwargs | {k: v for k, v in settings.items() if takes_any or k in parameters})
        datasets = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for stage, dataset in datasets.items():
            if dataset is not None:
                setattr(built, f"{stage}_dataloader", partial(_loaders_of, dataset, stage == "train", settings))
        return built

    @classmethod
    def load_from_checkpoint(
        cls: type[D], checkpoint_path: Location, weights_only: bool | None = None, **kwargs: Any
    ) -> D:
        """Build it from a checkpoint's hyperparameters and state. ``kwargs`` replace or add to the former."""
        kwargs.pop("map_location", None)  # Lightning's argument. A data module's state stays on the CPU.
        hparams_file = kwargs.pop("hparams_file", None)
        checkpoint = mapped.load_lazily(lambda: TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only))
        check_format(checkpoint, checkpoint_path)
        datamodule = construct(
            cls, with_hparams_of(hparams_file, checkpoint, "datamodule_"), kwargs, prefix="datamodule_"
        )
        if (key := type(datamodule).__qualname__) in checkpoint:
            datamodule.load_state_dict(checkpoint[key])
        return datamodule

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}


def _loaders_of(datasets: Any, shuffle: bool, settings: dict[str, Any]) -> Any:
    if isinstance(datasets, Mapping):
        return {name: _loaders_of(each, shuffle, settings) for name, each in datasets.items()}
    if isinstance(datasets, (list, tuple)) and all(isinstance(each, Dataset) for each in datasets):
        return [_loaders_of(each, shuffle, settings) for each in datasets]
    shuffle &= not isinstance(datasets, IterableDataset)
    return DataLoader(datasets, shuffle=shuffle, **settings)
