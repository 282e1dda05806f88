"""Distributed data parallelism on torch's DistributedDataParallel."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchere.distributed import collective_log, collectives
from torchere.errors import ConfigurationError
from torchere.internals.ddp import has_averaged_all_gradients, remove_gradient_hooks, show_to_compiler
from torchere.internals.modules import buffer_slots
from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import CheckpointIO
from torchere.registry import Registry
from torchere.strategies.base import Backward, Step
from torchere.strategies.ddp.wrapper import LossWrapper
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.launchers import Launcher

# DDP would apply these around a forward pass, which does not go through it here.
_NOT_SERVED = {
    "mixed_precision": "Use Trainer(precision=...).",
    "device_ids": "Use Trainer(devices=...).",
    "output_device": "Use Trainer(devices=...).",
    "process_group": "Updates are weighed over all ranks, so gradients are averaged over all of them.",
    "device_mesh": "Updates are weighed over all ranks, so gradients are averaged over all of them.",
}


class DDPStrategy(DistributedStrategy):
    """One process for each device, each with the whole model; gradients are averaged during backward.

    ``ddp_comm_hook``, wrapped by ``ddp_comm_wrapper``, is registered with ``ddp_comm_state``. Other keywords
    go to ``DistributedDataParallel``.

    Steps run on the plain module, and only the loss passes through DDP, just before the backward pass that
    synchronises. So evaluation, skipped batches and manual optimisation start no collective by surprise.
    """

    strategy_name = "ddp"

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        launcher: Launcher | str | None = None,
        start_method: str | None = None,
        ddp_comm_state: Any = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            process_group_backend,
            timeout,
            launcher,
            start_method,
        )
        for name in ddp_kwargs:
            if name in _NOT_SERVED or name not in inspect.signature(DistributedDataParallel.__init__).parameters:
                advice = _NOT_SERVED.get(name, "It is no keyword of DistributedDataParallel either.")
                raise ConfigurationError(f"{type(self).__name__} does not take {name}. {advice}")
        if ddp_comm_hook is None and (ddp_comm_wrapper or ddp_comm_state is not None):
            raise ConfigurationError("ddp_comm_wrapper and ddp_comm_state need a ddp_comm_hook.")
        # Without views, DDP would keep every gradient twice.
        self.ddp_kwargs: dict[str, Any] = {"gradient_as_bucket_view": True} | ddp_kwargs
        self.ddp_comm_state = ddp_comm_state
        self.ddp_comm_hook = ddp_comm_hook
        self.ddp_comm_wrapper = ddp_comm_wrapper
        self._ddp: Any = None

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("ddp", cls)
        registry.register("ddp_spawn", cls, "ddp, with ranks started by spawning", launcher="spawn")
        registry.register("ddp_fork", cls, "ddp, with ranks started by forking, for notebooks", launcher="fork")
        registry.alias("ddp_notebook", "ddp_fork")
        for allowed, description in ((True, "ddp, where steps may"), (False, "ddp, where no step may")):
            name = f"ddp_find_unused_parameters_{str(allowed).lower()}"
            registry.register(name, cls, f"{description} leave parameters unused", find_unused_parameters=allowed)

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        self._build_wrapper(self.ddp_kwargs)
        return optimizers

    def _build_wrapper(self, options: dict[str, Any]) -> None:
        self._frozen = [parameter for parameter in self.module.parameters() if not parameter.requires_grad]
        self._wrapper = LossWrapper(self.module, self.root_device)
        self.model = self._ddp = ddp = DistributedDataParallel(self._wrapper, **options)
        # DDP would overwrite buffers between our forward and backward passes, which still need them.
        shared = set(self.shared_buffers() if ddp.broadcast_buffers else ())
        slots = ((buffers, name) for buffers in map(buffer_slots, self.module.modules()) for name in buffers)
        self._buffer_slots: list[tuple[Any, str]] = [
            (buffers, name) for buffers, name in slots if buffers[name] in shared
        ]
        ddp.broadcast_buffers = False
        if hook := self.ddp_comm_hook:
            ddp.register_comm_hook(self.ddp_comm_state, self.ddp_comm_wrapper(hook) if self.ddp_comm_wrapper else hook)
        # A hook may compress the votes, and on a GPU the host would have to wait to read them.
        self._sends_votes_with_gradients = hook is None and self.root_device.type == "cpu"
        self._must_record_graph = ddp.static_graph

    def _take_in_thawed_parameters(self) -> None:
        """DDP averages only those that were trainable when it was built."""
        paused = [parameter for parameter in self._wrapper.averaged.values() if not parameter.requires_grad]
        for parameter in paused:  # By toggle_optimizer.
            parameter.requires_grad_(self._ddp.find_unused_parameters)
        remove_gradient_hooks(self._ddp)
        self._build_wrapper(self.ddp_kwargs | {"init_sync": False})
        for parameter in paused:
            parameter.requires_grad_(False)

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        # torch.compile then cuts its graphs at DDP's buckets, so that sending gradients overlaps backward.
        show_to_compiler(self._ddp)
        try:
            return super().run_step(step, args)
        finally:
            show_to_compiler(None)

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        if self._must_record_graph:  # Its first backward pass must synchronise. Averaging twice is harmless.
            self.synchronize(loss, backward, ())
        else:
            super().accumulate(loss, backward)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        if self._frozen and any(parameter.requires_grad for parameter in self._frozen):
            self._take_in_thawed_parameters()
        ddp, wrapper = self._ddp, self._wrapper
        self._must_record_graph = False
        is_sent = self._sends_votes_with_gradients and wrapper.carry(votes)
        if loss is None:
            loss = wrapper.empty_loss(touch_all=ddp.static_graph or not ddp.find_unused_parameters)
        collective_log.note("averaging gradients")
        backward(ddp(loss))
        if not has_averaged_all_gradients(ddp):
            raise self._unused_parameters(loss)
        if self._buffer_slots:
            collectives.copy_from(0, (buffers[name] for buffers, name in self._buffer_slots))
        return wrapper.sums(self.world_size)[: len(votes)] if is_sent else self.agree(votes)

    def _unused_parameters(self, loss: Tensor) -> ConfigurationError:
        names = self._wrapper.unreached_by(loss)
        listed = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
        return ConfigurationError(
            f"These parameters got no gradient in this step: {listed or 'some frozen during training'}. "
            'If that is intended, use strategy="ddp_find_unused_parameters_true", or freeze them before '
            "training with requires_grad_(False)."
        )

    def teardown(self) -> None:
        if self._ddp is not None:
            remove_gradient_hooks(self._ddp)  # A traceback may keep the wrapper alive into the next run.
            self._ddp = None
            del self._wrapper, self._buffer_slots
        super().teardown()
