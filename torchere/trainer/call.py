"""The arguments of one call of ``fit``, ``validate``, ``test`` or ``predict``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchere.module import Module
from torchere.plugins.io.base import Location
from torchere.trainer.loops.compiling import Compiler
from torchere.trainer.state import TRAIN, Stage

if TYPE_CHECKING:
    from torchere.trainer.sources import Sources


@dataclass
class Call:
    """``stage`` is ``TRAIN`` for ``fit``."""

    stage: Stage
    module: Module
    sources: Sources
    ckpt_path: Location | None
    weights_only: bool | None
    return_predictions: bool = True
    gather_predictions: bool = True
    compiler: Compiler | None = None
    """How the user compiled the module, if they did."""
    borrows_layers: bool = False
    """Whether a run around this one uses the module, or layers of it. They must then stay where they are."""

    @property
    def fn(self) -> str:
        return "fit" if self.stage == TRAIN else self.stage.name
