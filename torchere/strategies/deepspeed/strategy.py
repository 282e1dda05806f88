"""DeepSpeed's three stages of ZeRO."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.nesting import is_partitioned
from torchere.distributed import collective_log, collectives, process_group
from torchere.distributed.agreement import agree_and_compare
from torchere.errors import ConfigurationError
from torchere.internals.deepspeed import is_pipeline
from torchere.plugins.io import mapped, shards, shares
from torchere.plugins.io.base import load_through
from torchere.plugins.io.tied_weights import converted_state
from torchere.registry import Registry
from torchere.strategies.base import SHARDED_BY, SHARDED_ROOT, Backward, Step, UpdateSettings
from torchere.strategies.deepspeed.arguments import ALL_OPTIONS, config_from
from torchere.strategies.deepspeed.config import Config
from torchere.strategies.deepspeed.engine import StepRunner, StepSignal, start_engine, using_deepspeed
from torchere.strategies.deepspeed.partitioned import PartitionedModule
from torchere.strategies.deepspeed.update import ZeroUpdate
from torchere.strategies.distributed import UNEVEN_COLLECTIVE, DistributedStrategy
from torchere.strategies.gradient_shares import clip_by_norm, spread_overflow
from torchere.strategies.optimizer_shards import trial
from torchere.strategies.optimizer_shards.share import parameters_of
from torchere.strategies.parameter_checks import different_parameters_error, only_optimizer, refuse_lazy, refuse_sparse
from torchere.unsupported import PIPELINES, refuse

_CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
_SHARED_OUT = (
    "the optimizer's state",
    "the gradients and the optimizer's state",
    "the parameters, the gradients and the optimizer's state",
)


class DeepSpeedStrategy(DistributedStrategy):
    """DeepSpeed shares out the optimizer's state (stage 1), the gradients too (2), or the parameters too (3).

    ``config`` is a DeepSpeed configuration or the path of its JSON file. Without one, ``stage`` (2 by default), the two
    ``offload`` flags and Lightning's other keywords make one. Any further keywords go to ``DistributedStrategy``.

    DeepSpeed holds and sends the shares. Weighing, loss scaling, clipping and the optimizer stay torchere's and yours,
    so the result and the checkpoints are those of any other strategy. Under stage 3 the module stays partitioned.
    """

    strategy_name = "deepspeed"
    runs_originals = False
    hides_gradients = True
    supports_manual_optimization = False
    supports_closures = False
    can_hand_over = False
    _update: ZeroUpdate | None = None
    """That of the latest fit. It outlives the run, so that a checkpoint can be saved afterwards."""
    _partitioned: PartitionedModule | None = None

    def __init__(
        self,
        *,
        config: str | os.PathLike[str] | dict[str, Any] | None = None,
        stage: int | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        exclude_frozen_parameters: bool = False,
        **options: Any,
    ) -> None:
        own = {name: options.pop(name) for name in ALL_OPTIONS if name in options}
        for name in options.keys() - inspect.signature(DistributedStrategy).parameters.keys():
            fix = "it takes no such argument. Put DeepSpeed's settings into config. The loss scale is the precision's."
            check.reject(self, name, options[name], fix)
        super().__init__(**options)
        config = os.environ.get(_CONFIG_VARIABLE) if config is None else config
        by_arguments = config_from(self, 2 if stage is None else stage, offload_optimizer, offload_parameters, own)
        self._config = Config(by_arguments if config is None else config)
        self.config, self.stage = self._config.values, self._config.stage
        if stage not in (None, self.stage):
            check.reject(self, "stage", stage, f'{self._config.name} has "stage": {self.stage}. Give it only there.')
        for section in by_arguments["zero_optimization"].keys() - self.config["zero_optimization"].keys():
            if section.startswith("offload"):
                check.reject(self, section, True, f'{self._config.name} has no "{section}". Put it there.')
        self.offload_optimizer, self.offload_parameters = offload_optimizer, offload_parameters
        self.exclude_frozen_parameters = check.flag(self, "exclude_frozen_parameters", exclude_frozen_parameters)
        self.shards_parameters = self.stage == 3

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("deepspeed", cls, "the same as deepspeed_stage_2")
        for stage, shared in enumerate(_SHARED_OUT, 1):
            name, offload = f"deepspeed_stage_{stage}", {"offload_parameters": True} if stage == 3 else {}
            registry.register(name, cls, f"DeepSpeed shares out {shared}", stage=stage)
            summary = f"{name}, with the shares kept on the host"
            registry.register(f"{name}_offload", cls, summary, False, stage=stage, offload_optimizer=True, **offload)

    @property
    def supports_compile(self) -> bool:  # type: ignore[override]
        return self.stage < 3

    @property
    def needs_every_rank_to_step(self) -> bool:
        return self.stage == 3 and self.world_size > 1

    # Set-up

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if not find_spec("deepspeed"):
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} needs DeepSpeed. Run pip install 'torchere[deepspeed]', or use "
                'strategy="ddp_zero1" or "fsdp", which need only torch.'
            )
        super().assign_devices(devices, num_nodes)

    def check_settings(self, settings: UpdateSettings) -> None:
        if self.compute_dtype is torch.float64:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} keeps its shares in float32, so it cannot train with precision="
                f'{settings.precision!r}. Use strategy="ddp_zero1" or "fsdp".'
            )
        self._config.check_settings(settings, self.world_size)

    def check_module(self, module: nn.Module) -> None:
        if not (self.stage == 3 and isinstance(vars(module).get(SHARDED_ROOT), PartitionedModule)):
            super().check_module(module)

    def connect(self, module: nn.Module) -> None:
        with using_deepspeed(self.root_device):
            if is_pipeline(module):
                refuse("pipeline parallelism", PIPELINES)
        refuse_lazy(module, self.strategy_name)
        self._partitioned = None
        super().connect(module)

    def model_to_device(self) -> None:
        if self.stage < 3:
            super().model_to_device()

    def shard_parameters(self) -> None:
        if self.stage == 3:
            if SHARDED_ROOT not in vars(self.module):
                mesh = process_group.sharding_mesh(self.root_device, self.process_group_backend or "gloo", self.timeout)
                partitioned = PartitionedModule(self.module, self._config, self.root_device, mesh.get_group())
                vars(self.module)[SHARDED_ROOT] = partitioned
            self._partitioned = partitioned = vars(self.module)[SHARDED_ROOT]
            self.model = partitioned.restart_engine(None, self._config.for_engine(torch.float32, self.module))

    def copy_module_state(self, src: int = 0, parameters: bool = True) -> None:
        return self._copy_buffers(src) if self.stage == 3 else super().copy_module_state(src, parameters)

    def building_optimizers(self) -> AbstractContextManager[None]:
        return self._partitioned.showing_shapes() if self._partitioned else nullcontext()

    def check_optimizer(self, optimizer: Optimizer) -> None:
        refuse_sparse(self.module, self.strategy_name)
        self._config.check_optimizer(optimizer)
        trial.check_fragments(optimizer, self.strategy_name)

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        optimizer = only_optimizer(optimizers, self.strategy_name)
        trained = list(dict.fromkeys(parameter for parameter in parameters_of(optimizer) if parameter.requires_grad))
        dtypes = {parameter.dtype for parameter in trained}
        if not set(trained) <= set(self.module.parameters()) or len(dtypes) != 1:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} trains parameters of the module that all have one dtype, and the "
                f'{type(optimizer).__name__} has others, or none. Change that, or use strategy="ddp".'
            )
        config = self._config.for_engine(dtypes.pop(), self.module)
        signal = StepSignal(list(trained))
        if self._partitioned:
            self.model = self._partitioned.restart_engine(signal, config)
        else:  # As in ddp, steps run on the plain module, and only the loss passes through the engine.
            self.model = start_engine(StepRunner(nn.ParameterList(trained)), signal, config, self.root_device)
        self._update = ZeroUpdate(self.model, signal, optimizer, trained, self)
        self._update.fragmented.take_over_state(is_fragmented=SHARDED_BY in vars(optimizer))
        vars(optimizer)[SHARDED_BY] = self.strategy_name
        return optimizers

    @property
    def _training(self) -> ZeroUpdate:
        assert self._update is not None, "There is no optimizer yet."
        return self._update

    # One update

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        if self._partitioned is None:
            return super().run_step(step, args)
        self._partitioned.refuse_lost_changes()
        return self._partitioned.run(partial(super().run_step, step, args))

    def uneven_round(self) -> AbstractContextManager[None]:
        if self._partitioned is None:
            return super().uneven_round()
        return collectives.refused(UNEVEN_COLLECTIVE, except_on=self._partitioned.groups)

    def zero_grad(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._training.discard()
        self.module.zero_grad()

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        if self.stage == 1:
            self._training.add_locally(loss, backward)
        else:  # Gradients are shared out after every backward pass: keeping them until the last would take them whole.
            self._backward(loss, backward, (), is_last=False)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        sums = self._backward(loss, backward, votes, is_last=True)
        self._training.collect_gradients()
        self.copy_module_state(parameters=False)
        return sums

    def _backward(
        self, loss: Tensor | None, backward: Backward, votes: Sequence[float], is_last: bool
    ) -> Sequence[float]:
        """DeepSpeed sends each gradient as it appears, which is safe only if they appear in one order on all ranks."""
        update, gathers = self._training, self.stage == 3
        order = update.order_of(loss) if self.stage > 1 else []
        gathered = collective_log.since_meeting() if gathers else None
        numbers = (*votes, bool(update.untrained()))
        (*sums, any_untrained), all_alike = agree_and_compare(self.agree, self.world_size, numbers, (order, gathered))
        if any_untrained:
            raise update.untrained_error()
        if gathers and not all_alike:
            raise different_parameters_error(
                self.gather_objects(order, "comparing the parameters in use"), self.strategy_name
            )
        if loss is not None and all_alike and (gathers or len(order) == len(update.names)):
            update.add_and_send(loss, backward, is_last)
        else:
            update.add_locally(loss, backward)
            if is_last:
                update.send()
        return sums

    def gradient_holder(self, optimizer: Optimizer) -> Any:
        return self._training.holder

    def scale_gradients(self, optimizer: Optimizer, gradients: list[Tensor], factor: float) -> None:
        if self._training.is_accumulating:
            self._training.scale_later(factor)
        else:
            super().scale_gradients(optimizer, gradients, factor)

    def agree_on_overflow(self, parameters: Iterable[Tensor]) -> None:
        spread_overflow([parameter.grad for parameter in parameters], self.root_device)

    def clip_grad_norm(self, optimizer: Optimizer, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        self._training.is_clipped = True
        return clip_by_norm(parameters, max_norm, self.root_device)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        update = self._training
        if closure is not None:
            closure()  # Within the optimizer's step, the weights would be out of reach.
        if self._config.clipping and not update.is_clipped:
            self.clip_grad_norm(optimizer, parameters_of(update.holder), self._config.clipping)
        update.step(partial(super().optimizer_step, optimizer, **kwargs))
        if self._partitioned:
            self._partitioned.release()

    def named_gradients(self) -> dict[str, Tensor]:
        """This rank's fragments of them, flattened."""
        return self._update.named_gradients() if self._update else {}

    def gradient_norms(self, order: float) -> dict[str, Tensor]:
        own = {name: gradient.norm(order).cpu() for name, gradient in self.named_gradients().items()}
        of_ranks = self.gather_objects(own, "grad_norm")
        names = dict.fromkeys(name for norms in of_ranks for name in norms)
        return {name: torch.stack([each[name] for each in of_ranks if name in each]).norm(order) for name in names}

    def load_gradients(self, gradients: dict[str, Tensor]) -> None:
        """None wait between two updates, and none is in a CUDA graph's memory."""

    def release_gradients(self) -> None:
        if self._update:
            self._update.let_go()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Weights in half precision have float32 copies, without which a resumed run would round otherwise."""
        return self._update.precise_weights() if self._update else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.load_precise_weights(state_dict)

    def module_state(self) -> dict[str, Any]:
        if self.stage < 3:  # A view would bring the whole flat buffer into the file.
            return converted_state(self.module, lambda tensor: tensor.to("cpu", copy=True))
        return converted_state(self.module, self._as_saved)

    def _as_saved(self, tensor: Tensor) -> Tensor:
        is_kept = self.is_global_zero or not is_partitioned(tensor)
        return shares.gathered(tensor).to("cpu" if is_kept else "meta")

    @mapped.takes_mapped_tensors
    def load_module_state(self, state: dict[str, Any], strict: bool = True) -> None:
        """A layer with loading code of its own is gathered for that, and so is one whose weights do not fit."""
        from deepspeed.runtime.zero import GatheredParameters

        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        needed = [p for name, p in parameters.items() if is_partitioned(p) and state.get(name, p) is not p]
        mapped.copy_into_memory(state)
        with GatheredParameters(needed, modifier_rank=0):
            super().load_module_state(state, strict)
        if self._partitioned:
            self._partitioned.release()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._training.fragmented.whole_state(self)

    @mapped.takes_mapped_tensors
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._training.fragmented.load_whole_state(state)

    def load_checkpoint(self, path: str, weights_only: bool | None = None) -> dict[str, Any]:
        if type(self).load_checkpoint is not DeepSpeedStrategy.load_checkpoint or not mapped.is_loading_lazily():
            return super().load_checkpoint(path, weights_only)
        rest = load_through(self.checkpoint_io, path, weights_only)
        return shards.leave_stored(rest, path, (self.global_rank, self.world_size))

    def teardown(self) -> None:
        if self._update:
            self._update.close()
        self.release_module(to_host=self.stage < 3 and not self.module_is_borrowed)
