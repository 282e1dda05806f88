"""Checking a set-up against each promise."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from torchere.batches.nesting import is_sharded
from torchere.callbacks import Callback, ModelCheckpoint
from torchere.errors import ConfigurationError
from torchere.matmul_precision import matmul_settings
from torchere.module import Module
from torchere.registry import StrategyRegistry
from torchere.testing.problem import LOSS_FACTOR, SAMPLES, Problem, by_hand, loader
from torchere.trainer import Trainer

_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_BATCH_SIZE, _EPOCHS = 3, 2


class BrokenPromiseError(AssertionError):
    """``broken`` says, for each promise that was not kept, what happened."""

    def __init__(self, broken: dict[str, str]) -> None:
        super().__init__("\n".join(f"{promise}: {what}" for promise, what in broken.items()))
        self.broken = broken


def check_plugin(plugin: str | Callable[[], Any], tolerance: float | None = None, **trainer_arguments: Any) -> None:
    """Raise ``BrokenPromiseError`` unless an accelerator, training type or precision keeps all promises.

    ``plugin`` is a registered name, a class, or a function that makes a new instance. ``tolerance`` is for plugins
    that give up accuracy on purpose. With several ranks, all call this, in a working folder that they share.
    """
    outcomes = check_promises(plugin, tolerance, **trainer_arguments)
    if broken := {promise: what for promise, what in outcomes if what}:
        raise BrokenPromiseError(broken)


def check_promises(
    plugin: str | Callable[[], Any] | None = None, tolerance: float | None = None, **trainer_arguments: Any
) -> Iterator[tuple[str, str | None]]:
    """Yield each promise, with how it was broken or None. Without ``plugin``, it checks the Trainer's arguments."""
    if not (plugin is None or isinstance(plugin, str) or callable(plugin)):
        raise ConfigurationError(f"Each check needs a new plugin. Pass {type(plugin).__name__} itself, or a function.")
    trial = _Trial(plugin, tolerance, trainer_arguments)
    try:
        for check in (
            trial.teardown,
            trial.weights,
            trial.accumulation,
            trial.clipping,
            trial.evaluation,
            trial.resume,
        ):
            try:
                what = check()
            except Exception as error:
                if trial.strategy.world_size > 1:
                    raise  # The other ranks may be waiting for this one.
                what = f"it raised {type(error).__name__}: {error}"
            yield check.__name__, next(filter(None, trial.strategy.gather_objects(what)), None)
    finally:
        if trial.strategy.is_global_zero:
            shutil.rmtree(trial.folder, ignore_errors=True)


class _PlainLoop(Callback):
    """Runs the hand-written loop in each rank. After a backward pass of its own, a parent could fork no more ranks."""

    def __init__(self, accumulate: int, clip: float | None) -> None:
        self._accumulate, self._clip = accumulate, clip
        self.weights: dict[str, Tensor] = {}

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        self.weights = by_hand(
            _BATCH_SIZE * self._accumulate * trainer.strategy.data_parallel_size, _EPOCHS, self._clip
        )

    def state_dict(self) -> dict[str, Any]:
        return self.weights

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights = state_dict


