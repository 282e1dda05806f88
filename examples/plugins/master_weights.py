"""A precision: the model in bfloat16, and float32 copies of its weights for the optimizer.

Like "bf16-true" it casts no weight in a step, and yet it loses no update to rounding.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import torchere as pl


@pl.StrategyRegistry.register("bf16-master", description="bfloat16 weights with float32 master copies")
class MasterWeights(pl.plugins.HalfPrecision):
    needs_originals = True  # It puts its own tensors into the optimizers.

    def __init__(self) -> None:
        super().__init__("bf16-true")
        self.weight_of: dict[Tensor, Tensor] = {}

    def connect(self, module: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
        if optimizers:
            self.weight_of = {}
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            masters = [weight.detach().float() for weight in group["params"]]
            self.weight_of.update(zip(masters, group["params"], strict=True))
            group["params"] = masters
        return optimizers

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """Gradients are accumulated, averaged and clipped on the model's own weights."""
        return (self.weight_of[master] for master in super().main_params(optimizer))

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool:
        pairs = [(master, self.weight_of[master]) for master in super().main_params(optimizer)]
        for master, weight in pairs:
            master.copy_(master.where(master.bfloat16() == weight, weight.detach()))  # If a checkpoint has replaced it.
            master.grad = None if weight.grad is None else weight.grad.float()
        step()
        for master, weight in pairs:
            weight.detach().copy_(master)
            master.grad = weight.grad = None
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"masters": [master.cpu() for master in self.weight_of]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for master, saved in zip(self.weight_of, state_dict["masters"], strict=True):
            master.copy_(saved)
