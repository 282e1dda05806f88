"""The small problem that the kit trains, and its answer from a hand-written loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from torchere.module import Module

BATCH_SIZE, ROUNDS, EPOCHS = 3, 5, 2
LOSS_FACTOR = 1 / 32  # So that no step overflows at a loss scaler's first scale.
CLIP_LIMITS = {"norm": 1.0 * LOSS_FACTOR, "value": 0.1 * LOSS_FACTOR}  # Some gradients are above, and some below.
OVERFLOWS = {1: torch.inf, 3: torch.nan}
"""The updates in which the last rank finds this value in one gradient."""
_THAWED_AT = 1  # An update.
_TOKENS_PER_SAMPLE = 50_021  # A batch's loss weight is then too large for float16.


@dataclass(frozen=True)
class Plan:
    """How one run differs from plain training."""

    epochs: int = EPOCHS
    accumulate: int = 1
    clipping: tuple[str, ...] = ()
    """The algorithm of each epoch; under manual optimisation, of each optimizer."""
    is_manual: bool = False
    """Each step makes two backward passes, and steps two optimizers."""
    overflows: bool = False
    has_unused: bool = False
    """Adds a parameter that is never used, one that only one sample uses, and one that is unfrozen late."""
    is_random: bool = False
    """Shuffles, drops out and uses Adam, so that there is much to resume. No hand-written loop is run."""
    validates: bool = False
    """Validation shows whether the ranks hold the same weights."""
    starts_apart: bool = False
    """Each rank builds different weights."""
    tries_collectives: bool = False


def samples(ranks: int) -> list[Tensor]:
    """Inputs, targets and numbers. In an epoch's last round rank 0 has a short batch, and the other ranks have none."""
    count = BATCH_SIZE * ranks * (ROUNDS - 1) + BATCH_SIZE - 1
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [inputs, inputs[:, :2] - inputs[:, 2:].abs(), torch.arange(count)]


def loader(batch_size: int, ranks: int = 1, shuffle: bool = False) -> DataLoader[Any]:
    return DataLoader(TensorDataset(*samples(ranks)), batch_size, shuffle)