class _Trial:
    """Each public method is a promise, and returns how it was broken."""

    def __init__(self, plugin: Any, tolerance: float | None, arguments: dict[str, Any]) -> None:
        self._plugin, self._arguments = plugin, arguments
        first = self._trainer()
        self.strategy, self.folder = first.strategy, f".torchere-check-{uuid.uuid4().hex}"
        self._dtype = first.precision_plugin.dtype
        self._tolerance = _TOLERANCES.get(self._dtype, 1e-5) if tolerance is None else tolerance

    def _trainer(self, **arguments: Any) -> Trainer:
        plugin = (
            StrategyRegistry.get(self._plugin) if isinstance(self._plugin, str) else self._plugin and self._plugin()
        )
        plugins: dict[str, Any] = {"plugins": [plugin, *self._arguments.get("plugins", ())]} if plugin else {}
        settings: dict[str, Any] = {
            "quiet": True,
            "logger": False,
            "enable_checkpointing": False,
            "max_epochs": _EPOCHS,
        }
        return Trainer(**self._arguments | plugins | settings | arguments)

    def _weights_of(self, trainer: Trainer) -> Mapping[str, Tensor]:
        """Through a checkpoint, which is the same whatever holds the weights."""
        trainer.save_checkpoint(path := os.path.join(self.folder, f"{trainer.strategy.broadcast(uuid.uuid4())}.ckpt"))
        trainer.strategy.barrier()
        return Problem.load_from_checkpoint(path).state_dict()

    def _against_plain_loop(self, accumulate: int = 1, clip: float | None = None) -> str | None:
        plain = _PlainLoop(accumulate, clip)
        trainer = self._trainer(accumulate_grad_batches=accumulate, gradient_clip_val=clip, callbacks=plain)
        trainer.fit(Problem(), loader(_BATCH_SIZE))
        return _differ("The weights and a plain loop's", self._weights_of(trainer), plain.weights, self._tolerance)

    def teardown(self) -> str | None:
        """It comes first, to see the process as it was before any run."""
        before, trainer = _process_state(self.strategy.root_device), self._trainer()
        trainer.fit(model := Problem(), loader(_BATCH_SIZE))
        self.folder = trainer.strategy.broadcast(self.folder)
        after = _process_state(self.strategy.root_device)
        changed = [
            f"{name} was {was} and is {after[name]}" for name, was in before.items() if after.get(name, was) != was
        ]
        if any(not is_sharded(parameter) and not parameter.is_cpu for parameter in model.parameters()):
            changed.append("the weights are still on the device")
        return "After fit, " + "; ".join(changed) if changed else None

    def weights(self) -> str | None:
        return self._against_plain_loop()

    def accumulation(self) -> str | None:
        return self._against_plain_loop(accumulate=3)

    def clipping(self) -> str | None:
        return self._against_plain_loop(clip=0.3 * LOSS_FACTOR)

    def evaluation(self) -> str | None:
        trainer, model, (inputs, targets) = self._trainer(), Problem(), next(iter(loader(SAMPLES)))
        (logged,) = trainer.test(model, loader(_BATCH_SIZE + 1), verbose=False)
        outputs = trainer.predict(model, loader(_BATCH_SIZE + 1)) or []
        if logged["samples"] != SAMPLES:
            return f"The test saw {logged['samples']:.0f} of {SAMPLES} samples"
        if not logged["dtype is right"]:
            return f"The step did not compute in the precision plugin's dtype, {self._dtype}"
        right = Problem()([inputs]).detach()
        found = {"loss": torch.tensor(logged["loss"])} | (
            {"predictions": torch.cat(outputs)} if trainer.is_global_zero else {}
        )
        expected = {"loss": mse_loss(right, targets), "predictions": right}
        return _differ("The results and one process's", found, expected, self._tolerance)

    def resume(self) -> str | None:
        weights = []
        for seed, path in enumerate((None, os.path.join(self.folder, "1.ckpt"))):
            torch.manual_seed(seed)
            saver = ModelCheckpoint(
                self.folder,
                "{step}",
                save_top_k=0 if path else -1,
                every_n_train_steps=1,
                auto_insert_metric_name=False,
            )
            trainer = self._trainer(callbacks=saver, enable_checkpointing=True)
            trainer.fit(Problem(dropout=0.2), loader(_BATCH_SIZE, shuffle=True), ckpt_path=path)
            weights.append(self._weights_of(trainer))
        return _differ("The weights of a resumed run and an unbroken one's", weights[1], weights[0], tolerance=0)


def _differ(what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> str | None:
    for name, tensor in found.items():
        if tensor.shape != expected[name].shape:
            return f"{what} differ in the shape of {name}: {tuple(tensor.shape)} and {tuple(expected[name].shape)}"
        if not (distance := (tensor.double() - expected[name].double()).abs().max().item()) <= tolerance:
            return f"{what} differ by {distance:.2g} in {name}, where {tolerance:g} is allowed"
    return None


def _process_state(device: torch.device) -> dict[str, Any]:
    return {
        "the default dtype": torch.get_default_dtype(),
        "autocast": torch.amp.autocast_mode.is_autocast_available(device.type)
        and torch.is_autocast_enabled(device.type),
        **matmul_settings(),
        "grad mode": torch.is_grad_enabled(),
        "the number of threads that keep the process alive": sum(not thread.daemon for thread in threading.enumerate()),
    }
