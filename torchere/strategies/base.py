"""What a training type does. The defaults are those of a single process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.nesting import move_to_device
from torchere.computed import computed
from torchere.distributed import mesh, metric_sync
from torchere.distributed.reductions import Operation
from torchere.errors import ConfigurationError
from torchere.internals import tensors
from torchere.internals.optimizers import step_quickly
from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import CheckpointIO, TorchCheckpointIO, mapped, shards
from torchere.plugins.io.base import load_through
from torchere.plugins.io.shares import gathered
from torchere.registry import Registry

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])

SHARDED_ROOT = "_sharded_root"
"""The attribute under which a module keeps the wrapper that its shards belong to."""

SHARDED_BY = "_sharded_by"
"""The attribute of an optimizer that holds only this rank's share of its state. It names the training type."""

Backward = Callable[[Tensor], None]
"""Differentiates a loss. What else it does, such as scaling, is not the training type's concern."""


def writes_on_rank_zero(method: F) -> F:
    """Marks a ``save_checkpoint`` that needs the ranks' own states on rank 0 alone. An override is not marked."""
    vars(method)["writes_on_rank_zero"] = True
    return method


def is_written_by_rank_zero(strategy: "TrainingTypePlugin") -> bool:
    """If not, any rank may write a checkpoint, say to its node's disk, and so each must have all of it."""
    return hasattr(strategy.save_checkpoint, "writes_on_rank_zero")


@dataclass(frozen=True)
class Step:
    """One of the module's four steps, worked out once for a run."""

    name: str
    """Such as ``"training_step"``."""
    call: Callable[..., Any]
    """That method of the module, compiled if the user asked for it."""
    context: Callable[[], AbstractContextManager[Any]]
    """Already entered in the calling thread. Any other thread that runs the step must enter it too."""
    end: Callable[[Any], Any] | None = None
    """The module's ``training_step_end`` or the like, if it has one."""
    call_on: Callable[..., Any] | None = None
    """The same as ``call``, with a replica as its first argument. None if that is the replica's method of ``name``."""


@dataclass(frozen=True)
class UpdateSettings:
    """What a program has asked of its updates, for a training type that has a configuration of its own."""

    precision: str
    accumulate_grad_batches: int | None = None
    """None where it is not known. The same holds for ``batch_size``."""
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    batch_size: int | None = None


