"""The Fabric: what a hand-written loop calls."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.data.distributed_loader import LoaderSettings
from torchere.data.transfer import Transfer
from torchere.devices import has_streams
from torchere.errors import ConfigurationError, WrongType
from torchere.fabric import training as trainings
from torchere.fabric.checkpoints import Checkpoints, Filters
from torchere.fabric.loader import FabricLoader
from torchere.fabric.module import FabricModule, is_wrapped
from torchere.fabric.process import FabricProcess
from torchere.fabric.training import Training
from torchere.internals.layers import is_batch_norm
from torchere.internals.optimizers import mark_as_watched_by_schedulers
from torchere.loggers.writing import save_all
from torchere.meta_device import pending
from torchere.module import Module
from torchere.optimization.managed import ManagedOptimizer, unwrapped
from torchere.plugins.io.base import Location
from torchere.plugins.io.shares import gathered
from torchere.trainer.transfers import moves_plainly


class Fabric(FabricProcess):
    """Runs a hand-written loop on any accelerator, strategy and precision. docs/fabric.md explains it."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._trainings: list[Training] = []
        self._set_up: list[tuple[Any, Any]] = []
        """Each optimizer and loader as the user gave it, with what stands for it now."""
        self._unused_strategy = self.strategy
        self._share = 1.0
        self._checkpoints = Checkpoints(self.accelerator, self._trainings, self._in_use)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass may keep its loop in ``run``, which then starts the ranks as ``launch`` does."""
        super().__init_subclass__(**kwargs)
        if run := vars(cls).get("run"):
            cls.run = wraps(run)(lambda self, *args, **kwargs: self._run_method(run, args, kwargs))  # type: ignore[method-assign]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """For a subclass to override."""

    def _run_method(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run(self, *args, **kwargs) if self._is_launched else self.launch(_call_run, *args, **kwargs)

    # Setting up

    def setup(
        self, module: nn.Module, *optimizers: Optimizer, scheduler: Any = None, move_to_device: bool = True
    ) -> Any:
        """The module to use from now on; with optimizers, a tuple of all that was passed, in that order."""
        wrapped = self._set_up_module(module, move_to_device)
        managed = self._set_up_optimizers(wrapped._training, optimizers) if optimizers else []
        wrapped._training.forget_unsharded_parameters()
        if not optimizers:
            wrapped._training.show_shapes()
        self.call("on_after_setup", fabric=self, module=wrapped)
        return (wrapped, *managed, *([] if scheduler is None else [scheduler])) if optimizers else wrapped

    def setup_module(self, module: nn.Module, move_to_device: bool = True) -> FabricModule:
        wrapped: FabricModule = self.setup(module, move_to_device=move_to_device)
        return wrapped

    def _set_up_module(self, module: nn.Module, move_to_device: bool) -> FabricModule:
        if not isinstance(module, nn.Module):
            raise WrongType(f"setup takes an nn.Module first, and got a {type(module).__name__}.")
        if is_wrapped(module) or any(module is each.module for each in self._trainings):
            raise ConfigurationError("This module has been set up already. Use what that call returned.")
        if not move_to_device and any(parameter.device != self.device for parameter in module.parameters()):
            raise ConfigurationError(f"move_to_device=False: a module runs on {self.device}. Leave that out.")
        self._start()
        accelerator = self.accelerator
        if self._trainings:  # A training type serves one module, and the precision plugin's loss scale serves all.
            accelerator = copy.copy(accelerator)
            accelerator.training_type_plugin = copy.copy(self._unused_strategy)
        else:
            self._unused_strategy = copy.copy(self.strategy)
        self.say(pending.what_is_initialised(module))
        self._trainings.append(training := Training(module, accelerator))
        if isinstance(module, Module):
            module._fabric = self
            self.callbacks += [] if any(module is callback for callback in self.callbacks) else [module]
        return FabricModule(training)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """For optimizers that were built on the parameters of a module from ``setup_module``."""
        managed: dict[Optimizer, Any] = {}
        for training in self._trainings:
            if own := [each for each in optimizers if each not in managed and training.owns(each)]:
                managed.update(zip(own, self._set_up_optimizers(training, own), strict=True))
        if not optimizers or len(managed) < len(optimizers):
            raise ConfigurationError(
                "setup_optimizers takes optimizers of the parameters of a module that setup_module has returned. Build "
                "them after that call, or pass both to setup."
            )
        return managed[optimizers[0]] if len(optimizers) == 1 else tuple(map(managed.get, optimizers))

    def _set_up_optimizers(self, training: Training, optimizers: Any) -> list[Any]:
        for optimizer in optimizers:
            if is_wrapped(optimizer) or self._in_use(optimizer) is not optimizer:
                raise ConfigurationError("This optimizer has been set up already. Use what that call returned.")
            if not isinstance(optimizer, Optimizer):
                raise WrongType(
                    f"Expected an optimizer, and got a {type(optimizer).__name__}. Pass a scheduler by name."
                )
        final = training.add_optimizers(optimizers)
        holders = [each.strategy.gradient_holder(own) for each in self._trainings for own in each.optimizers]
        self.precision_plugin.track_gradients(holders)
        managed: list[Any] = [ManagedOptimizer(own, partial(self._step, training), training.zero_grad) for own in final]
        for each in managed:
            mark_as_watched_by_schedulers(each)
        self._set_up += zip(optimizers, managed, strict=True)
        return managed

    def optimizers_of(self, module: nn.Module) -> list[Any]:
        """Those that were set up for it, as they were returned."""
        own = [optimizer for each in self._trainings if each.module is module for optimizer in each.optimizers]
        return [managed for _, managed in self._set_up if any(unwrapped(managed) is optimizer for optimizer in own)]

    def setup_dataloaders(
        self, *dataloaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Loaders whose batches are shared out among the ranks, and moved to the device."""
        if not dataloaders or any(map(is_wrapped, dataloaders)):
            raise ConfigurationError("setup_dataloaders takes at least one loader, and each only once.")
        self._start()
        device = self.strategy.batch_device if move_to_device else torch.device("cpu")
        settings = LoaderSettings(
            name="loader",
            limit=lambda: 1.0,
            training=True,
            may_shard=use_distributed_sampler,
            device=device,
            transfer=_transfer(self, move_to_device),
            trainer=self,
            least_piece=self._least_batch_size,
        )
        loaders = [FabricLoader(loader, settings, self.accelerator, self._rounds) for loader in dataloaders]
        self._set_up += zip(dataloaders, loaders, strict=True)
        return loaders[0] if len(loaders) == 1 else loaders

    def _least_batch_size(self) -> int:
        """Batch normalisation refuses to train on a single sample."""
        return 1 + any(is_batch_norm(layer) for each in self._trainings for layer in each.module.modules())

    def _in_use(self, given: Any) -> Any:
        return next((wrapper for original, wrapper in reversed(self._set_up) if original is given), given)

    # One update

    def backward(
        self, tensor: Tensor, *args: Any, model: Any = None, weight: float | Tensor | None = None, **kwargs: Any
    ) -> None:
        """In place of ``tensor.backward()``. The ranks' losses are weighed by the sizes of their batches.

        ``weight`` is how many terms this rank's loss is the mean of, if not its samples: its tokens, for one.
        ``model`` is not needed, since the loss shows which modules it depends on.
        """
        if self.strategy.data_parallel_size > 1:
            self._rounds.joint_calls += 1
            self._share = self._rounds.share_of_loss(None if weight is None else float(weight))
            tensor = tensor if self._share == 1 else tensor * self._share
        differentiate = (lambda loss: loss.backward(*args, **kwargs)) if args or kwargs else Tensor.backward
        trainings.backward(self._trainings, self.precision_plugin, tensor, differentiate)

    @contextmanager
    def no_backward_sync(self, module: FabricModule, enabled: bool = True) -> Iterator[None]:
        """Backward passes within this do not average the module's gradients, which saves time while accumulating."""
        training = self._training_of(module, "no_backward_sync")
        before, training.averages = training.averages, training.averages and not enabled
        try:
            yield
        finally:
            training.averages = before

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Any,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's true gradients to ``clip_val``, or by ``max_norm``, which returns their norm."""
        if (clip_val is None) == (max_norm is None):
            raise ConfigurationError("clip_gradients takes either clip_val or max_norm.")
        training, own = self._training_of(module, "clip_gradients"), unwrapped(self._in_use(optimizer))
        if max_norm is None:
            return training.clip(own, float(clip_val or 0), None)
        norm = training.clip(own, max_norm, float(norm_type))
        norm = None if norm is None else gathered(norm)
        # Under a loss scale, overflows are ordinary, and the step is skipped.
        if error_if_nonfinite and not self.precision_plugin.scales_loss and norm is not None and not norm.isfinite():
            raise RuntimeError(f"The gradients' norm is {norm.item()}. To go on, pass error_if_nonfinite=False.")
        return norm

    def _training_of(self, module: Any, method: str) -> Training:
        for training in self._trainings:
            if any(training.module is part or training is vars(part).get("_training") for part in module.modules()):
                return training
        raise WrongType(f"{method} takes a module that this Fabric has set up. Call fabric.setup first.")

    def _step(self, training: Training, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        losses: list[Any] = []

        def on_all_ranks() -> Any:
            """A line search must see one loss, or the ranks would take different steps."""
            losses.append(loss := closure and closure())
            training.finish_gradients()
            if not isinstance(loss, Tensor) or self.strategy.data_parallel_size == 1:
                return loss
            (total,) = self.strategy.sum_data_parallel([loss.item() * self._share])
            return loss.new_tensor(total / self.strategy.data_parallel_size)

        for other in self._trainings if len(self._trainings) > 1 else ():  # An optimizer may span several modules.
            if other is not training and other.owns(optimizer):
                other.finish_gradients()
        training.step(optimizer, closure and on_all_ranks, **kwargs)
        if self.callbacks:
            self.call("on_after_optimizer_step", strategy=self.strategy, optimizer=optimizer)
        return losses[0] if losses else None

    # Checkpoints: all ranks call each of these together

    def save(self, path: Location, state: Mapping[str, Any], filter: Filters | None = None) -> None:
        """Write plain state for each module, optimizer, loader or other value.

        ``filter`` gives, for some keys, a function of a name and a value that says which entries to keep.
        """
        self._together()
        if self.is_global_zero:
            save_all(self.loggers)  # So that the logs reach as far as the checkpoint does.
        self._checkpoints.save(path, state, filter or {})

    def load(
        self,
        path: Location,
        state: dict[str, Any] | None = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Restore the objects in ``state``, and replace its plain values. Returns what else the file holds."""
        self._together()
        return self._checkpoints.load(path, {} if state is None else state, strict, weights_only)

    def load_raw(self, path: Location, obj: Any, strict: bool = True, *, weights_only: bool | None = None) -> None:
        """Give a module or an optimizer a bare ``state_dict`` from ``torch.save``, or a module safetensors."""
        self._together()
        self._checkpoints.load_raw(path, obj, strict, weights_only)

    def save_pretrained(
        self, folder: Location, module: nn.Module, model: Any = None, merge_adapters: bool = False
    ) -> None:
        """As the Trainer's, for a module that has been set up."""
        from torchere.pretrained import save_pretrained

        self._together()
        training = self._training_of(module, "save_pretrained")
        save_pretrained(training.strategy, training.module, model, folder, merge_adapters)


def _transfer(fabric: Fabric, moves: bool) -> Transfer:
    """Unlike a Trainer's, it converts nothing: the module does that, to what it is given."""
    strategy = fabric.strategy
    if not moves:
        return Transfer(move=lambda batch: batch)
    return (
        Transfer()
        if moves_plainly(strategy) and has_streams(strategy.batch_device.type)
        else Transfer(move=strategy.batch_to_device)
    )


def _call_run(fabric: Fabric, *args: Any, **kwargs: Any) -> Any:
    return fabric.run(*args, **kwargs)
