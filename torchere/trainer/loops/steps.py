"""Working out how to call the module's steps."""

import inspect
from dataclasses import dataclass

from torchere.errors import WrongDefinition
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
            raise WrongDefinition(
                f"{stage.step} has the wrong parameters. {reason} it as {stage.step}(self, {wanted})."
            )
        if positional and positional[0].name == "dataloader_iter":
            refuse(f"{stage.step}(dataloader_iter)", "Take a batch. Batches are loaded and copied ahead by themselves.")
        return min(accepts, 3 if several or requires == 3 else 2)


def check_loader_index(owner: object, hook: str, loader_count: int) -> None:
    """A hook around a batch of evaluation is passed ``dataloader_idx`` only if there are several loaders."""
    signature = inspect.signature(getattr(owner, hook))
    count = 2 + hook.endswith("_end") + 2 * (not isinstance(owner, Module))
    if loader_count > 1 and _takes(signature, count) and not _takes(signature, count + 1):
        fix = "There are several loaders, so add the parameter dataloader_idx=0."
    elif loader_count == 1 and "dataloader_idx" in signature.parameters and not _takes(signature, count):
        fix = "There is one loader, so give it a default: dataloader_idx=0."
    else:
        return
    raise WrongDefinition(f"{type(owner).__name__}.{hook} has the wrong parameters. {fix}")


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