class _Probe(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        self.seen = inputs.dtype
        return inputs


class _Gain(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * (1 + self.weight)  # A weight near 1 would lose its updates to bfloat16's rounding.


class Problem(Module):
    """A regression with what real models have: a tied and a frozen parameter, buffers, two groups and a scheduler."""

    running_mean: Tensor
    batches_seen: Tensor

    def __init__(self, plan: Plan = Plan(), ranks: int = 1) -> None:
        super().__init__()
        self.plan, self.ranks = plan, ranks
        self.automatic_optimization = not plan.is_manual
        dropout = nn.Dropout(0.2 if plan.is_random else 0.0)
        self.net = nn.Sequential(nn.Linear(4, 8), _Probe(), nn.Tanh(), dropout, nn.Linear(8, 2, bias=False))
        generator = torch.Generator().manual_seed(1)
        for parameter in self.net.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)
        self.gain = _Gain(nn.Parameter(torch.zeros(2)))
        self.tied_gain = _Gain(self.gain.weight)
        self.bias = nn.Parameter(torch.zeros(2))
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        if plan.has_unused:
            self.unused, self.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
            self.thawed = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("batches_seen", torch.zeros((), dtype=torch.long))
        self.overflow: float | None = None
        """What the next backward pass puts into the gradient of ``bias``."""
        self.rare_sample = 2 * BATCH_SIZE * ranks - 1  # It is in the last rank's second batch.
        self.uses_rare = False
        """Whether the next forward pass has ``rare`` in its graph."""

    def forward(self, batch: Any) -> Tensor:
        bias = self.bias.clone()
        if self.overflow is not None:
            bias.register_hook(partial(_with_first_value, self.overflow))
        output: Tensor = self.tied_gain(self.gain(self.net(batch[0]))) + bias
        if self.plan.has_unused:
            output = output + self.thawed
            if self.uses_rare:
                output = output + (batch[2] == self.rare_sample)[:, None] * self.rare
        return output

    def loss(self, batch: Any) -> Tensor:
        return mse_loss(self(batch), batch[1]) * LOSS_FACTOR

    def thaw(self, update: int) -> None:
        if self.plan.has_unused and update == _THAWED_AT:
            self.thawed.requires_grad_(True)

    def configure_optimizers(self) -> Any:
        others = [parameter for name, parameter in self.named_parameters() if not name.startswith("net.")]
        # Through its weight decay, a gradient of zeros changes a parameter, where a gradient of None does not.
        groups: Any = [{"params": self.net.parameters()}, {"params": others, "weight_decay": 0.2 * LOSS_FACTOR}]
        sgd = partial(torch.optim.SGD, lr=0.1 / LOSS_FACTOR, momentum=0.5)
        if self.plan.is_manual:
            return [sgd([group]) for group in groups], []
        adam = partial(torch.optim.Adam, lr=0.03, betas=(0.5, 0.9), eps=1e-3)  # float16 can hold these.
        optimizer = adam(groups) if self.plan.is_random else sgd(groups)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    # The hand-written loop calls none of the following

    def configure_model(self) -> None:
        if self.device_mesh is not None and "tensor_parallel" in (self.device_mesh.mesh_dim_names or ()):
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            parallelize_module(
                self.net, self.device_mesh["tensor_parallel"], {"0": ColwiseParallel(), "4": RowwiseParallel()}
            )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.thaw(self.global_step)
        strategy = self.trainer.strategy
        has_rare_sample = batch_idx == 1 and strategy.data_parallel_rank == self.ranks - 1
        self.uses_rare = has_rare_sample or strategy.needs_every_rank_to_step  # Such ranks must all have one graph.

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        self.running_mean.lerp_(batch[0].mean(0).to(self.running_mean.dtype), 0.5)
        self.batches_seen.add_(1)
        if self.plan.is_manual:
            return self._manual_step(batch)
        if self.plan.overflows and self.trainer.strategy.data_parallel_rank == self.ranks - 1:
            self.overflow = OVERFLOWS.get(self.global_step)
        loss, self.overflow = self.loss(batch), None
        return {"loss": loss, "loss_weight": len(batch[0]) * _TOKENS_PER_SAMPLE} if self.plan.accumulate > 1 else loss

    def _manual_step(self, batch: Any) -> None:
        optimizers: Any = self.optimizers()
        for optimizer in optimizers:
            optimizer.zero_grad()
        for _ in range(2):
            self.manual_backward(self.loss(batch) / 2)
        for index, optimizer in enumerate(optimizers):
            self._clip(optimizer, index)
            optimizer.step(closure=self.closure if self.trainer.strategy.supports_closures else None)

    def closure(self) -> None:
        """The gradients are there already."""

    def _clip(self, optimizer: Any, index: int) -> None:
        if self.plan.clipping:
            algorithm = self.plan.clipping[index]
            self.clip_gradients(optimizer, CLIP_LIMITS[algorithm], algorithm)

    def configure_gradient_clipping(self, optimizer: Any, *settings: Any, **named_settings: Any) -> None:
        self._clip(optimizer, self.current_epoch)


def _with_first_value(value: float, gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    gradient[:1].fill_(value)
    return gradient


def by_hand(plan: Plan, ranks: int, always_uses_rare: bool) -> dict[str, Tensor]:
    """The weights after training in float32, in one process, on the CPU."""
    model = Problem(plan, ranks)
    optimizers, schedulers = model.configure_optimizers()
    batches = list(zip(*(part.split(BATCH_SIZE * plan.accumulate * ranks) for part in samples(ranks)), strict=True))
    for update, batch in enumerate(batches * plan.epochs):
        if plan.overflows and update in OVERFLOWS:
            continue
        model.thaw(update)
        model.uses_rare = always_uses_rare or model.rare_sample in batch[2]
        model.zero_grad()
        model.loss(batch).backward()
        for index, optimizer in enumerate(optimizers):
            if plan.clipping:
                algorithm = plan.clipping[index if plan.is_manual else update // len(batches)]
                clip = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
                clip([p for group in optimizer.param_groups for p in group["params"]], CLIP_LIMITS[algorithm])
            optimizer.step()
        for scheduler in schedulers:
            scheduler["scheduler"].step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
