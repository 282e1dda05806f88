"""Sharded optimizer state and gradients, on fairscale."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.distributed import collectives, process_group
from torchere.distributed.agreement import agree_and_compare
from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError
from torchere.internals.fairscale import limit_gradients_under_way, remove_gradient_hooks
from torchere.strategies.base import Backward
from torchere.strategies.optimizer_shards import OptimizerShardingStrategy

_GRADIENTS_UNDER_WAY = 6

GRADIENT_IS_WITH_OWNER = "_gradient_is_with_owner"
"""An attribute of each parameter whose ``grad`` is None on all ranks but one."""


class DDPShardedStrategy(OptimizerShardingStrategy):
    """Each rank has the whole model, and only its share of the gradients and of the optimizer's state."""

    strategy_name = "ddp_sharded"
    supports_manual_optimization = False  # A second backward pass would average the first one's gradients again.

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
        from fairscale.nn import ShardedDataParallel

        (optimizer,) = optimizers
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if len({parameter.dtype for parameter in self._parameters if parameter.requires_grad}) > 1:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} needs all trained parameters in one dtype. Convert them, "
                'or use strategy="ddp".'
            )
        sharded: Any = self.shard_optimizer(optimizer)
        self._optimizer = sharded
        self._own = {parameter for group in sharded.optim.param_groups for parameter in group["params"]}
        for parameter in self._parameters:
            vars(parameter)[GRADIENT_IS_WITH_OWNER] = True
        passthrough = nn.Identity()  # As in ddp, only the loss passes through the wrapper.
        passthrough.module = self.module
        # With buckets, optimizer.zero_grad() would cut the gradients loose from them, and train silently wrong.
        self.model = self._wrapper = ShardedDataParallel(
            passthrough, sharded, broadcast_buffers=False, sync_models_at_startup=False, reduce_buffer_size=0
        )
        limit_gradients_under_way(self._wrapper, _GRADIENTS_UNDER_WAY)
        self._wrapper.refresh_trainable()  # It copies all weights, which in the first step would be held twice.
        return [sharded]

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        with self._wrapper.no_sync():
            super().accumulate(loss, backward)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        """fairscale sends each gradient as it appears, which is safe only if all appear, in one order on all ranks."""
        if sum(len(group["params"]) for group in self._optimizer.param_groups) != len(self._parameters):
            raise ConfigurationError(
                f"Parameters were added to the optimizer, which strategy={self.strategy_name!r} cannot follow. Put "
                'them in from the start, frozen until they are wanted, or use strategy="ddp_zero1".'
            )
        trained = {parameter: index for index, parameter in enumerate(self._parameters) if parameter.requires_grad}
        order = [] if loss is None else [trained[leaf] for leaf in leaves_of(loss) if leaf in trained]
        sums, all_alike = agree_and_compare(self.agree, self.world_size, votes, order)
        if loss is not None and all_alike and len(order) == len(trained):
            backward(self._wrapper(loss))
        else:
            self.accumulate(loss, backward)
            self._send_all(list(trained))
        self.copy_module_state(parameters=False)
        return sums

    def _send_all(self, trained: list[Tensor]) -> None:
        has_gradient = torch.tensor([parameter.grad is not None for parameter in trained], device="cpu")
        is_used = collectives.reduce(has_gradient.int(), "max", process_group.host_group()).tolist()
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        self._wrapper(None)
        self._wrapper.reduce()
        for parameter, used in zip(trained, is_used, strict=True):
            parameter.grad = parameter.grad if used else None

    def agree_on_overflow(self, parameters: Iterable[Tensor]) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not self.agree([bool(gradients)])[0]:
            return
        if not gradients:  # The scaler must have something to look at, on every rank.
            others = next(parameter for parameter in self._parameters if parameter not in self._own)
            gradients = [torch.zeros_like(others)]
            others.grad = gradients[0]
        overflows = ~nn.utils.get_total_norm(gradients, float("inf")).isfinite()  # It stays on the device: no wait.
        gradients[0].masked_fill_(collectives.reduce(overflows.int(), "max", None).bool(), torch.inf)

    def clip_grad_norm(self, optimizer: Optimizer, parameters: Iterable[Tensor], max_norm: float) -> None:
        # OSS.clip_grad_norm would remember which parameters had a gradient in the first update.
        own = [parameter for parameter in parameters if parameter.grad is not None]
        gradients: Any = [parameter.grad for parameter in own] or [torch.zeros((), device=self.root_device)]
        total = collectives.reduce(nn.utils.get_total_norm(gradients).double().square(), "sum", None).sqrt()
        nn.utils.clip_grads_with_norm_(own, max_norm, total)

    def teardown(self) -> None:
        if wrapper := vars(self).pop("_wrapper", None):
            remove_gradient_hooks(wrapper)
            for parameter in self._parameters:
                parameter.data = parameter.data.clone()  # Out of fairscale's flat buffer.
                del vars(parameter)[GRADIENT_IS_WITH_OWNER]
            self._optimizer.buckets.clear()  # The Trainer keeps the optimizer.
        super().teardown()
