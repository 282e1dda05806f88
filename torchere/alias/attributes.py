"""Attributes that Lightning's classes have, and that torchere's get under the alias."""

from typing import Any

from torchere.alias import connectors
from torchere.alias.enums import WriteInterval
from torchere.callbacks import BasePredictionWriter
from torchere.datamodule import DataModule
from torchere.internals.lightning import ACCELERATOR_CONNECTOR, CHECKPOINT_CONNECTOR
from torchere.module import Module
from torchere.strategies import TrainingTypePlugin
from torchere.trainer import Trainer


def _checkpoint_keys(prefix: str) -> dict[str, str]:
    keys = {"KEY": "hyper_parameters", "NAME": "hparams_name", "TYPE": "hparams_type"}
    return {f"CHECKPOINT_HYPER_PARAMS_{name}": prefix + key for name, key in keys.items()}


_ADDED: dict[type, dict[str, Any]] = {
    Trainer: {
        "fit_loop": property(connectors.fit_loop),
        "predict_loop": property(connectors.predict_loop),
        ACCELERATOR_CONNECTOR: property(connectors.accelerator_connector),
        CHECKPOINT_CONNECTOR: property(connectors.checkpoint_connector),
    },
    Module: _checkpoint_keys(""),
    DataModule: _checkpoint_keys("datamodule_"),
    TrainingTypePlugin: {"lightning_module": property(lambda strategy: getattr(strategy, "module", None))},
    BasePredictionWriter: {
        "interval": property(
            lambda writer: WriteInterval(writer.write_interval),
            lambda writer, interval: setattr(writer, "write_interval", interval),
        )
    },
}


def add_to_classes() -> None:
    for cls, attributes in _ADDED.items():
        for name, value in attributes.items():
            setattr(cls, name, value)
