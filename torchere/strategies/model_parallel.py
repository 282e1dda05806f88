"""Tensor parallelism within FSDP, on a grid of ranks."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.nesting import is_sharded, local_part
from torchere.computed import computed
from torchere.distributed import process_group
from torchere.errors import ConfigurationError, NotStarted, warn
from torchere.plugins.io.shares import copies_of
from torchere.registry import Registry
from torchere.strategies.base import SHARDED_ROOT, Backward
from torchere.strategies.fsdp import FSDPStrategy
from torchere.strategies.fsdp.options import checked_size
from torchere.strategies.fsdp.root import Root
from torchere.strategies.gradient_shares import GradientShares, clip_by_norm, spread_overflow
from torchere.unsupported import PIPELINES, refuse


class ModelParallelStrategy(FSDPStrategy):
    """Neighbouring ranks split each layer and share a batch; such groups train on different batches, as under fsdp.

    The module splits itself in ``configure_model``, by ``self.device_mesh["tensor_parallel"]`` and, if it likes,
    ``["data_parallel"]``. ``parallelize_fn(module, device_mesh)`` may do that in its place. If neither does, a model of
    transformers is split by its own plan. What is then still whole on the data-parallel ranks is sharded as fsdp does.

    A size of ``"auto"`` is what the other leaves; if both are, each node is one tensor-parallel group. Other keywords
    go to ``FSDPStrategy``.
    """

    strategy_name = "model_parallel"

    def __init__(
        self,
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        parallelize_fn: Callable[[Any, Any], Any] | None = None,
        **fsdp_options: Any,
    ) -> None:
        if any(name.startswith("pipeline") for name in fsdp_options):
            refuse("pipeline parallelism", PIPELINES)
        for name in fsdp_options.keys() & {"shard_group_size", "state_dict_type"}:
            check.reject(self, name, fsdp_options[name], "its sizes and save_distributed_checkpoint decide that.")
        is_distributed = check.flag(self, "save_distributed_checkpoint", save_distributed_checkpoint)
        super().__init__(
            state_dict_type="sharded" if is_distributed else "full",
            process_group_backend=process_group_backend,
            timeout=timeout,
            **fsdp_options,
        )
        self._data_size = checked_size(self, "data_parallel_size", data_parallel_size, ("auto",))
        self._tensor_size = checked_size(self, "tensor_parallel_size", tensor_parallel_size, ("auto",))
        self.parallelize_fn = check.function(self, "parallelize_fn", parallelize_fn, optional=True)

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("model_parallel", cls, "Tensor parallelism within each node, and fsdp across nodes")

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        super().assign_devices(devices, num_nodes)
        data_size = self.data_parallel_size if self._data_size == "auto" else self._data_size
        if data_size * self.tensor_parallel_size != self.world_size:
            raise ConfigurationError(
                f"data_parallel_size={self._data_size!r} times tensor_parallel_size={self._tensor_size!r} must be the "
                f"job's {self.world_size} ranks. Change those sizes, or the Trainer's devices or num_nodes."
            )
        if self.cpu_offload and data_size == 1:
            raise ConfigurationError("cpu_offload=True moves FSDP's shards, and data_parallel_size=1 leaves none.")

    # The grid

    @property
    def tensor_parallel_size(self) -> int:
        if self._tensor_size != "auto":
            return int(self._tensor_size)
        return max(1, len(self.devices) if self._data_size == "auto" else self.world_size // self._data_size)

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.tensor_parallel_size)

    @property
    def data_parallel_rank(self) -> int:
        return self.global_rank // self.tensor_parallel_size

    @property
    def data_parallel_group(self) -> Any:
        return self._mesh.get_group("data_parallel")

    @computed
    def device_mesh(self) -> Any:
        if not process_group.has_joined() or not self.devices:
            raise NotStarted("There is no device mesh until the ranks have started. Use it in configure_model.")
        return self._mesh

    @property
    def _axes(self) -> dict[str, int] | None:
        return {"data_parallel": self.data_parallel_size, "tensor_parallel": self.tensor_parallel_size}

    def setup_distributed(self) -> None:
        super().setup_distributed()
        _ = self._mesh  # All ranks must make it together, and users' code may ask for it on only some.

    # Set-up

    def is_configured(self, module: nn.Module) -> bool:
        return SHARDED_ROOT in vars(module)

    def shard_parameters(self) -> None:
        if not self.is_configured(self.module):
            self._split_layers()
        self._holders: WeakKeyDictionary[Optimizer, GradientShares] = WeakKeyDictionary()
        super().shard_parameters()

    def _split_layers(self) -> None:
        module = self.module
        if self.parallelize_fn and self.parallelize_fn(module, self._mesh) not in (module, None):
            raise ConfigurationError("parallelize_fn must change the module in place, and return that or None.")
        if self.tensor_parallel_size > 1 and not any(map(is_sharded, module.parameters())):
            from torchere.hugging_face.tensor_parallel import split_by_own_plans

            split_by_own_plans(module, self._mesh["tensor_parallel"])
        is_split = any(is_sharded(p) and "tensor_parallel" in _axes_of(p) for p in module.parameters())
        if self.tensor_parallel_size > 1 and not is_split and self.is_global_zero:
            warn(
                f"No layer of {type(module).__name__} is split, so {self.tensor_parallel_size} ranks repeat the same "
                'work. Call parallelize_module with self.device_mesh["tensor_parallel"] in configure_model, or use '
                'strategy="fsdp".'
            )

    def _fully_shard(self, layer: nn.Module, **overrides: Any) -> None:
        mesh = self._mesh["data_parallel"]
        if self.data_parallel_size > 1:
            for parameter in layer.parameters():  # Each group has split the weights of its own first rank.
                if is_sharded(parameter) and not parameter.is_meta and "data_parallel" not in _axes_of(parameter):
                    dist.broadcast(local_part(parameter), group=mesh.get_group(), group_src=0)
            super()._fully_shard(layer, mesh=mesh)
        elif isinstance(layer, Root):  # With nothing to gather, the parameters stay as they are.
            super()._fully_shard(layer, mesh=mesh, ignored_params=set(layer.parameters()))

    # Parameters lie on different meshes, or on none, which torch's operations on several tensors do not allow.

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        sums = super().synchronize(loss, backward, votes)
        parameter: Any
        for parameter in filter(is_sharded, self.module.parameters()) if self.data_parallel_size == 1 else ():
            layout = parameter.placements
            if (gradient := parameter.grad) is not None and gradient.placements != layout:  # FSDP would see to it.
                parameter.grad = gradient.redistribute(placements=layout)
        return sums

    def gradient_holder(self, optimizer: Optimizer) -> Any:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if optimizer not in self._holders:
            self._holders[optimizer] = GradientShares(parameters[0].device)
        shares = ((local_part(p), local_part(p.grad), copies_of(p)) for p in parameters if p.grad is not None)
        return self._holders[optimizer].hold(shares)

    def agree_on_overflow(self, parameters: Iterable[Tensor]) -> None:
        spread_overflow([parameter.grad for parameter in parameters], self.root_device)

    def clip_grad_norm(self, optimizer: Optimizer, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        return clip_by_norm(parameters, max_norm, self.root_device)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():
            return super().optimizer_step(optimizer, closure, **kwargs)

    def zero_grad(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._let_go_of_gradients()
        super().zero_grad(optimizer, *args, **kwargs)

    def release_gradients(self) -> None:
        self._let_go_of_gradients()
        super().release_gradients()

    def _let_go_of_gradients(self) -> None:
        for holder in self._holders.values():
            holder.hold(())

    def teardown(self) -> None:
        vars(self).pop("_holders", None)
        super().teardown()


def _axes_of(sharded: Any) -> tuple[str, ...]:
    return sharded.device_mesh.mesh_dim_names or ()
