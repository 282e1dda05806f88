"""Optimizers that draw random numbers, as for Langevin noise or stochastic rounding."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from torchere.distributed import collectives, process_group
from torchere.strategies.optimizer_shards.stand_in import StandIn
from torchere.strategies.shared_state import SharedParameters

Closure = Callable[[], Any] | None


class RandomSteps:
    """Each rank has random numbers of its own, so such a step would part the weights. All then take rank 0's.

    Only an optimizer's first step is watched, which spares the others a collective.
    """

    def __init__(self, device: torch.device, shared: SharedParameters) -> None:
        self._device, self._shared = device, shared
        self._is_random: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()

    def step(self, optimizer: Optimizer, step: Callable[[Closure], Any], closure: Closure) -> Any:
        if optimizer in self._is_random:
            result = step(closure)
        else:
            result, has_drawn = self._watched(step, closure)
            (ranks,) = process_group.meet("an optimizer's first step", [has_drawn])
            self._is_random[optimizer] = ranks > 0 and not isinstance(optimizer, StandIn)  # That sends its weights.
        if self._is_random[optimizer]:
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            collectives.copy_from(0, filter(own.__contains__, self._shared.by_name.values()))
        return result

    def _watched(self, step: Callable[[Closure], Any], closure: Closure) -> tuple[Any, bool]:
        """What the closure draws, as for dropout, does not count."""
        states = [self._random_state()]

        def watched_closure() -> Any:
            assert closure is not None
            states.append(self._random_state())
            loss = closure()
            states.append(self._random_state())
            return loss

        result = step(closure and watched_closure)
        states.append(self._random_state())
        return result, states[::2] != states[1::2]

    def _random_state(self) -> list[list[int]]:
        on_device = [] if self._device.type == "cpu" else [torch.get_device_module(self._device).get_rng_state()]
        return [state.tolist() for state in (torch.get_rng_state(), *on_device)]
