"""Freezing part of a model, and thawing it as training goes on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.checkpoint_format import with_plain_keys
from torchere.errors import ConfigurationError, warn
from torchere.internals.layers import is_batch_norm
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer

Modules = nn.Module | Iterable[Any]
"""A module, or any nesting of collections of them."""

_ALREADY_OPTIMIZED = "The optimizer already holds"


class BaseFinetuning(Callback):
    """Override ``freeze_before_training`` and ``finetune_function``, and use the static methods in them.

    Give the optimizer only the parameters that train from the start.
    """

    _finetuned_epoch: int | None = None
    _tracks_statistics: Mapping[str, bool] = {}
    """Each batch-norm layer's ``track_running_stats``, which freezing changes and the Trainer does not save."""

    def __init__(self) -> None:
        self._start_afresh()

    def freeze_before_training(self, pl_module: Module) -> None:
        """Called in ``setup``, so before ``configure_optimizers``."""
        raise NotImplementedError(f"{type(self).__name__} must define freeze_before_training(pl_module).")

    def finetune_function(self, pl_module: Module, epoch: int, optimizer: Optimizer) -> None:
        """Called as each epoch starts, once for each optimizer."""
        raise NotImplementedError(f"{type(self).__name__} must define finetune_function(pl_module, epoch, optimizer).")

    def _start_afresh(self) -> None:
        self._finetuned_epoch, self._tracks_statistics = None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"finetuned_epoch": self._finetuned_epoch, "tracks_statistics": dict(self._tracks_statistics)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._finetuned_epoch = state_dict.get("finetuned_epoch")
        self._tracks_statistics = state_dict.get("tracks_statistics", {})

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":  # A checkpoint's state is loaded after this.
            self._finetuned_epoch, self._tracks_statistics = None, {}
        self.freeze_before_training(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._restore_tracking(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._restore_tracking(pl_module)  # A subclass may override either hook without calling ours.

    def _restore_tracking(self, module: Module) -> None:
        for name, layer in _batch_norms(module).items():
            layer.track_running_stats = self._tracks_statistics.get(name, layer.track_running_stats)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        with warnings.catch_warnings():
            if self._finetuned_epoch == trainer.current_epoch:  # A resumed epoch, whose groups have been restored.
                warnings.filterwarnings("ignore", _ALREADY_OPTIMIZED)
            for optimizer in trainer.optimizers:
                self.finetune_function(pl_module, trainer.current_epoch, optimizer)
        self._finetuned_epoch = trainer.current_epoch
        self._tracks_statistics = {name: layer.track_running_stats for name, layer in _batch_norms(pl_module).items()}

    @staticmethod
    def flatten_modules(modules: Modules) -> list[nn.Module]:
        """Every module in there that has no children, or has parameters of its own."""
        if isinstance(modules, nn.Module):
            return [part for part in modules.modules() if [*part.parameters(recurse=False)] or not [*part.children()]]
        if not isinstance(modules, Iterable) or isinstance(modules, (str, Tensor)):
            raise ConfigurationError(f"Give modules to freeze or thaw, and not a {type(modules).__name__}.")
        items = modules.values() if isinstance(modules, Mapping) else modules
        return list(dict.fromkeys(part for item in items for part in BaseFinetuning.flatten_modules(item)))

    @staticmethod
    def filter_params(modules: Modules, train_bn: bool = True, requires_grad: bool = True) -> Iterator[nn.Parameter]:
        """The parameters with this ``requires_grad``. Without ``train_bn``, those of batch norm are left out."""
        parts = [part for part in BaseFinetuning.flatten_modules(modules) if train_bn or not is_batch_norm(part)]
        parameters = dict.fromkeys(parameter for part in parts for parameter in part.parameters(recurse=False))
        return (parameter for parameter in parameters if parameter.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Modules) -> None:
        for part in BaseFinetuning.flatten_modules(modules):
            _set_trainable(part, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        """Freeze its own parameters and running statistics, and not its children's."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Modules, train_bn: bool = True) -> None:
        """With ``train_bn``, batch-norm layers are made trainable instead."""
        for part in BaseFinetuning.flatten_modules(modules):
            _set_trainable(part, train_bn and is_batch_norm(part))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of the parameters that are in none of the optimizer's groups."""
        held, given = {parameter for group in optimizer.param_groups for parameter in group["params"]}, list(params)
        new = [parameter for parameter in given if parameter not in held]
        if len(new) < len(given):
            warn(
                f"{_ALREADY_OPTIMIZED} {len(given) - len(new)} of the parameters to add, and they keep their group's "
                "learning rate. In configure_optimizers, pass only those that require a gradient at the start."
            )
        return new

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Modules,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """The new group's rate is ``lr``, or else the first group's over ``initial_denom_lr``."""
        parts = BaseFinetuning.flatten_modules(modules)  # It may be a generator, which can be read only once.
        BaseFinetuning.make_trainable(parts)
        if new := BaseFinetuning.filter_on_optimizer(optimizer, BaseFinetuning.filter_params(parts, train_bn)):
            rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
            optimizer.add_param_group({"params": new, "lr": rate})


def _set_trainable(layer: Any, is_trainable: bool) -> None:
    if is_batch_norm(layer):
        layer.track_running_stats = is_trainable and layer.running_mean is not None
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad = is_trainable


def _batch_norms(module: nn.Module) -> dict[str, Any]:
    return with_plain_keys({f"{name}.": part for name, part in module.named_modules() if is_batch_norm(part)})


def multiplicative(epoch: int) -> float:
    """The default factor by which the backbone's learning rate grows each epoch."""
    return 2.0


class BackboneFinetuning(BaseFinetuning):
    """Freezes the module's ``backbone`` until ``unfreeze_backbone_at_epoch``, and then gives it a parameter group.

    That group's rate starts at ``backbone_initial_lr``, or at ``backbone_initial_ratio_lr`` of the first group's. Each
    later epoch multiplies it by ``lambda_func(epoch + 1)``, with ``should_align`` up to the first group's at most.
    """

    unfreeze_backbone_at_epoch: int = checked(check.whole_number)
    lambda_func: Callable[[int], float] = checked(check.function)
    backbone_initial_ratio_lr: float = checked(check.real_number, least=0)
    backbone_initial_lr: float | None = checked(check.real_number, least=0, optional=True)
    should_align: bool = checked(check.flag)
    initial_denom_lr: float = checked(check.real_number, least=0)
    train_bn: bool = checked(check.flag)
    verbose: bool = checked(check.flag)
    rounding: int = checked(check.whole_number)

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = multiplicative,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        super().__init__()
        self.unfreeze_backbone_at_epoch, self.lambda_func = unfreeze_backbone_at_epoch, lambda_func
        self.backbone_initial_ratio_lr, self.backbone_initial_lr = backbone_initial_ratio_lr, backbone_initial_lr
        self.should_align, self.initial_denom_lr, self.train_bn = should_align, initial_denom_lr, train_bn
        self.verbose, self.rounding = verbose, rounding

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.previous_backbone_lr: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]

    def freeze_before_training(self, pl_module: Module) -> None:
        self.freeze(self._backbone_of(pl_module))

    def finetune_function(self, pl_module: Module, epoch: int, optimizer: Optimizer) -> None:
        if epoch < self.unfreeze_backbone_at_epoch:
            return
        backbone, main_rate = self._backbone_of(pl_module), float(optimizer.param_groups[0]["lr"])
        rate = self.previous_backbone_lr = self._next_rate(epoch, main_rate)
        # A second fit freezes the backbone again, and builds new optimizers, whatever the epoch.
        if epoch == self.unfreeze_backbone_at_epoch or self._finetuned_epoch is None:
            self.unfreeze_and_add_param_group(backbone, optimizer, rate, self.initial_denom_lr, self.train_bn)
        elif groups := [group for group in optimizer.param_groups if {*group["params"]} <= {*backbone.parameters()}]:
            groups[-1]["lr"] = rate
        if self.verbose:
            main, own = round(main_rate, self.rounding), round(rate, self.rounding)
            pl_module.trainer.say(f"The learning rate is {main}, and the backbone's is {own}.")

    def _next_rate(self, epoch: int, main_rate: float) -> float:
        if epoch == self.unfreeze_backbone_at_epoch or self.previous_backbone_lr is None:
            given = self.backbone_initial_lr
            return main_rate * self.backbone_initial_ratio_lr if given is None else given
        rate = float(self.lambda_func(epoch + 1) * self.previous_backbone_lr)
        return min(rate, main_rate) if self.should_align else rate

    def _backbone_of(self, module: Module) -> nn.Module:
        backbone = getattr(module, "backbone", None)
        if not isinstance(backbone, nn.Module):
            raise ConfigurationError(
                f"{type(self).__name__} needs an nn.Module as {type(module).__name__}.backbone. Assign it in __init__, "
                "or subclass BaseFinetuning to choose other layers."
            )
        return backbone
