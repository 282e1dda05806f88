"""One update through DeepSpeed's engine: sending the gradients, and stepping this rank's fragments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import is_partitioned
from torchere.errors import ConfigurationError, warn
from torchere.internals import tensors
from torchere.internals.autograd import gradient_order
from torchere.internals.deepspeed import (
    forget_parameters,
    gradient_shares,
    keeping_gradients_local,
    master_share,
    one_backward_pass,
)
from torchere.strategies.base import Backward, TrainingTypePlugin
from torchere.strategies.deepspeed.engine import StepSignal
from torchere.strategies.deepspeed.fragments import Fragment, FragmentedOptimizer
from torchere.strategies.gradient_shares import GradientShares
from torchere.strategies.optimizer_shards.share import parameters_of
from torchere.strategies.shared_state.gradients import trainable
from torchere.strategies.shared_state.parameters import listed


class ZeroUpdate:
    """Serves one update after another. All ranks make each call together, but for ``add_locally``."""

    def __init__(
        self, engine: Any, signal: StepSignal, optimizer: Optimizer, trained: list[Tensor], strategy: TrainingTypePlugin
    ) -> None:
        self._engine, self._signal, self._strategy = engine, signal, strategy
        fragments = [Fragment.of(parameter, master_share(engine.optimizer, parameter)) for parameter in trained]
        self.fragmented = FragmentedOptimizer(optimizer, fragments)
        self._held = [fragment for fragment in fragments if fragment.master.numel()]
        self._is_partitioned = is_partitioned(trained[0])
        names: dict[Tensor, str] = {parameter: name for name, parameter in strategy.module.named_parameters()}
        self.names = {parameter: names[parameter] for parameter in trained}
        self.holder = GradientShares(self._held[0].master.device if self._held else strategy.root_device).hold(())
        self._used: set[Tensor] = set()
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._used.add) for parameter in trained]
        self._owed_factor = 1.0
        """What the gradients so far are still to be multiplied by."""
        self.is_accumulating = self.is_clipped = self._awaits_step = False

    def untrained(self) -> list[Tensor]:
        """Those that the optimizer would train, but that were frozen or missing when DeepSpeed laid out its buffers."""
        return [p for p in parameters_of(self.fragmented.optimizer) if p.requires_grad and p not in self.names]

    def untrained_error(self) -> ConfigurationError:
        untrained = set(self.untrained())
        names = [name for name, parameter in self._strategy.module.named_parameters() if parameter in untrained]
        return ConfigurationError(
            f"strategy={self._strategy.strategy_name!r} cannot train parameters that were unfrozen or added during "
            f"fit: {listed(names) or 'see the other ranks'}. Give them to the optimizer unfrozen, and freeze them in "
            'on_fit_start until they are wanted. Or use strategy="fsdp" or "ddp_zero1".'
        )

    def order_of(self, loss: Tensor | None) -> list[str]:
        return [] if loss is None else [self.names[leaf] for leaf in gradient_order(loss) if leaf in self.names]

    # Gradients

    def add_locally(self, loss: Tensor | None, backward: Backward) -> None:
        with keeping_gradients_local(self._engine):
            self._differentiate(loss, backward)

    def add_and_send(self, loss: Tensor, backward: Backward, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._differentiate(loss, backward)

    def _differentiate(self, loss: Tensor | None, backward: Backward) -> None:
        if self._awaits_step:
            raise ConfigurationError(
                f"Under strategy={self._strategy.strategy_name!r} no backward pass can follow the clipping of the "
                "gradients. Step the optimizer first, or call its zero_grad."
            )
        self.is_accumulating = True
        if loss is None:
            return
        loss = loss if self._owed_factor == 1 else loss / self._owed_factor
        # Under stage 3 the forward passes have gone through the engine.
        scaled = self._engine.scale(loss if self._is_partitioned else self._engine(lambda: loss))
        try:
            with one_backward_pass(self._engine, scaled):
                backward(scaled)
        except RuntimeError as error:
            if self._is_partitioned and "got [0] but expected shape" in str(error):
                raise ConfigurationError(
                    "The loss uses a parameter that was empty, as under DeepSpeed's stage 3 those of "
                    "module.parameters() are. Read it as an attribute, such as layer.weight, or for an L2 penalty "
                    "use the optimizer's weight_decay."
                ) from error
            raise

    def scale_later(self, factor: float) -> None:
        """Until the last pass, gradients lie in DeepSpeed's own accumulators. So later losses are divided instead."""
        self._owed_factor *= factor

    def send(self) -> None:
        """End the accumulation, and send what ``add_locally`` has kept. All ranks send all parameters, in one order."""
        with trainable(self.names), self._engine.coalesce_grad_reduction():
            for parameter in () if self._is_partitioned else self.names:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    def collect_gradients(self) -> None:
        """Give the fragments their averaged gradients. One that no rank's loss has reached stays None."""
        strategy, used = self._strategy, self._used
        if strategy.agree([len(used) < len(self.names)])[0]:
            flags = strategy.reduce_numbers([p in used for p in self.names], "max", "finding unused parameters")
            used = {parameter for parameter, is_used in zip(self.names, flags, strict=True) if is_used}
        held = [fragment for fragment in self._held if fragment.parameter in used]
        gradients = gradient_shares(self._engine.optimizer, [fragment.parameter for fragment in held])
        for master, gradient in zip((fragment.master for fragment in held), gradients, strict=True):
            master.grad = gradient[: master.numel()].view_as(master).to(master)
        self.holder.hold((fragment.master, fragment.master.grad, 1) for fragment in held)
        if self._owed_factor != 1:
            tensors.multiply_all(list(self.named_gradients().values()), self._owed_factor)
        self._used.clear()
        self._owed_factor, self.is_accumulating, self._awaits_step = 1.0, False, True

    def named_gradients(self) -> dict[str, Tensor]:
        return {self.names[each.parameter]: each.master.grad for each in self._held if each.master.grad is not None}

    def let_go(self) -> None:
        self.holder.hold(())
        for fragment in self._held:
            fragment.master.grad = None

    # The step

    def step(self, step_optimizer: Callable[[], Any]) -> None:
        def on_fragments() -> None:
            with self.fragmented.on_fragments():
                step_optimizer()

        if not self._awaits_step:  # As for any optimizer without gradients, there is nothing to do.
            return
        self._signal.on_step = on_fragments
        self._finish()
        if not self._engine.was_step_applied() and self._strategy.is_global_zero:
            warn("DeepSpeed has skipped an update, because its gradients were not finite. Try a lower learning rate.")

    def discard(self) -> None:
        """Drop gradients that no step has used, as after an overflow. Only its own step resets DeepSpeed's buffers."""
        if self.is_accumulating:
            self.send()
        if self.is_accumulating or self._awaits_step:
            self._finish()

    def _finish(self) -> None:
        """The engine calls the signal, copies the fragments into the weights, and sends those to the other ranks."""
        for fragment in self._held:
            fragment.follow_module()
        self._engine.set_gradient_accumulation_boundary(True)
        self._engine.step()
        self.let_go()
        self._used.clear()
        self._signal.on_step, self._owed_factor = None, 1.0
        self.is_accumulating = self.is_clipped = self._awaits_step = False

    # Between runs

    def precise_weights(self) -> dict[str, Any]:
        rounded = [fragment for fragment in self._held if fragment.parameter.dtype != fragment.master.dtype]
        return {self.names[each.parameter]: (each.start, each.master.to("cpu", copy=True)) for each in rounded}

    def load_precise_weights(self, saved: dict[str, Any]) -> None:
        """Those that another layout of ranks has saved are passed over."""
        for fragment in self._held:
            start, master = saved.get(self.names[fragment.parameter], (None, None))
            if start == fragment.start and master.shape == fragment.master.shape:
                fragment.master.copy_(master)

    def close(self) -> None:
        """Free the device. What a checkpoint needs stays, on the host."""
        if self._engine is None:
            return
        for hook in self._hooks:
            hook.remove()
        self.let_go()
        if not self._is_partitioned:
            self._engine.destroy()
            forget_parameters(self.names)
        for fragment in self._held:
            is_needed = fragment.parameter.dtype != fragment.master.dtype
            fragment.master = fragment.master.to("cpu", copy=True) if is_needed else fragment.master.to("meta")
        self._engine = None
        del self._signal
        self.holder = GradientShares(torch.device("cpu")).hold(())
