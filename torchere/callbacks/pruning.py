"""Pruning a model as it trains, with ``torch.nn.utils.prune``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.utils.hooks import RemovableHandle

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.batches.nesting import is_shared_out
from torchere.callbacks import pruning_masks as masks
from torchere.callbacks.averaged_copy import copy_of
from torchere.callbacks.base import Callback
from torchere.callbacks.pruning_masks import Target
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer

_METHODS: dict[str, Any] = {
    "l1_unstructured": prune.L1Unstructured,
    "random_unstructured": prune.RandomUnstructured,
    "ln_structured": prune.LnStructured,
    "random_structured": prune.RandomStructured,
}
_CONTAINERS = (Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _amount(owner: object, name: str, value: Any) -> Any:
    """An int counts entries, and a float is a fraction of those that are left."""
    if callable(value):
        return value
    if isinstance(value, Integral):
        return check.whole_number(owner, name, value)
    return float(check.real_number(owner, name, value, least=0, most=1))


def _switch(owner: object, name: str, value: Any) -> Any:
    return value if callable(value) else check.flag(owner, name, value)


def _at_epoch(setting: Any, epoch: int) -> Any:
    return setting(epoch) if callable(setting) else setting


class ModelPruning(Callback):
    """Prunes ``amount`` of the remaining weights after each training epoch, or after each validation run.

    ``pruning_fn`` names one of torch's methods, or is a subclass of its ``BasePruningMethod``. ``amount``,
    ``apply_pruning`` and ``use_lottery_ticket_hypothesis`` may be functions of the epoch. The last one resets the
    pruned parameters to their first values, or with ``resample_parameters`` to new ones. With
    ``make_pruning_permanent``, checkpoints and the trained model have zeros in place of masks.
    """

    PARAMETER_NAMES: tuple[str, ...] = ("weight", "bias")

    amount: Any = checked(_amount)

    def __init__(
        self,
        pruning_fn: Callable[..., Any] | str,
        parameters_to_prune: Sequence[Target] | None = (),
        parameter_names: list[str] | None = None,
        use_global_unstructured: bool = True,
        amount: int | float | Callable[[int], int | float] = 0.5,
        apply_pruning: bool | Callable[[int], bool] = True,
        make_pruning_permanent: bool = True,
        use_lottery_ticket_hypothesis: bool | Callable[[int], bool] = True,
        resample_parameters: bool = False,
        pruning_dim: int | None = None,
        pruning_norm: int | None = None,
        verbose: int = 0,
        prune_on_train_epoch_end: bool = True,
    ) -> None:
        self._use_global_unstructured = check.flag(self, "use_global_unstructured", use_global_unstructured)
        self.pruning_fn = self._checked_method(pruning_fn, pruning_dim, pruning_norm)
        self._given_parameters = list(parameters_to_prune or ())
        if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in self._given_parameters):
            check.reject(self, "parameters_to_prune", parameters_to_prune, 'give pairs such as (layer, "weight").')
        names = [parameter_names] if isinstance(parameter_names, str) else parameter_names or self.PARAMETER_NAMES
        if not all(name in self.PARAMETER_NAMES for name in names):
            check.reject(self, "parameter_names", names, f"choose from {', '.join(self.PARAMETER_NAMES)}.")
        self._parameter_names = list(names)
        self.amount = amount
        self._apply_pruning = _switch(self, "apply_pruning", apply_pruning)
        self._make_pruning_permanent = check.flag(self, "make_pruning_permanent", make_pruning_permanent)
        self._resets = _switch(self, "use_lottery_ticket_hypothesis", use_lottery_ticket_hypothesis)
        self._resample_parameters = check.flag(self, "resample_parameters", resample_parameters)
        self._verbose = check.choice(self, "verbose", verbose, (0, 1, 2))
        self._prune_on_train_epoch_end = check.flag(self, "prune_on_train_epoch_end", prune_on_train_epoch_end)
        self._load_hook: RemovableHandle | None = None
        self._start_afresh()

    def _checked_method(self, given: Any, dim: int | None, norm: Any) -> Any:
        """The method's class for global pruning, and otherwise a function that prunes one parameter."""
        if isinstance(given, type) and issubclass(given, prune.BasePruningMethod):
            if not self._use_global_unstructured:
                check.reject(self, "pruning_fn", given, "a class of your own needs use_global_unstructured=True.")
            method: Any = given
        elif isinstance(given, str) and given.lower() in _METHODS:
            method = _METHODS[given.lower()]
        else:
            check.reject(self, "pruning_fn", given, f"give a subclass of BasePruningMethod, or one of {[*_METHODS]}.")
        options = {}
        if dim is not None or method in (prune.LnStructured, prune.RandomStructured):
            options["dim"] = check.whole_number(self, "pruning_dim", dim, least=-torch.inf)
        if norm is not None or method is prune.LnStructured:
            options["n"] = norm if norm in ("fro", "nuc") else check.real_number(self, "pruning_norm", norm)
        if not self._use_global_unstructured:
            taken = options.keys() & inspect.signature(method).parameters
            return partial(method.apply, **{name: options[name] for name in taken})
        if getattr(method, "PRUNING_TYPE", None) != "unstructured":
            check.reject(self, "pruning_fn", given, "this is not unstructured, so pass use_global_unstructured=False.")
        return method

    def _start_afresh(self) -> None:
        self._module: Module | None = None
        self._parameters_to_prune: Sequence[Target] = ()
        self._first_values: dict[str, Tensor] | None = None
        self._final_masks: dict[str, Any] | None = None
        """As training left them, before they were removed."""
        self._before_early_end: dict[str, Any] | None = None
        """Masks and values from before the pruning of an epoch that was cut short. A resume goes back to them."""
        self._is_resumed = False
        self._attention_outputs: list[nn.Module] = []

    # What is pruned

    def filter_parameters_to_prune(self, parameters_to_prune: Sequence[Target] = ()) -> Sequence[Target]:
        """Override this to leave some out."""
        return parameters_to_prune

    @staticmethod
    def sanitize_parameters_to_prune(
        pl_module: nn.Module, parameters_to_prune: Sequence[Target] = (), parameter_names: Sequence[str] = ()
    ) -> Sequence[Target]:
        """The given pairs, once checked. Without any, every layer's parameters of these names."""
        possible = list(dict.fromkeys(masks.targets_in(pl_module).values()))
        if not parameters_to_prune:
            layers = [target for target in possible if not isinstance(target[0], _CONTAINERS)]
            names = parameter_names or ModelPruning.PARAMETER_NAMES
            return [target for name in names for target in layers if target[1] == name]
        for pair in parameters_to_prune:
            if not isinstance(pair, (tuple, list)) or tuple(pair) not in possible:
                raise ConfigurationError(
                    f"parameters_to_prune holds {pair!r}, which is no parameter of this {type(pl_module).__name__}. "
                    'Give pairs of one of its layers and a name, such as (model.layer, "weight").'
                )
        return [(layer, name) for layer, name in parameters_to_prune]

    def _find_parameters(self, module: Module) -> None:
        found = self.sanitize_parameters_to_prune(module, self._given_parameters, self._parameter_names)
        self._parameters_to_prune = list(self.filter_parameters_to_prune(found))
        if not self._parameters_to_prune:
            raise ConfigurationError(f"{type(self).__name__} has found nothing to prune. Pass parameters_to_prune.")

    def _by_key(self) -> dict[str, Target]:
        assert self._module is not None
        chosen = set(self._parameters_to_prune)
        return {key: target for key, target in masks.targets_in(self._module).items() if target in chosen}

    # The hooks

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._remove_load_hook()
        self._load_hook = pl_module.register_load_state_dict_pre_hook(masks.fit_to_state)
        if stage == "fit":
            self._start_afresh()
            self._module = pl_module
            if not overrides(pl_module, "configure_model", Module):  # That builds the layers after this hook.
                self._find_parameters(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._begin(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._begin(trainer, pl_module)  # A subclass may override either hook without calling ours.

    def _begin(self, trainer: Trainer, module: Module) -> None:
        """By now the layers exist, and all ranks have the same values."""
        self._refuse_shards(module)
        self._module = module
        if not self._parameters_to_prune:
            self._find_parameters(module)
        if self._resets and self._first_values is None:
            parameters = {key: masks.parameter_of(*target) for key, target in self._by_key().items()}
            self._first_values = {key: value.detach().to("cpu", copy=True) for key, value in parameters.items()}
        self._attention_outputs = [
            part.out_proj for part in module.modules() if isinstance(part, nn.MultiheadAttention)
        ]

    def _refuse_shards(self, module: Module) -> None:
        if any(map(is_shared_out, module.parameters())):
            raise ConfigurationError(
                f"{type(self).__name__} compares whole parameters, which strategy="
                f'{module.trainer.strategy.strategy_name!r} has sharded. Use strategy="ddp" or "ddp_zero1".'
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        self._undo_early_end(pl_module)
        masks.refresh(self._attention_outputs)  # Attention reads this layer's weights, and never calls it.

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._undo_early_end(pl_module)
        masks.refresh(self._attention_outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._undo_early_end(pl_module)
        if self._prune_on_train_epoch_end:
            self._prune_if_due(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._prune_on_train_epoch_end and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._prune_if_due(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._final_masks = masks.save(pl_module)
        if self._make_pruning_permanent:
            self.make_pruning_permanent(pl_module)

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._remove_load_hook()
        with torch.no_grad():  # The module may have left its device. A tensor with a graph would also stop deepcopy.
            masks.refresh(pl_module.modules())

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._remove_load_hook()

    def _remove_load_hook(self) -> None:
        if self._load_hook:
            self._load_hook.remove()
        self._load_hook = None

    # Pruning

    def _prune_if_due(self, trainer: Trainer, module: Module) -> None:
        epoch = trainer.current_epoch
        if not _at_epoch(self._apply_pruning, epoch) or not (amount := _at_epoch(self.amount, epoch)):
            return
        self._begin(trainer, module)  # A hook may have added this callback to a running Trainer.
        first, *_ = pruners = _pruners(trainer)
        if trainer.epoch_is_cut_short and first._before_early_end is None:
            targets = [target for each in pruners for target in each._parameters_to_prune]
            first._before_early_end = masks.save(module, in_full=targets)
        self.apply_pruning(_amount(self, "amount", amount))
        if _at_epoch(self._resets, epoch):
            self.apply_lottery_ticket_hypothesis()
        trainer.strategy.copy_module_state()  # Each rank has drawn its own random masks and values.
        masks.refresh(module.modules())

    def apply_pruning(self, amount: int | float) -> None:
        masks.refresh({layer for layer, _ in self._parameters_to_prune})
        if self._use_global_unstructured:
            options = {"amount": amount} if "amount" in inspect.signature(self.pruning_fn).parameters else {}
            prune.global_unstructured(self._parameters_to_prune, self.pruning_fn, **options)
        else:
            for layer, name in self._parameters_to_prune:
                self.pruning_fn(layer, name=name, amount=amount)
        if self._verbose:
            self._report()

    def _report(self) -> None:
        assert self._module is not None
        found = {key: mask for key, target in self._by_key().items() if (mask := masks.mask_of(*target)) is not None}
        counts = {key: (int((mask == 0).sum()), mask.numel()) for key, mask in found.items()}
        total = sum(zeros for zeros, _ in counts.values()), sum(size for _, size in counts.values())
        for name, (zeros, size) in {"the chosen parameters": total, **(counts if self._verbose == 2 else {})}.items():
            self._module.trainer.say(f"Pruned so far in {name}: {zeros:,} of {size:,} entries ({zeros / size:.2%}).")

    @torch.no_grad()
    def apply_lottery_ticket_hypothesis(self) -> None:
        """Reset the values. The masks stay."""
        assert self._first_values is not None
        layers = dict.fromkeys(layer for layer, _ in self._parameters_to_prune) if self._resample_parameters else {}
        redrawn = {layer: _redrawn(layer) for layer in layers if hasattr(layer, "reset_parameters")}
        for key, (layer, name) in self._by_key().items():
            values = redrawn[layer].get_parameter(name) if layer in redrawn else self._first_values[key]
            masks.parameter_of(layer, name).copy_(values)

    def make_pruning_permanent(self, module: nn.Module) -> None:
        """Replace every mask in the module by zeros in the parameter."""
        masks.remove_masks(module)

    # Checkpoints. A Trainer may have several of these callbacks, which one ``state_key`` could not tell apart.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        for key in ("state_dict", "current_model_state") if self._make_pruning_permanent else ():
            masks.fold_masks(pl_module, checkpoint.get(key, {}))
        if "optimizer_states" in checkpoint and pl_module is self._module and self is _pruners(trainer)[0]:
            checkpoint["pruning"] = {
                "masks": masks.save(pl_module) if self._final_masks is None else self._final_masks,
                "before_early_end": self._before_early_end,
                "first_values": [each._first_values for each in _pruners(trainer)],
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if "pruning" not in checkpoint or self is not _pruners(trainer)[0]:
            return
        self._refuse_shards(pl_module)
        saved = checkpoint["pruning"]
        masks.restore(pl_module, saved["masks"])
        self._before_early_end, self._is_resumed = saved["before_early_end"], True
        for each, values in zip(_pruners(trainer), saved["first_values"], strict=False):
            each._first_values = values

    def _undo_early_end(self, module: Module) -> None:
        """Called once a resumed run goes on with that epoch. One with nothing left to train stays pruned."""
        if self._is_resumed:
            masks.restore(module, self._before_early_end or {})
            self._before_early_end, self._is_resumed = None, False


def _pruners(trainer: Trainer) -> list[ModelPruning]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelPruning)]


def _redrawn(layer: nn.Module) -> nn.Module:
    """An unpruned copy with new values, drawn on the CPU so that they do not depend on the device."""
    copy: Any = copy_of(layer)
    masks.remove_masks(copy)
    copy.cpu().reset_parameters()
    return copy  # type: ignore[no-any-return]
