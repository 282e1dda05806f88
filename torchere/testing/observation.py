"""What each rank notes during a run, for the promises to judge afterwards."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchere.batches.nesting import local_part
from torchere.callbacks import Callback
from torchere.testing.collectives import wrong_collective
from torchere.testing.problem import Plan, Problem, by_hand
from torchere.trainer import Trainer


@dataclass
class Notes:
    """One rank's. All are plain values or tensors on the host."""

    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """What each step computed in."""
    modes: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    """For each step, whether the module was in training mode and whether gradients were enabled."""
    has_called: set[str] = field(default_factory=set)
    """Which of ``validation_step_end`` and the closure."""
    draws: list[float] = field(default_factory=list)
    """A random number from each training step of a run that validates."""
    converted_integers: str | None = None
    validations: list[dict[str, Tensor]] = field(default_factory=list)
    """What the rank held in each validation run, beginning with the sanity check."""
    losses: dict[int, float] = field(default_factory=dict)
    """By update, with the loss scale."""
    weight_sums: list[float] = field(default_factory=list)
    """After each update of a run that overflows."""
    scheduler_steps: int = 0
    is_frozen: bool = True
    is_tied: bool = True
    wrong_collective: str | None = None
    plain_loop: dict[str, Tensor] = field(default_factory=dict)
    """The hand-written loop's weights, on rank 0."""


class ObservedProblem(Problem):
    def __init__(self, plan: Plan, ranks: int) -> None:
        super().__init__(plan, ranks)
        self.notes = Notes()

    def setup(self, stage: str) -> None:
        if self.plan.starts_apart and self.trainer.strategy.data_parallel_rank:
            for tensor in (*self.parameters(), self.running_mean):
                tensor.detach().add_(0.25)

    def on_train_start(self) -> None:
        if self.plan.tries_collectives and self.trainer.world_size > 1:
            self.notes.wrong_collective = wrong_collective(self.trainer.strategy)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        output = super().training_step(batch, batch_idx)
        self._note_step("training_step", batch)
        if self.plan.validates:
            self.notes.draws.append(torch.rand((), dtype=torch.float64, device="cpu").item())
        return output

    def closure(self) -> None:
        self.notes.has_called.add("closure")

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        super().backward(loss, *args, **kwargs)
        if self.plan.is_random and self.plan.overflows:
            self.notes.losses[self.global_step] = loss.item()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.plan.overflows:
            self.notes.weight_sums.append(sum(local_part(p).cpu().double().sum().item() for p in self.parameters()))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        output = self(batch)
        self._note_step("validation_step", batch)
        if self.trainer.world_size > 1:
            held = {"the model's output": output, "a frozen parameter": self.frozen, "a buffer": self.running_mean}
            self.notes.validations.append({name: value.detach().to("cpu", copy=True) for name, value in held.items()})

    def validation_step_end(self, outputs: Any) -> None:
        self.notes.has_called.add("validation_step_end")

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        output = self(batch)
        self.log("samples", len(batch[0]), reduce_fx="sum")
        self._note_step("test_step", batch)
        return output

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.log("mean output", outputs.cpu().float().mean())  # On the host, so that XLA has less to compile.

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        output = self(batch)
        self._note_step("predict_step", batch)
        return output

    def _note_step(self, step: str, batch: Any) -> None:
        self.notes.dtypes[step] = self.net[1].seen  # type: ignore[assignment]
        self.notes.modes[step] = (self.training, torch.is_grad_enabled())
        for name, tensor in (("the batch's integers", batch[2]), ("an integer buffer", self.batches_seen)):
            if tensor.is_floating_point():
                self.notes.converted_integers = name

    def on_train_end(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            self.notes.scheduler_steps = config.scheduler.last_epoch
        self.notes.is_frozen = not self.frozen.requires_grad
        self.notes.is_tied = self.gain.weight is self.tied_gain.weight

    def on_fit_end(self) -> None:
        self.notes.is_tied &= self.gain.weight is self.tied_gain.weight  # The module has now left the device.
        # The loop runs in a rank: after a backward pass of its own, a parent could fork no more ranks.
        if self.trainer.is_global_zero and not self.plan.is_random:
            self.notes.plain_loop = by_hand(self.plan, self.ranks, self.trainer.strategy.needs_every_rank_to_step)


class NoteCollector(Callback):
    """Gathers every rank's notes at the end of a run. As its state, they also reach a parent that forked the ranks."""

    def __init__(self) -> None:
        self.notes: list[Notes] = []

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.notes = trainer.strategy.gather_objects(pl_module.notes)

    def state_dict(self) -> dict[str, Any]:
        return {"notes": [vars(notes) for notes in self.notes]} if self.notes else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.notes = [Notes(**notes) for notes in state_dict["notes"]]
