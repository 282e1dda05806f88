"""A user's module as a hand-written loop calls it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import map_tensors
from torchere.checkpoint_format import with_plain_keys
from torchere.fabric.training import Training
from torchere.internals.compiler import uncompiled_name
from torchere.module import Module
from torchere.strategies import Step

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class FabricModule(nn.Module):
    """Calls go through the precision and the training type. Other attributes are those of the user's ``module``."""

    module: nn.Module
    _training: Training
    _steps: dict[str, Step]

    def __init__(self, training: Training) -> None:
        super().__init__()
        self.module, self.training = training.module, training.module.training
        vars(self).update(_training=training, _steps={})
        for name in ("__call__", *(_STEPS if isinstance(training.module, Module) else ())):
            self.mark_forward_method(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def mark_forward_method(self, method: str | Callable[..., Any]) -> None:
        """Have another method of the module, such as ``generate``, run as ``forward`` does."""
        name = method if isinstance(method, str) else method.__name__
        getattr(self.module, name)
        context = self._training.precision.context_of("train")
        self._steps[name] = Step(
            f"{name} of Fabric", partial(_call, name, self.module), context, call_on=partial(_call, name)
        )

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        training = self._training
        training.stop_showing_shapes()
        output = training.accelerator.run_step(self._steps[name], (training.precision.convert_input((args, kwargs)),))
        # The loss is computed outside the precision's context, against targets that nothing has converted.
        return output if training.precision.dtype is torch.float32 else map_tensors(output, _in_default_dtype)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._training.stop_showing_shapes()
        state = self.module.state_dict(*args, **kwargs)
        return state if args or "destination" in kwargs else with_plain_keys(state)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        own = {uncompiled_name(name): name for name in self.module.state_dict()}
        is_plain = all(name == plain for plain, name in own.items())
        named = state_dict if is_plain else {own.get(name, name): value for name, value in state_dict.items()}
        if not self._training.strategy.shards_parameters:
            return self.module.load_state_dict(named, strict, assign)
        outcomes: list[Any] = []
        noting = self.module.register_load_state_dict_post_hook(lambda _, keys: outcomes.append(keys))
        with noting, self._training.loading_weights():  # A strategy may replace the entries of what it is given.
            self._training.strategy.load_module_state(copy.copy(named), strict)
        return outcomes[-1]

    def zero_grad(self, set_to_none: bool = True) -> None:
        training = self._training
        for optimizer in training.optimizers if training.strategy.hides_gradients else ():
            training.zero_grad(optimizer)
        self.module.zero_grad(set_to_none)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        self._training.warn_of_hidden_gradients()
        return self.module.named_parameters(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_steps", ()):
            return partial(self._run, name)
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "training") or "_training" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy, as for an average of the weights, is one of the user's module."""
        return _itself, (self.module,)


def is_wrapped(value: object) -> bool:
    """Whether a Fabric's ``setup`` or ``setup_dataloaders`` has returned this."""
    from torchere.fabric.loader import FabricLoader
    from torchere.optimization.managed import ManagedOptimizer

    return type(value) in (FabricModule, FabricLoader, ManagedOptimizer)


def _call(name: str, module: nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
    return getattr(module, name)(*arguments[0], **arguments[1])


def _in_default_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def _itself(module: nn.Module) -> nn.Module:
    return module
