"""Running the kit's problem on a set-up. Several promises share a run, which is made when one first asks for it."""

import os
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from torchere.batches.nesting import is_shared_out
from torchere.callbacks import ModelCheckpoint
from torchere.matmul_precision import matmul_settings
from torchere.registry import StrategyRegistry
from torchere.strategies import DDPStrategy
from torchere.testing.observation import NoteCollector, Notes, ObservedProblem
from torchere.testing.problem import BATCH_SIZE, Plan, Problem, loader, samples
from torchere.trainer import Trainer

PluginSource = str | Callable[[], Any]
"""A registered name, a class, or a function that makes a new instance."""

_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_RESUMED_AT = 7  # Within an epoch. It is a prime, with or without the two skipped steps, so also within any cycle.


@dataclass(frozen=True)
class Fit:
    model: Problem
    """Loaded from a checkpoint, which is the same whatever held the weights."""
    notes: list[Notes]
    """Each rank's."""
    left_behind: list[str]
    """What the run has changed in this process."""


@dataclass(frozen=True)
class Evaluation:
    logged: dict[str, float]
    predictions: Tensor | None
    """On rank 0."""
    notes: list[Notes]


class Runs:
    """Each run gets a new Trainer and a new plugin. All ranks make the same calls."""

    def __init__(self, plugin: PluginSource | None, tolerance: float | None, arguments: dict[str, Any]) -> None:
        self._plugin, self._arguments = plugin, arguments
        first = self._trainer()
        self.strategy, self.precision = first.strategy, first.precision_plugin
        self.declared = {
            type(part).__name__: _as_list(getattr(part, "promises_not_made", None) or ())
            for part in (first.accelerator, self.strategy, self.precision)
        }
        """For each of the three plugins, the promises that it does not make."""
        if isinstance(self.strategy, DDPStrategy) and self.strategy.ddp_kwargs.get("static_graph"):
            self.declared["static_graph=True"] = ["unused"]  # Its user has said that all steps use the same ones.
        self.ranks = self.strategy.data_parallel_size
        self.rounding = _TOLERANCES.get(self.precision.dtype, 1e-5)
        self.tolerance = self.rounding if tolerance is None else tolerance
        self._folder = f".torchere-check-{uuid.uuid4().hex}"
        self.fits: dict[Plan, Fit] = {}
        """Those that have been made so far."""
        # The first optimizer of a process imports much of torch. Forked ranks would each do that in every run.
        Problem().configure_optimizers()

    def makes(self, promise: str) -> bool:
        return all(promise not in names for names in self.declared.values())

    def _trainer(self, **arguments: Any) -> Trainer:
        plugin = (
            StrategyRegistry.get(self._plugin) if isinstance(self._plugin, str) else self._plugin and self._plugin()
        )
        plugins: dict[str, Any] = {"plugins": [plugin, *self._arguments.get("plugins", ())]} if plugin else {}
        settings: dict[str, Any] = {"quiet": True, "logger": False, "enable_checkpointing": False}
        return Trainer(**self._arguments | plugins | settings | arguments)

    def _path(self, name: str) -> str:
        """In rank 0's folder. The ranks can agree on that once any run has started them."""
        self._folder = self.strategy.broadcast(self._folder)
        return os.path.join(self._folder, name)

    def fit(self, plan: Plan) -> Fit:
        if plan not in self.fits:
            self.fits[plan] = self._fit(plan)
        return self.fits[plan]

    def _fit(self, plan: Plan, saver: ModelCheckpoint | None = None, ckpt_path: str | None = None) -> Fit:
        before, collector = _process_state(self.strategy.root_device), NoteCollector()
        trainer = self._trainer(
            max_epochs=plan.epochs,
            accumulate_grad_batches=plan.accumulate,
            callbacks=[collector, saver] if saver else [collector],
            enable_checkpointing=saver is not None,
            num_sanity_val_steps=1,
            val_check_interval=3,  # At an epoch's end, the uneven round has just given all ranks the same weights.
        )
        model = ObservedProblem(plan, self.ranks)
        training = loader(BATCH_SIZE, self.ranks, shuffle=plan.is_random)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ranks have different values")  # The promises judge that.
            trainer.fit(model, training, self._same_batch_for_all() if plan.validates else [], ckpt_path=ckpt_path)
        after = _process_state(self.strategy.root_device)
        left = [f"{name} was {was} and is {after[name]}" for name, was in before.items() if after.get(name, was) != was]
        if any(not is_shared_out(parameter) and not parameter.is_cpu for parameter in model.parameters()):
            left.append("the weights are still on the device")
        trainer.save_checkpoint(path := self._path(f"{self.strategy.broadcast(uuid.uuid4())}.ckpt"), weights_only=True)
        trainer.strategy.barrier()
        return Fit(Problem.load_from_checkpoint(path, plan=plan, ranks=self.ranks), collector.notes, left)

    def _same_batch_for_all(self) -> DataLoader[Any]:
        first = torch.zeros(BATCH_SIZE * self.ranks, dtype=torch.long)
        return DataLoader(TensorDataset(*(part[first] for part in samples(self.ranks))), BATCH_SIZE)

    @property
    def plain(self) -> Fit:
        return self.fit(
            Plan(validates=True, starts_apart=self.makes("start"), tries_collectives=self.makes("collectives"))
        )

    @cached_property
    def evaluation(self) -> Evaluation:
        trainer, model = self._trainer(callbacks=(collector := NoteCollector())), ObservedProblem(Plan(), self.ranks)
        (logged,) = trainer.test(model, loader(BATCH_SIZE, self.ranks), verbose=False)
        test_notes = collector.notes
        outputs = trainer.predict(model, loader(BATCH_SIZE, self.ranks)) or []
        return Evaluation(logged, torch.cat(outputs) if trainer.is_global_zero else None, test_notes + collector.notes)

    def unbroken_and_resumed(self, overflows: bool) -> tuple[Fit, Fit]:
        plan, fits = Plan(is_random=True, overflows=overflows), []
        for seed, path in enumerate((None, self._path(f"{_RESUMED_AT}.ckpt"))):
            torch.manual_seed(seed)
            saver = ModelCheckpoint(
                self._folder,
                "{step}",
                save_top_k=0 if path else -1,
                every_n_train_steps=_RESUMED_AT,
                auto_insert_metric_name=False,
            )
            fits.append(self._fit(plan, saver, path))
        return fits[0], fits[1]

    def remove_files(self) -> None:
        if self.strategy.is_global_zero:
            shutil.rmtree(self._folder, ignore_errors=True)


def _as_list(names: Any) -> list[Any]:
    return list(names) if isinstance(names, (tuple, list, set, frozenset)) else [names]


def _process_state(device: torch.device) -> dict[str, Any]:
    return {
        "the default dtype": torch.get_default_dtype(),
        "the default device": torch.get_default_device(),
        "autocast": torch.amp.autocast_mode.is_autocast_available(device.type)
        and torch.is_autocast_enabled(device.type),
        **matmul_settings(),
        "grad mode": torch.is_grad_enabled(),
        "the number of threads that keep the process alive": sum(not thread.daemon for thread in threading.enumerate()),
    }
