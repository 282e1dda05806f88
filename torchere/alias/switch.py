"""Switching this process, and those that it starts, over to torchere."""

import os
import sys
from pathlib import Path

from torchere import unsupported
from torchere.alias import attributes, behaviour
from torchere.alias.finder import AliasFinder
from torchere.alias.names import INTERFACE_VERSION, PACKAGES
from torchere.errors import ConfigurationError
from torchere.hyperparameters import HyperparametersMixin
from torchere.internals.lightning_overrides import UNCALLED_METHODS, UNCALLED_OUTSIDE_CALLBACKS
from torchere.rank_zero import rank_zero_only
from torchere.trainer import Trainer
from torchere.version import __version__

_ON_PATH = str(Path(__file__).with_name("on_path"))

_HOOKS_THAT_LIGHTNING_HEEDS = ("training_epoch_end", "validation_epoch_end", "configure_sharded_model")
"""It calls or refuses these. To Lightning 2, any other hook of Lightning 1 is an ordinary method."""


def as_lightning() -> None:
    """Make ``lightning`` and ``pytorch_lightning`` resolve to torchere. Call it before anything imports them."""
    if any(isinstance(finder, AliasFinder) for finder in sys.meta_path):
        return
    if imported := [name for name in PACKAGES if name in sys.modules]:
        raise ConfigurationError(
            f"{imported[0]} is imported already, so classes may have been built on it. Call torchere.as_lightning() "
            "before all other imports, or start the program with `torchere run`."
        )
    sys.meta_path.insert(0, AliasFinder())
    _take_lightnings_defaults()
    attributes.add_to_classes()
    behaviour.wrap_the_core()
    inherited = os.environ.get("PYTHONPATH", "")
    if _ON_PATH not in inherited.split(os.pathsep):  # Otherwise the process that started this one has spoken.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_ON_PATH, inherited)))
        if rank_zero_only.rank == 0:
            print(f"torchere {__version__} stands in for Lightning {INTERFACE_VERSION}.", file=sys.stderr, flush=True)
    if _ON_PATH not in sys.path:  # multiprocessing gives a spawned process this list, whatever PYTHONPATH says.
        sys.path.insert(1, _ON_PATH)


def _take_lightnings_defaults() -> None:
    (Trainer.__init__.__kwdefaults__ or {})["loss_weighting"] = "equal"
    HyperparametersMixin._pickles_hparams = True
    for name in unsupported.HOOKS.keys() - _HOOKS_THAT_LIGHTNING_HEEDS:
        del unsupported.HOOKS[name]
    UNCALLED_METHODS.update(UNCALLED_OUTSIDE_CALLBACKS)


def take_over(package: str) -> None:
    """For a file of ``on_path`` that is being imported: put the alias in its place."""
    del sys.modules[package]
    as_lightning()
    sys.modules[package] = AliasFinder.module_for(package)
