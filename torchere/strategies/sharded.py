"""Sharded optimizer state and gradients, on fairscale."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.distributed import collectives, process_group
from torchere.distributed.agreement import agree_and_compare
from torchere.errors import ConfigurationError
from torchere.internals.autograd import gradient_order
from torchere.internals.fairscale import limit_gradients_under_way, remove_gradient_hooks
from torchere.strategies.base import Backward, Step
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.gradient_shares import clip_by_norm, spread_overflow
from torchere.strategies.optimizer_shards import OptimizerShardingStrategy
from torchere.strategies.optimizer_shards.share import parameters_of
from torchere.strategies.parameter_checks import only_optimizer, refuse_lazy, refuse_sparse
from torchere.strategies.shared_state.gradients import trainable

_GRADIENTS_UNDER_WAY = 6

GRADIENT_IS_WITH_OWNER = "_gradient_is_with_owner"
"""An attribute of each parameter whose ``grad`` is None on all ranks but one."""


class DDPShardedStrategy(OptimizerShardingStrategy):
    """Each rank has the whole model, and only its share of the gradients and of the optimizer's state."""

    strategy_name = "ddp_sharded"
    supports_manual_optimization = False  # A second backward pass would average the first one's gradients again.
    hides_gradients = True
    _shares_gradients = True

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if not find_spec("fairscale"):
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} needs fairscale. Run pip install 'torchere[fairscale]', or use "
                'strategy="ddp_zero1" or "fsdp", which need only torch.'
            )
        super().assign_devices(devices, num_nodes)

    def sharded_optimizer(self, groups: list[dict[str, Any]], make_local: Callable[..., Optimizer]) -> Any:
        from fairscale.optim import OSS

        return OSS(groups, make_local)

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        optimizer = only_optimizer(optimizers, self.strategy_name)
        refuse_lazy(self.module, self.strategy_name)
        return [self._wrap_for(optimizer)]

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._release_wrapper()
        return self._wrap_for(optimizer)

    def _wrap_for(self, optimizer: Optimizer) -> Optimizer:
        from fairscale.nn import ShardedDataParallel

        self._parameters = parameters_of(optimizer)
        self._shared_parameters.optimizers.add(optimizer)
        if len({parameter.dtype for parameter in self._parameters if parameter.requires_grad}) > 1:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} needs all trained parameters in one dtype. Convert them, "
                'or use strategy="ddp".'
            )
        sharded: Any = self.shard_optimizer(optimizer)
        sharded.optim.after_step = self._return_to_buckets
        self._optimizer = sharded
        self._own = set(parameters_of(sharded.optim))
        for parameter in self._parameters:
            vars(parameter)[GRADIENT_IS_WITH_OWNER] = True
        passthrough = nn.Identity()  # As in ddp, only the loss passes through the wrapper.
        passthrough.module = self.module
        self.model = self._wrapper = ShardedDataParallel(
            passthrough,
            sharded,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,  # optimizer.zero_grad() would cut the gradients loose from buckets, in silence.
            auto_refresh_trainable=False,
        )
        limit_gradients_under_way(self._wrapper, _GRADIENTS_UNDER_WAY)
        self._refresh()  # It copies all weights, which in the first step would be held twice.
        return sharded  # type: ignore[no-any-return]

    def _refresh(self) -> None:
        """fairscale moves the trainable parameters into flat buckets, one for each rank, and sends only those."""
        refuse_sparse(self.module, self.strategy_name)
        self._wrapper.refresh_trainable()
        self._in_buckets = {parameter: parameter.data for parameter in self._parameters if parameter.requires_grad}

    def _return_to_buckets(self) -> None:
        """A hook or an optimizer that assigns to ``parameter.data`` takes it out of its bucket."""
        for parameter, place in self._in_buckets.items():
            if parameter.data_ptr() != place.data_ptr():
                if (parameter.shape, parameter.dtype) != (place.shape, place.dtype):
                    name = next((name for name, p in self.module.named_parameters() if p is parameter), "a parameter")
                    raise ConfigurationError(
                        f"The shape or dtype of {name} was changed in place, which strategy={self.strategy_name!r} "
                        "cannot follow. Assign a new nn.Parameter, and replace trainer.optimizers."
                    )
                parameter.data = place.copy_(parameter.data)

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        if step.name == "training_step" and not self._is_uneven:
            self._shared_parameters.share_before_step()
        return super().run_step(step, args)

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        with self._wrapper.no_sync():
            super().accumulate(loss, backward)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        """fairscale sends each gradient as it appears, which is safe only if all appear, in one order on all ranks."""
        if list(map(id, parameters_of(self._optimizer))) != list(map(id, self._parameters)):
            raise ConfigurationError(
                f"Parameters were added to the optimizer, or replaced, which strategy={self.strategy_name!r} cannot "
                'follow. Put them in from the start, frozen until they are wanted, or use strategy="ddp_zero1".'
            )
        trained = {parameter: index for index, parameter in enumerate(self._parameters) if parameter.requires_grad}
        order = [] if loss is None else [trained[leaf] for leaf in gradient_order(loss) if leaf in trained]
        is_usual = loss is not None and len(order) == len(trained) and self._are_in_buckets(trained)
        has_changed = self._shared_parameters.have_changed() or self._shared_buffers.have_changed()
        sums, all_alike = agree_and_compare(self.agree, self.world_size, votes, (order, is_usual, has_changed))
        if is_usual and all_alike:
            backward(self._wrapper(loss))
        else:
            self.accumulate(loss, backward)
            self._send_all()
        if all_alike and not has_changed and type(self).copy_module_state is DistributedStrategy.copy_module_state:
            self._shared_buffers.copy_from(0, any_changed=False)  # Without asking the ranks again what has changed.
        else:
            self.copy_module_state(parameters=False)
        return sums

    def _are_in_buckets(self, trained: Iterable[Tensor]) -> bool:
        return list(map(id, trained)) == list(map(id, self._in_buckets))

    def _send_all(self) -> None:
        """A frozen parameter is sent too if it has a gradient on any rank, as from earlier in the update."""
        own = [[p.grad is not None for p in self._parameters], [p.requires_grad for p in self._parameters]]
        flags = torch.tensor(own, dtype=torch.int32, device="cpu")
        is_used, is_trainable = collectives.reduce(flags, "max", process_group.host_group()).tolist()
        sent = {p: used for p, used, free in zip(self._parameters, is_used, is_trainable, strict=True) if used or free}
        if not self._are_in_buckets(sent):
            with trainable(sent):
                self._refresh()
        if not sent:
            return
        for parameter in sent:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        self._wrapper(None)
        self._wrapper.reduce()
        for parameter, used in sent.items():
            parameter.grad = parameter.grad if used else None

    def agree_on_overflow(self, parameters: Iterable[Tensor]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not self.agree([bool(gradients)])[0]:
            return
        if not gradients:  # The scaler must have something to look at, on every rank.
            others = next(parameter for parameter in self._parameters if parameter not in self._own)
            gradients = [torch.zeros_like(others)]
            others.grad = gradients[0]
        spread_overflow(gradients, self.root_device)

    def clip_grad_norm(self, optimizer: Optimizer, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        # OSS.clip_grad_norm would remember which parameters had a gradient in the first update.
        return clip_by_norm(parameters, max_norm, self.root_device)

    def teardown(self) -> None:
        self._release_wrapper()
        super().teardown()

    def _release_wrapper(self) -> None:
        if wrapper := vars(self).pop("_wrapper", None):
            remove_gradient_hooks(wrapper)
            for parameter in self._parameters:
                parameter.data = parameter.data.clone()  # Out of fairscale's flat buffer.
                del vars(parameter)[GRADIENT_IS_WITH_OWNER]
            self._optimizer.buckets.clear()  # The Trainer keeps the optimizer.
            self._optimizer.optim.after_step = None
            self._in_buckets = {}
