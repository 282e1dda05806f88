"""Working out how to call the module's steps."""

import inspect
from dataclasses import dataclass

from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.plugins import PrecisionPlugin
from torchere.strategies import Step
from torchere.trainer.loops.compiling import Compiler, compiled
from torchere.trainer.state import TRAIN, Stage
from torchere.unsupported import refuse


@dataclass(frozen=True)
class Steps:
    module: Module
    precision: PrecisionPlugin
    compiler: Compiler | None

    def resolve(self, stage: Stage, loader_count: int = 1) -> tuple[Step, int]:
        """The step, and how many of ``(batch, batch_idx, dataloader_idx)`` to pass it."""
        arity, method = self.arity(stage, loader_count), getattr(self.module, stage.step)
        call = compiled(method, self.module, self.compiler) if self.compiler else method
        end = getattr(self.module, f"{stage.step}_end", None)
        return Step(stage.step, call, self.precision.context_of(stage.short), end), arity

    def arity(self, stage: Stage, loader_count: int) -> int:
        """Raises if the step's signature does not fit."""
        parameters = inspect.signature(getattr(self.module, stage.step)).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        accepts = 3 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
        requires = sum(p.default is p.empty for p in positional)
        several = loader_count > 1
        if not accepts or requires > (2 if stage == TRAIN else 3) or (several and accepts < 3):
            wanted = "batch, batch_idx" + ("" if stage == TRAIN else ", dataloader_idx=0")
            reason = "There are several loaders, so define" if several else "Define"
            raise ConfigurationError(
                f"{stage.step} has the wrong parameters. {reason} it as {stage.step}(self, {wanted})."
            )
        if positional and positional[0].name == "dataloader_iter":
            refuse(f"{stage.step}(dataloader_iter)", "Take a batch. Batches are loaded and copied ahead by themselves.")
        return min(accepts, 3 if several or requires == 3 else 2)
