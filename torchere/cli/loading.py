"""Reading a config, from a file or from a flag, as jsonargparse does and then in torchere's terms."""

import re
from functools import cache, partial
from typing import Any

import yaml

from torchere.cli import wrong_keys
from torchere.cli.class_paths import translated

_LIGHTNINGS_HEADER = re.compile(r"\ufeff?# (lightning\.pytorch|pytorch_lightning)==")


@cache
def translating_mode(mode: str) -> str:
    """The name of a ``parser_mode`` that reads as ``mode`` does, and translates Lightning's class paths.

    jsonargparse treats its other modes specially by their names, so those cannot be wrapped.
    """
    from jsonargparse import ArgumentParser, set_loader

    if mode not in ("yaml", "omegaconf"):
        return mode
    ArgumentParser(parser_mode=mode).parse_string("{}")  # A loader is set up when it is first used.
    set_loader(name := f"torchere_{mode}", partial(_load, mode), exceptions=(yaml.YAMLError,))
    return name


def _load(mode: str, text: str) -> Any:
    from jsonargparse import get_loader

    config = translated(get_loader(mode)(text))
    wrong_keys.note_strays(config)
    if _LIGHTNINGS_HEADER.match(text) and isinstance(config, dict):
        _weigh_as_lightning(config.get("trainer"))
    return config


def _weigh_as_lightning(trainer: Any) -> None:
    """A config that Lightning wrote stands for a run in which all batches count alike."""
    has_every_key = isinstance(trainer, dict) and "reload_dataloaders_every_n_epochs" in trainer
    if has_every_key:  # A trainer_class with fewer arguments may lack loss_weighting.
        trainer.setdefault("loss_weighting", "equal")