class TrainingTypePlugin(ABC):
    """Owns ranks, the wrapping of model and optimizers, every operation on gradients, and collectives.

    It knows nothing of precision or of the Trainer.
    """

    kind: ClassVar[str] = "strategy"

    strategy_name: str = "custom"
    supports_manual_optimization: ClassVar[bool] = True
    supports_closures: ClassVar[bool] = True
    """Whether an optimizer such as LBFGS, which works on all parameters at once, can be used."""
    supports_inference_mode: ClassVar[bool] = True
    """Whether evaluation may use ``torch.inference_mode``. If not, it uses ``torch.no_grad``."""
    supports_compile: ClassVar[bool] = True
    runs_originals: ClassVar[bool] = True
    """Whether steps run on the user's own module and optimizers, and not on copies or shards of them."""
    shards_parameters: bool = False
    """Whether a rank holds only a share of the weights, so that the model must never be whole on its device."""
    hides_gradients: ClassVar[bool] = False
    """Whether ``grad`` may be None, or only this rank's, when the parameter does have an averaged gradient."""
    exclude_frozen_parameters: bool = False
    """As the module's attribute of this name, which Lightning has as an argument of one strategy."""
    runs_lazy_devices: ClassVar[bool] = False
    """Whether it can drive devices that only record operations, as XLA's do."""
    cluster_environment: ClusterEnvironment | None = None
    """Set by training types that span processes."""
    compute_dtype: torch.dtype = torch.float32
    """What steps compute in. The accelerator sets it, so that shards can be gathered in that type."""
    module_is_borrowed: bool = False
    """Whether a run around this one goes on with the module, so that ``teardown`` must leave it on its device."""

    module: nn.Module
    """The user's module, from ``connect`` on."""
    model: nn.Module
    """The same inside this training type's wrapper, if it has one."""

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        check.instance(self, "checkpoint_io", checkpoint_io, CheckpointIO, "a CheckpointIO", optional=True)
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self.given_plugins: list[Any] = [checkpoint_io] if checkpoint_io else []
        """What the constructor was given, which ``Trainer(plugins=...)`` must not contradict."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """``ragged_round`` is an older name of ``uneven_round``. A subclass may override, and call, either."""
        super().__init_subclass__(**kwargs)
        if method := vars(cls).get("uneven_round") or vars(cls).get("ragged_round"):
            cls.uneven_round = cls.ragged_round = method  # type: ignore[method-assign]

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register(cls.strategy_name, cls)

    # Devices and ranks

    @property
    @abstractmethod
    def devices(self) -> list[torch.device]:
        """This node's devices. Empty until they are given to the constructor or assigned."""

    @abstractmethod
    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        """Take this node's devices, when the Trainer is built. Raise ``ConfigurationError`` to refuse them."""

    def default_device_count(self, available: int) -> int:
        """How many devices ``devices="auto"`` means."""
        return available

    @property
    def root_device(self) -> torch.device:
        """The device that holds this process's module."""
        return self.devices[self.local_rank] if self.devices else torch.device("cpu")

    @property
    def batch_device(self) -> torch.device:
        """Where hooks get a batch, and so where one can be copied ahead of time."""
        return self.root_device

    @property
    def global_rank(self) -> int:
        return 0

    @property
    def local_rank(self) -> int:
        return 0

    @property
    def node_rank(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        return 1

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def data_parallel_size(self) -> int:
        """How many different batches the ranks train on at once. Below ``world_size`` if several ranks share each."""
        return self.world_size

    @property
    def data_parallel_rank(self) -> int:
        """Which of those batches is this rank's. Ranks with the same one get the same data and random numbers."""
        return self.global_rank

    @property
    def data_parallel_group(self) -> Any:
        """The process group of this rank and one rank for each other batch. As in torch, None is the whole world."""
        return None

    @computed
    def device_mesh(self) -> Any:
        """The ``DeviceMesh`` by which a module may split itself in ``configure_model``, if there is one."""
        return None

    @property
    def needs_every_rank_to_step(self) -> bool:
        """Whether a forward pass is a collective. A rank without a batch then runs a dummy batch of weight 0."""
        return False

    def needs_sync_batchnorm(self) -> bool:
        """Whether ``sync_batchnorm=True`` means converting layers. Raises where their statistics cannot be shared."""
        if self.world_size == 1 and len(self.devices) == 1:
            return False
        if self.world_size == 1 or self.root_device.type == "cpu":
            raise ConfigurationError(
                f"sync_batchnorm=True cannot work with strategy={self.strategy_name!r} on the {self.root_device.type}: "
                'torch\'s SyncBatchNorm needs strategy="ddp" on GPUs. Leave it out, or use GroupNorm.'
            )
        return True

    # Set-up, in the order of the calls

    def check_settings(self, settings: UpdateSettings) -> None:
        """Raise ``ConfigurationError`` to refuse them. It is called again as training starts, when more is known."""

    def check_module(self, module: nn.Module) -> None:
        """Raise ``ConfigurationError`` to refuse the module."""
        if SHARDED_ROOT in vars(module):
            raise ConfigurationError(
                f"An earlier run has left this {type(module).__name__} sharded, so strategy={self.strategy_name!r} "
                "cannot run it. Save a checkpoint, and build a whole one with load_from_checkpoint."
            )

    def launch(self, work: Callable[[], T], report: Callable[[T], Any], receive: Callable[[Any], T]) -> T:
        """Run ``work`` on every rank.

        If this process is not one of them, it returns ``receive(report(result))``, where ``report`` runs on rank 0.
        """
        return work()

    def is_configured(self, module: nn.Module) -> bool:
        """Whether ``configure_model`` is left out, because it must not split the module a second time."""
        return False

    def shard(self, layer: M) -> M:
        """For ``configure_model``: shard this finished layer now, if parameters are sharded at all, and return it."""
        return layer

    def connect(self, module: nn.Module) -> None:
        self.module = self.model = module
        metric_sync.install(module, self.gather_data_parallel)

    def model_to_device(self) -> None:
        self.module.to(self.root_device)

    def shard_parameters(self) -> None:
        """Replace the module's parameters by shards, before optimizers are built on them."""

    def building_optimizers(self) -> AbstractContextManager[None]:
        """Entered around ``configure_optimizers``."""
        return nullcontext()

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Raise ``ConfigurationError`` to refuse it. It is still as the user built it, on the module's own weights."""

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Wrap ``self.model`` and the optimizers for training. Return the optimizers to use."""
        return optimizers

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Like ``wrap``, for an optimizer that joins during a fit. Who overrides that must define this too."""
        return optimizer

    # One update

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return move_to_device(batch, device or self.root_device)

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        """Call the step. ``args`` begins with the batch."""
        output = step.call(*args)
        return step.end(output) if step.end else output

    def zero_grad(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        optimizer.zero_grad(*args, **kwargs)

    def parameters_in_graphs(self) -> Iterable[Tensor]:
        """The tensors that stand for the module's parameters among the leaves of a loss."""
        return self.module.parameters()

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        """Add to this rank's gradients. More will follow before the update. ``loss`` is None if it has nothing."""
        if loss is not None:
            backward(loss)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        """The last backward pass of an update: leave the mean of the data-parallel ranks' gradients.

        Every rank calls this, with None for ``loss`` if it has nothing to add. ``votes`` are a few control values,
        such as the loss weight and stop requests. Return their sums over all ranks, as ``agree`` does.

        The gradients still carry the loss scale and a provisional weight. Do what depends on their true size, such as
        thresholding, in ``optimizer_step``. Under manual optimisation every backward pass comes here, without votes.
        """
        if loss is not None:
            backward(loss)
        return self.agree(votes)

    def gradient_holder(self, optimizer: Optimizer) -> Optimizer:
        """An optimizer whose parameters have this one's gradients as their ``grad``: the same object every time.

        Override it if gradients are kept elsewhere, as in a flat buffer. Loss scaling works on the holder, and the
        methods below get its parameters. It is never stepped.
        """
        return optimizer

    def agree_on_overflow(self, parameters: Iterable[Tensor]) -> None:
        """If any rank has a non-finite gradient, give every rank one. Ranks that share all gradients agree already."""

    def scale_gradients(self, optimizer: Optimizer, gradients: list[Tensor], factor: float) -> None:
        tensors.multiply_all(gradients, factor)

    def clip_grad_value(self, optimizer: Optimizer, parameters: Iterable[Tensor], limit: float) -> None:
        if with_gradients := [parameter for parameter in parameters if parameter.grad is not None]:
            nn.utils.clip_grad_value_(with_gradients, limit)

    def clip_grad_norm(self, optimizer: Optimizer, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        """Clip by the norm of the whole gradient, wherever its parts live. Return that norm, for Fabric's users."""
        return nn.utils.clip_grad_norm_(parameters, max_norm)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if closure is not None:
            return optimizer.step(closure=closure, **kwargs)
        return optimizer.step(**kwargs) if kwargs else step_quickly(optimizer)

    # Gradients outside an update

    def named_gradients(self) -> dict[str, Tensor]:
        """Those that this rank holds, by their parameter's name. They are not copies."""
        return {name: p.grad for name, p in self.module.named_parameters() if p.grad is not None}

    def gradient_norms(self, order: float) -> dict[str, Tensor]:
        """The norm of each parameter's whole gradient, by name. All ranks call this."""
        return {name: gathered(gradient.detach().norm(order)) for name, gradient in self.named_gradients().items()}

    def load_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Replace the gradients of the parameters with these names."""
        for name, parameter in self.module.named_parameters():
            if name in gradients:
                parameter.grad = gradients[name].to(parameter)

    def release_gradients(self) -> None:
        """Free their memory. No later step needs them."""
        self.module.zero_grad()

    # Collectives: all ranks call each of these together

    def agree(self, numbers: Sequence[float]) -> Sequence[float]:
        """Each number's sum over the ranks."""
        return numbers

    def reduce_numbers(self, numbers: Sequence[float], operation: Operation, purpose: str) -> list[float]:
        """The ``"sum"`` or ``"max"`` over the ranks of each of any count of numbers, the same on all to the bit."""
        combine: Callable[[Iterable[float]], float] = sum if operation == "sum" else max
        return [combine(of_ranks) for of_ranks in zip(*self.gather_objects(list(numbers), purpose), strict=True)]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The ``"mean"``, ``"sum"``, ``"min"`` or ``"max"`` over the ranks of each tensor in a collection."""
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all ranks say yes; with ``all=False``, whether any does."""
        (yes,) = self.agree([bool(decision)])
        return yes == self.world_size if all else yes > 0

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every rank's version of each tensor in a collection. A single process gets its own back, unchanged."""
        return tensor

    def gather_objects(self, obj: T, purpose: str = "gather_objects") -> list[T]:
        """Every rank's object, in rank order. ``purpose`` names the call if the ranks are out of step."""
        return [obj]

    def sum_data_parallel(self, numbers: Sequence[float]) -> Sequence[float]:
        """Like ``agree``, but ranks that share a batch, and so pass the same numbers, count as one."""
        ranks_per_batch = self.world_size // self.data_parallel_size
        return [total / ranks_per_batch for total in self.agree(numbers)]

    def gather_data_parallel(self, obj: T, purpose: str = "gather_data_parallel") -> list[T]:
        """One object for each ``data_parallel_rank``, in that order. Of ranks that share one, the first's is taken."""
        if self.data_parallel_size == self.world_size:
            return self.gather_objects(obj, purpose)
        return mesh.one_for_each_batch(self.gather_objects((self.data_parallel_rank, obj), purpose))

    def gather_on_rank_zero(self, obj: T) -> list[T] | None:
        """Like ``gather_objects``, for large objects that only rank 0 needs. The others get None."""
        gathered = self.gather_objects(obj, "gathering on rank 0")
        return gathered if self.is_global_zero else None

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj

    def barrier(self, name: str | None = None) -> None:
        pass

    def wait_for(self, task: Callable[[], None]) -> None:
        """Run ``task``, then wait for all ranks to finish theirs, however long that takes."""
        task()

    def uneven_round(self) -> AbstractContextManager[None]:
        """Entered around the user's code while other ranks have no batch, and so could not join a collective."""
        return nullcontext()

    ragged_round = uneven_round

    def copy_module_state(self, src: int = 0, parameters: bool = True) -> None:
        """Give every rank the buffers of rank ``src``, and its parameters too if asked.

        It is called at set-up, after each uneven round, and for the buffers before evaluation.
        """

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """This rank's own state, such as a compressor's residuals, as tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Called once weights and optimizers are restored, with tensors on the host.

        If the number of ranks has changed, all get rank 0's state.
        """

    def module_state(self) -> dict[str, Any]:
        """The whole, plain module's ``state_dict``. All ranks call this; rank 0's result is saved."""
        return self.module.state_dict()

    def load_module_state(self, state: dict[str, Any], strict: bool = True) -> None:
        self.module.load_state_dict(state, strict=strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The ``state_dict`` that the unwrapped, unsharded optimizer would have."""
        return optimizer.state_dict()

    @mapped.takes_mapped_tensors
    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        mapped.load_into_optimizer(optimizer, state)

    @writes_on_rank_zero
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: Any = None) -> None:
        """All ranks call this."""
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: str, weights_only: bool | None = None) -> dict[str, Any]:
        return shards.read(load_through(self.checkpoint_io, path, weights_only), path)

    def remove_checkpoint(self, path: str) -> None:
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(path)

    def on_exception(self, exception: BaseException) -> None:
        """This rank has failed, and the user's hooks are about to be told."""

    def teardown(self) -> None:
        """Unwrap the model, move it to the CPU and free the device's cached memory."""
        self.release_module(to_host=not self.module_is_borrowed)

    def release_module(self, to_host: bool) -> None:
        if hasattr(self, "module"):
            metric_sync.remove(self.module)
            to_host = to_host and not any(parameter.is_meta for parameter in self.module.parameters())  # Set-up failed.
            if to_host and self.root_device.type != "cpu":
                self.module.to(torch.device("cpu"))  # An override may have moved tensors of its own.
            self.model = self.module.cpu() if to_host else self.module
        if empty_cache := getattr(getattr(torch, self.root_device.type, None), "empty_cache", None):
            empty_cache()
