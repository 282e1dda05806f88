"""NVIDIA Apex's automatic mixed precision."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.errors import ConfigurationError
from torchere.internals.apex import unpatch_torch
from torchere.internals.modules import state_dict_hooks
from torchere.internals.tensors import multiply_all
from torchere.plugins.precision.base import MixedPrecisionPlugin
from torchere.registry import Registry

_NATIVE = {"O0": "32-true", "O1": "16-mixed", "O2": "16-mixed", "O3": "16-true"}


class ApexMixedPrecisionPlugin(MixedPrecisionPlugin):
    """NVIDIA Apex, at ``amp_level`` O0 to O3. Other keywords go to ``amp.initialize``.

    Gradients stay scaled until the update, as with torch's scaler, so that they can be accumulated and
    averaged first. What Apex patches is put back after each run, and the module then holds the master weights.
    """

    scales_loss = True
    needs_originals = True

    def __init__(self, amp_level: str = "O2", **amp_options: Any) -> None:
        if not isinstance(amp_level, str) or amp_level not in _NATIVE:
            raise ConfigurationError(f"amp_level={amp_level!r}: choose from {', '.join(_NATIVE)}, with the letter O.")
        for name in amp_options.keys() & {"models", "optimizers", "opt_level"}:
            check.reject(
                self, name, amp_options[name], "leave it out. The level is amp_level, and the rest the Trainer's."
            )
        if amp_options.get("loss_scale") not in (None, "dynamic") and not isinstance(amp_options["loss_scale"], str):
            check.real_number(self, "loss_scale", amp_options["loss_scale"], least=0)
        self.amp_level = amp_level
        self.amp_options = {"verbosity": 0} | amp_options
        self.precision = _NATIVE[amp_level]
        self.dtype = torch.float32 if amp_level == "O0" else torch.float16
        if amp_options.get("loss_scale", "dynamic" if amp_level in ("O1", "O2") else 1.0) != "dynamic":
            self.promises_not_made = ("overflow",)  # With a fixed loss scale, Apex skips no step.
        self._module: nn.Module | None = None
        self._weights: dict[Optimizer, list[Tensor]] = {}  # The module's own, where an optimizer may hold masters.
        self._skips: dict[Optimizer, bool] = {}  # For those that are unscaled, and have yet to step.
        self._state_after_run: dict[str, Any] = {}
        self._latest_module: int | None = None  # Its id.

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("apex", cls, "NVIDIA Apex, at amp_level O2 unless told otherwise")

    @property
    def amp(self) -> Any:
        try:
            return import_module("apex.amp")
        except ImportError as error:
            raise ConfigurationError(
                f'precision="apex" needs apex.amp, which cannot be imported ({error}). NVIDIA has removed it: the '
                "last Apex that has it is the tag 25.05 of github.com/NVIDIA/apex, and PyPI's apex is something "
                f"else. Or use precision={self.precision!r}, torch's own counterpart of {self.amp_level}."
            ) from error

    def assign_device(self, device: torch.device) -> None:
        if self.amp and device.type != "cuda":
            raise ConfigurationError(
                f'precision="apex" cannot run on the {device.type} accelerator. Use precision={self.precision!r}.'
            )
        self._state_after_run = {}  # Another Trainer's.

    def connect(self, module: nn.Module, optimizers: list[Optimizer]) -> list[Optimizer]:
        if self._latest_module != id(module):
            self._state_after_run = {}
        self._module, self._latest_module = module, id(module)
        self._weights = {optimizer: list(self.main_params(optimizer)) for optimizer in optimizers}
        self._unpatched = [(part, vars(part).get("forward"), {*state_dict_hooks(part)}) for part in module.modules()]
        self._frozen = [weight for weights in self._weights.values() for weight in weights if not weight.requires_grad]
        # Apex casts a model's inputs in its forward, and a step may well call self.net and not self.
        networks = list(_networks(module))
        self.amp.initialize(networks, list(optimizers) or None, opt_level=self.amp_level, **self.amp_options)
        if self._state_after_run:
            self.amp.load_state_dict(self._state_after_run["scalers"])
        for optimizer in optimizers:
            optimizer.zero_grad()  # On which Apex makes the master weights.
            vars(optimizer)["zero_grad"] = partial(self._zero_grad, optimizer)
        self._on_load = module.register_load_state_dict_post_hook(self._take_up_loaded_weights)
        return optimizers

    def _zero_grad(self, optimizer: Optimizer, set_to_none: bool = True) -> None:
        """Apex's own takes no argument, and fails on gradients that are views of DDP's buckets."""
        for tensor in (*self._weights[optimizer], *self.main_params(optimizer)):
            tensor.grad = None

    def _masters(self) -> Iterator[tuple[Tensor, Tensor]]:
        for optimizer, weights in self._weights.items():
            pairs = zip(self.main_params(optimizer), weights, strict=False)
            yield from ((master, weight) for master, weight in pairs if master is not weight)

    def _take_up_loaded_weights(self, module: nn.Module, incompatible_keys: Any) -> None:
        for master, weight in self._masters():
            master.data.copy_(weight.data)

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        with self.amp.scale_loss(loss, list(self._weights), delay_unscale=True) as scaled:
            differentiate(scaled)

    def gradients(self, optimizer: Optimizer) -> list[Tensor]:
        if optimizer in self._skips:
            return super().gradients(optimizer)
        return [weight.grad for weight in self._weights[optimizer] if weight.grad is not None]

    def unscale(self, optimizer: Optimizer) -> None:
        if optimizer in self._skips:
            return
        if self.amp_level == "O2" and any(weight.grad is not None for weight in self._frozen):
            raise ConfigurationError(
                'A parameter was unfrozen during the fit. At amp_level="O2" Apex has no master weight for it, and '
                'would leave its gradient scaled. Use amp_level="O1", or precision="16-mixed".'
            )
        step, scale = vars(optimizer).get("step"), self._scale()
        with self.amp.scale_loss(torch.zeros(()), [optimizer]):
            pass  # Leaving it unscales, updates the scale, and on overflow swaps step() for one that does nothing.
        self._skips[optimizer] = vars(optimizer).get("step") is not step
        waiting = [grad for other in self._weights if other not in self._skips for grad in self.gradients(other)]
        if waiting and self._scale() != scale:
            multiply_all(waiting, self._scale() / scale)

    def _scale(self) -> float:
        return float(self.amp.state_dict()["loss_scaler0"]["loss_scale"])

    def optimizer_step(self, optimizer: Optimizer, step: Callable[[], Any]) -> bool:
        self.unscale(optimizer)
        step()
        return not self._skips.pop(optimizer)

    def state_dict(self) -> dict[str, Any]:
        if self._module is None:
            return self._state_after_run
        return {"scalers": self.amp.state_dict(), "masters": [master.detach().cpu() for master, _ in self._masters()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.amp.load_state_dict(state_dict["scalers"])
        for (master, _), saved in zip(self._masters(), state_dict["masters"], strict=False):
            master.data.copy_(saved)

    def teardown(self) -> None:
        if self._module is None or not hasattr(self, "_on_load"):
            return
        self._state_after_run = self.state_dict()
        self._on_load.remove()
        for network in _networks(self._module):
            network.float()
        for master, weight in self._masters():
            weight.data.copy_(master.data)
        for part, forward, hooks in self._unpatched:
            vars(part).pop("forward", None)
            vars(part).update({"forward": forward} if forward else {})
            for key in state_dict_hooks(part).keys() - hooks:
                del state_dict_hooks(part)[key]
        if self.amp_level == "O1":
            unpatch_torch()
        del self._on_load, self._unpatched, self._frozen
        self._module, self._weights, self._skips = None, {}, {}


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    """The submodules with weights that a step calls."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _networks(child)
        elif any(True for _ in child.parameters()):
            yield child
