"""Sharded parameters, on torch's FSDP2."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.nesting import is_sharded, map_tensors
from torchere.devices import has_streams
from torchere.distributed import collective_log, collectives, process_group
from torchere.distributed.agreement import agree_and_compare
from torchere.errors import ConfigurationError
from torchere.hugging_face.generation import generate_in_step
from torchere.internals.modules import convert_tensors
from torchere.internals.tensors import is_view
from torchere.meta_device import pending
from torchere.plugins.io import mapped, shards, stored
from torchere.plugins.io.base import load_through
from torchere.plugins.io.shares import copy_share, gathered, share_like
from torchere.plugins.io.tied_weights import converted_state
from torchere.registry import Registry
from torchere.strategies.base import SHARDED_ROOT, Backward, Step, writes_on_rank_zero
from torchere.strategies.distributed import UNEVEN_COLLECTIVE, DistributedStrategy
from torchere.strategies.fsdp.live_parameters import LiveParameters, explaining_shards_in_loss, refuse_unsharded
from torchere.strategies.fsdp.mixed_precision import autocast_dtype, left_in_float32, policy_for
from torchere.strategies.fsdp.options import checked_policy, checked_shard_options, checked_size
from torchere.strategies.fsdp.root import LEFT_TO_ROOT, Root
from torchere.strategies.fsdp.units import Policy, chosen_by, units_of
from torchere.strategies.optimizer_shards import trial
from torchere.strategies.parameter_checks import (
    different_parameters_error,
    refuse_lazy,
    refuse_sparse,
    warn_of_outsiders,
)
from torchere.strategies.recomputation import recompute_in_backward

M = TypeVar("M", bound=nn.Module)


class FSDPStrategy(DistributedStrategy):
    """Each rank has only its share of the parameters, gradients and optimizer state.

    The submodules of ``auto_wrap_policy`` are gathered one at a time, and the rest for the whole of a step. Those of
    ``activation_checkpointing_policy`` compute their activations again in backward. ``cpu_offload`` keeps the shares
    on the host. With ``state_dict_type="sharded"`` each rank writes its own. ``shard_group_size`` neighbouring ranks,
    or those of a ``"node"``, share one copy of the model, where by default all do. Other keywords go to
    ``DistributedStrategy``, and ``shard_options`` to torch's ``fully_shard``.

    The module stays sharded after the run.
    """

    strategy_name = "fsdp"
    runs_originals = False
    shards_parameters = True
    supports_manual_optimization = False
    supports_closures = False
    can_hand_over = False

    def __init__(
        self,
        *,
        auto_wrap_policy: Policy | None = None,
        activation_checkpointing_policy: Policy | None = None,
        cpu_offload: bool = False,
        state_dict_type: str = "full",
        shard_options: dict[str, Any] | None = None,
        shard_group_size: int | str | None = None,
        **distributed_options: Any,
    ) -> None:
        for name in distributed_options.keys() - inspect.signature(DistributedStrategy).parameters.keys():
            fix = "it takes no such argument. Those of torch's fully_shard go into shard_options."
            check.reject(self, name, distributed_options[name], fix)
        super().__init__(**distributed_options)
        self.auto_wrap_policy = checked_policy(self, "auto_wrap_policy", auto_wrap_policy)
        self.activation_checkpointing_policy = checked_policy(
            self, "activation_checkpointing_policy", activation_checkpointing_policy
        )
        self.cpu_offload = check.flag(self, "cpu_offload", getattr(cpu_offload, "offload_params", cpu_offload))
        self.state_dict_type = check.choice(self, "state_dict_type", state_dict_type, ("full", "sharded"))
        self.shard_options = checked_shard_options(self, shard_options, self.cpu_offload)
        self.shard_group_size = checked_size(self, "shard_group_size", shard_group_size, ("node", None))

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("fsdp", cls)
        registry.register("fsdp_cpu_offload", cls, "fsdp, with the shares kept on the host", cpu_offload=True)

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        super().assign_devices(devices, num_nodes)
        if self.world_size % self._ranks_per_copy:
            raise ConfigurationError(
                f"shard_group_size={self.shard_group_size!r} does not divide the job's {self.world_size} ranks. Choose "
                "a size that does, such as the number of devices in a node."
            )

    @property
    def needs_every_rank_to_step(self) -> bool:
        return self.data_parallel_size > 1

    @property
    def _ranks_per_copy(self) -> int:
        return len(self.devices) if self.shard_group_size == "node" else self.shard_group_size or self.world_size

    @property
    def _axes(self) -> dict[str, int] | None:
        """Those of the grid that the ranks form, unless all are in one row."""
        copies = self.world_size // self._ranks_per_copy
        return {"replicate": copies, "shard": self._ranks_per_copy} if copies > 1 else None

    @property
    def _mesh(self) -> Any:
        backend = self.process_group_backend or "gloo"
        return process_group.sharding_mesh(self.root_device, backend, self.timeout, self._axes)

    # Set-up

    def check_module(self, module: nn.Module) -> None:
        if not isinstance(vars(module).get(SHARDED_ROOT), Root):  # One that an earlier run has sharded so is welcome.
            super().check_module(module)

    def model_to_device(self) -> None:
        """The module may not fit. ``shard`` moves it, a part at a time."""

    def shard(self, layer: M) -> M:
        if not hasattr(layer, "reshard"):
            refuse_lazy(layer, self.strategy_name)
            convert_tensors(layer, lambda tensor: tensor.to(self.root_device) if _is_whole(tensor) else tensor)
            collectives.copy_from(0, filter(_is_whole, chain(layer.parameters(), layer.buffers())))
            self._fully_shard(layer)
        return layer

    def _fully_shard(self, layer: nn.Module, **overrides: Any) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        offload: Any = {"offload_policy": CPUOffloadPolicy(pin_memory=has_streams(self.root_device.type))}
        options = {"mesh": self._mesh} | (offload if self.cpu_offload else {}) | self.shard_options
        layer.register_forward_hook(_without_view)
        fully_shard(layer, **options | self._precision_options(layer) | overrides)

    def _precision_options(self, unit: nn.Module) -> dict[str, Any]:
        is_ours_to_choose = "mp_policy" not in self.shard_options and not isinstance(unit, Root)
        if not is_ours_to_choose or (left := left_in_float32(unit, self.compute_dtype)) is None:
            return {}
        ignored = {*self.shard_options.get("ignored_params", ()), *left}
        vars(unit)[LEFT_TO_ROOT] = {name for name, parameter in unit.named_parameters() if parameter in ignored}
        return {"mp_policy": policy_for(self.compute_dtype), "ignored_params": ignored}

    def shard_parameters(self) -> None:
        if SHARDED_ROOT not in vars(self.module):
            vars(self.module)[SHARDED_ROOT] = self._shard_the_rest()
        self.model = self._root = vars(self.module)[SHARDED_ROOT]
        if self._root.layout != self._axes:
            raise ConfigurationError(
                f"An earlier run has sharded this {type(self.module).__name__} in another layout than strategy="
                f"{self.strategy_name!r} has. Save a checkpoint, and load that into a new module."
            )
        self._root.return_to_device()
        self._live = LiveParameters(self._root, self.module, self.strategy_name)
        if type(self.module).to is not nn.Module.to and not self.cpu_offload:  # It may move tensors of its own.
            self.module.to(self.root_device)

    def _shard_the_rest(self) -> Root:
        refuse_lazy(self.module, self.strategy_name)
        for layer in self._layers("activation_checkpointing_policy"):
            recompute_in_backward(layer)
        self._layers("auto_wrap_policy")
        for unit in units_of(self.module, self.auto_wrap_policy):
            self.shard(unit)
        root: Any = self.shard(Root(self.module, self.root_device, self._axes))
        pending.allocate(root, self.root_device, torch.device("cpu") if self.cpu_offload else None)
        with torch.no_grad():
            root(lambda: None)  # FSDP takes the first module that runs for the root.
        root.reshard()
        self._wait_for_offloaded_shards()
        units = {name: part for name, part in self.module.named_modules() if hasattr(part, "reshard")}
        children = (part for part in self.module.children() if list(part.parameters()))
        root.follow({"the model": root} | units)
        root.serve_calls_outside_steps([self.module, *children, *units.values()])
        generate_in_step(self.module, root.generating)
        return root  # type: ignore[no-any-return]

    def _wait_for_offloaded_shards(self) -> None:
        """The device may still be copying them from pinned memory, to which the host is about to write."""
        if self.cpu_offload and has_streams(self.root_device.type):
            torch.accelerator.synchronize(self.root_device)

    def _layers(self, argument: str) -> list[nn.Module]:
        policy = getattr(self, argument)
        layers = chosen_by(policy or (), self.module)
        if policy and not layers:
            raise ConfigurationError(
                f"{argument}={policy!r} matches no submodule of {type(self.module).__name__}. "
                "Name the class of the model's blocks."
            )
        return layers

    def check_optimizer(self, optimizer: Optimizer) -> None:
        refuse_sparse(self.module, self.strategy_name)
        refuse_unsharded(self.module, optimizer, self.strategy_name)
        self._live.optimizers.add(optimizer)
        self._live.check()
        if self.world_size > 1:
            warn_of_outsiders(self.module, optimizer)
            trial.check_parts_of_parameters(optimizer, self, _sharded_like)

    def copy_module_state(self, src: int = 0, parameters: bool = True) -> None:
        self._copy_buffers(src)

    # One update

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        self._live.check()
        self._root.gather_in(autocast_dtype(self.root_device))
        output = self._root(partial(super().run_step, step, args))
        if not torch.is_grad_enabled():
            self._root.reshard()
        return output

    def uneven_round(self) -> AbstractContextManager[None]:
        return collectives.refused(UNEVEN_COLLECTIVE, except_on=self._mesh.get_all_groups())

    def parameters_in_graphs(self) -> Iterable[Tensor]:
        return chain(self._live.present_names(), self.module.parameters())  # FSDP may have left some whole.

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        """Gradients are shared out after every backward pass: keeping them until the last would take them whole."""
        self.synchronize(loss, backward, ())

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        reached = (*self._live.reached_by(loss), collective_log.since_meeting())
        new_buffers = self._shared_buffers.have_changed()
        sums, all_alike = agree_and_compare(self.agree, self.world_size, votes, (reached, new_buffers))
        if not all_alike:
            self._refuse_different_parameters(reached)
        if loss is not None:
            with explaining_shards_in_loss():
                self._root.within_step(partial(backward, loss))  # Which may compute activations again.
        self._root.reshard()
        if self.cpu_offload and has_streams(self.root_device.type):
            self._root.finish_reading_shards()
        self._live.check()
        if all_alike and not new_buffers and type(self).copy_module_state is FSDPStrategy.copy_module_state:
            self._shared_buffers.copy_from(0, any_changed=False)  # Without asking the ranks again what has changed.
        else:
            self.copy_module_state()
        return sums

    def _refuse_different_parameters(self, reached: tuple[Any, list[str], Any]) -> None:
        of_ranks = self.gather_objects(reached, "comparing the parameters in use")
        if any(other != reached for other in of_ranks):
            raise different_parameters_error([names for _, names, _ in of_ranks], self.strategy_name)

    # Checkpoints

    def module_state(self) -> dict[str, Any]:
        try:
            inspect.signature(self.module.state_dict).bind(keep_vars=True)
        except TypeError:  # An override without torch's arguments. Tied weights are then saved once for each name.
            return map_tensors(self.module.state_dict(), self._as_saved)  # type: ignore[no-any-return]
        return converted_state(self.module, self._as_saved)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state: dict[str, Any] = map_tensors(optimizer.state_dict(), self._as_saved)
        return state

    def _as_saved(self, tensor: Any) -> Any:
        """For a full checkpoint, all ranks gather the tensor, and only rank 0 keeps it."""
        if self.state_dict_type == "sharded" or not is_sharded(tensor):
            return tensor
        return gathered(tensor).to("cpu" if self.is_global_zero else "meta", copy=True)

    @mapped.takes_mapped_tensors
    def load_module_state(self, state: dict[str, Any], strict: bool = True) -> None:
        self._wait_for_offloaded_shards()
        own = self.module.state_dict()
        for name in state.keys() & own.keys():
            if isinstance(state[name], Tensor):
                state[name] = self._share_of(state[name], like=own[name])
        super().load_module_state(state, strict)

    @mapped.takes_mapped_tensors
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
        parameters = dict(pair for saved, own in groups for pair in zip(saved["params"], own["params"], strict=True))
        shares = {i: map_tensors(s, partial(self._share_of, like=parameters[i])) for i, s in state["state"].items()}
        mapped.load_into_optimizer(optimizer, state | {"state": shares})

    def _share_of(self, tensor: Any, like: Any) -> Any:
        if is_sharded(like) and tensor.shape == like.shape:
            return tensor if is_sharded(tensor) and tensor.placements == like.placements else share_like(like, tensor)
        return stored.read(tensor, stored.all_of(tensor)) if stored.is_stored(tensor) else tensor

    @writes_on_rank_zero
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: Any = None) -> None:
        if self.state_dict_type == "full":
            return super().save_checkpoint(checkpoint, path, storage_options)
        folder = self.broadcast(shards.new_folder(path))
        rest = shards.write(checkpoint, folder, process_group.host_group())
        super().save_checkpoint(rest, path, storage_options)  # This file is what makes the new shards count.
        if self.is_global_zero:
            self.checkpoint_io.teardown()
            shards.remove(path, keep=folder)
        return None

    def remove_checkpoint(self, path: str) -> None:
        super().remove_checkpoint(path)
        if self.is_global_zero and self.state_dict_type == "sharded":
            shards.remove(path)

    def load_checkpoint(self, path: str, weights_only: bool | None = None) -> dict[str, Any]:
        """Sharded tensors are read once they have a place, so that a rank never holds its share twice."""
        # A hook that looks at them gets shards, unless their layout is not known yet. All ranks make the mesh together,
        # so before one of them can find the file damaged.
        load = None if self._axes else partial(_sharded_by_rows, self._mesh)
        rest = load_through(self.checkpoint_io, path, weights_only)
        checkpoint = shards.leave_stored(rest, path, (self.global_rank, self.world_size), load)
        is_overridden = type(self).load_checkpoint is not FSDPStrategy.load_checkpoint
        if is_overridden or not mapped.is_loading_lazily():
            stored.load_all(checkpoint)
        return checkpoint

    def teardown(self) -> None:
        """The module stays sharded. Its shares wait on the host for the next run or call."""
        vars(self).pop("_live", None)
        if root := vars(self).pop("_root", None):
            if hasattr(root, "reset_iter_state"):  # After an exception. Older torch lacks it.
                root.reset_iter_state()
            for part in root.modules():
                getattr(part, "reshard", lambda: None)()
            root.move_to_host()
        self.release_module(to_host=False)


class HSDPStrategy(FSDPStrategy):
    """fsdp within each node, and a copy of the model on every node, so that only gradients cross the network."""

    strategy_name = "hsdp"

    def __init__(self, shard_group_size: int | str = "node", **fsdp_options: Any) -> None:
        super().__init__(shard_group_size=shard_group_size, **fsdp_options)

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("hsdp", cls)


def _without_view(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """Changing a view in place, as ``ReLU(inplace=True)`` does, would drop the hook that gathers for backward."""
    return output.clone() if isinstance(output, Tensor) and output.requires_grad and is_view(output) else None


def _is_whole(tensor: Tensor) -> bool:
    return not is_sharded(tensor) and not tensor.is_meta


def _sharded_by_rows(mesh: Any, saved: Tensor) -> Tensor:
    from torch.distributed.tensor import Shard, empty

    sharded: Tensor = empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=[Shard(0)])
    copy_share(sharded, saved)
    return sharded


def _sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """For a tensor of any shape that all ranks hold whole, and alike."""
    from torch.distributed.tensor import distribute_tensor

    if not is_sharded(like):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).to(like.device)
