"""Views of a Trainer in the shape of the inner parts of Lightning's, as far as libraries reach into those.

A view keeps no state. What it lacks raises an AttributeError, and so does an assignment that would have no effect.
"""

from typing import Any

from torchere.accelerators.selection import Devices, select
from torchere.internals.lightning import DATA_SOURCE
from torchere.trainer import Trainer
from torchere.trainer.state import TRAIN, VALIDATE

_LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps")


class View:
    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"torchere's Trainer has no inner part {name!r}. trainer.progress has the counters.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} cannot be assigned in torchere. To go on from elsewhere, pass ckpt_path to fit.")


class _LoopView(View):
    """Reads and assigns the Trainer's limits too."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name) if name in _LIMITS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        return setattr(self._trainer, name, value) if name in _LIMITS else super().__setattr__(name, value)


def fit_loop(trainer: Trainer) -> View:
    validation = View(**{DATA_SOURCE: View(is_defined=lambda: trainer.run.call.sources.has(VALIDATE))})
    epoch_loop = _LoopView(_trainer=trainer, val_loop=validation, global_step=trainer.global_step)
    return _LoopView(_trainer=trainer, epoch_loop=epoch_loop, setup_data=lambda: trainer.run.call.sources.get(TRAIN))


def predict_loop(trainer: Trainer) -> View:
    predictions = trainer.predictions
    return View(epoch_batch_indices=predictions.indices, current_batch_indices=predictions.latest_indices)


def accelerator_connector(trainer: Trainer) -> View:
    return View(is_distributed=trainer.strategy.cluster_environment is not None)


def checkpoint_connector(trainer: Trainer) -> View:
    return View(dump_checkpoint=lambda weights_only=None: trainer.run.writer.collect(bool(weights_only)))


class AcceleratorChoice:
    """What a Trainer would make of ``accelerator`` and ``devices``: a name, and a count or a list of indices."""

    _accelerator_flag: str
    _devices_flag: Devices

    def __init__(self, devices: Devices = "auto", accelerator: Any = "auto") -> None:
        chosen, _ = select(accelerator, "auto", None, None, devices, None)
        found = chosen.training_type_plugin.devices
        automatic = len(found) if found[0].index is None else [device.index for device in found]
        self._accelerator_flag = chosen.accelerator_name
        self._devices_flag = automatic if devices == "auto" else devices
