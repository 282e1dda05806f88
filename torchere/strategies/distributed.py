"""The base of training types with one process for each device."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchere import argument_checks as check
from torchere.batches.nesting import map_tensors, tensors_in
from torchere.devices import make_current
from torchere.distributed import collective_log, collectives, process_group, reductions
from torchere.errors import ConfigurationError, RankError
from torchere.internals.ddp import ignored_names
from torchere.plugins.environments import (
    ClusterEnvironment,
    LocalEnvironment,
    ProcessGroupEnvironment,
    detect_environment,
)
from torchere.plugins.io import CheckpointIO
from torchere.strategies.base import Backward
from torchere.strategies.launchers import (
    Launcher,
    MultiprocessingLauncher,
    ending_together,
    is_interactive,
    launcher_for,
)
from torchere.strategies.launchers.failures import note_failure
from torchere.strategies.parallel import ParallelStrategy
from torchere.strategies.parameter_checks import refuse_lazy
from torchere.strategies.shared_state import SharedBuffers, SharedParameters

T = TypeVar("T")

UNEVEN_COLLECTIVE = (
    "A collective was called for a batch, but in this round some ranks have no batch and cannot join it. "
    "Pass drop_last=True to the DataLoader, or gather at the end of the epoch instead."
)


class DistributedStrategy(ParallelStrategy):
    """Starts or adopts the ranks and offers their collectives. A subclass says how gradients are averaged.

    ``launcher`` starts the ranks when nothing else has: ``"popen"`` reruns the script, ``"spawn"`` and
    ``"fork"`` are multiprocessing's. ``start_method`` is Lightning's name for it.

    The process group outlives a run, so that the program can use collectives afterwards.
    """

    supports_inference_mode = False  # gloo writes its results from threads that are outside it.
    can_hand_over: ClassVar[bool] = True
    """Whether rank 0 has all that a parent which spawned or forked the ranks must get back."""
    cluster_environment: ClusterEnvironment
    _is_uneven = False

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        launcher: Launcher | str | None = None,
        start_method: str | None = None,
    ) -> None:
        super().__init__(parallel_devices, checkpoint_io)
        if launcher and start_method not in (None, "popen"):  # That is Lightning's default.
            raise ConfigurationError("launcher and start_method are two names for one choice. Pass only one.")
        if not isinstance(timeout, timedelta):
            raise ConfigurationError(f"timeout={timeout!r}: pass a datetime.timedelta, such as timedelta(minutes=5).")
        if timeout <= timedelta(0):
            check.reject(self, "timeout", timeout, "give a time above 0, such as timedelta(minutes=5).")
        wanted = "a ClusterEnvironment"
        check.instance(self, "cluster_environment", cluster_environment, ClusterEnvironment, wanted, optional=True)
        self.cluster_environment = cluster_environment or detect_environment()
        self.given_plugins += [cluster_environment] if cluster_environment else []
        self.process_group_backend = _checked_backend(self, process_group_backend)
        self.timeout = timeout
        self.launcher = launcher_for(launcher or start_method or "popen")

    @property
    def global_rank(self) -> int:
        return self.cluster_environment.global_rank()

    @property
    def local_rank(self) -> int:
        return self.cluster_environment.local_rank()

    @property
    def node_rank(self) -> int:
        return self.cluster_environment.node_rank()

    @property
    def world_size(self) -> int:
        return self.cluster_environment.world_size()

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if devices[0].type == "mps":
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} cannot run on the mps accelerator, which torch.distributed "
                'does not support. Use strategy="single_device", or accelerator="cpu".'
            )
        environment = self.cluster_environment
        has_parent = isinstance(self.launcher, MultiprocessingLauncher) or (len(devices) > 1 and is_interactive())
        if has_parent and not self.can_hand_over and not environment.creates_processes_externally:
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} cannot hand its shards back to a notebook or another parent "
                'process. Run a script with the default launcher, or use strategy="ddp_fork".'
            )
        environment.plan(len(devices), num_nodes)
        self.process_group_backend = self.process_group_backend or dist.get_default_backend_for_device(devices[0])
        if self.process_group_backend == "nccl" and devices[0].type != "cuda":
            raise ConfigurationError(
                f'process_group_backend="nccl" cannot run on the {devices[0].type} accelerator. Leave it out.'
            )
        shares_a_gpu = len(set(devices)) < len(devices) and not environment.creates_processes_externally
        if shares_a_gpu and self.process_group_backend == "nccl":
            raise ConfigurationError(
                f"strategy={self.strategy_name!r} on NCCL needs a GPU for each rank, but devices names one twice. "
                'Use strategy="dp", or pass process_group_backend="gloo" to the strategy.'
            )
        super().assign_devices(devices, num_nodes)

    def launch(self, work: Callable[[], T], report: Callable[[T], Any], receive: Callable[[Any], T]) -> T:
        process_group.check_usable()
        environment = self.cluster_environment
        if isinstance(environment, LocalEnvironment):
            if dist.is_initialized() and not environment.detect():  # The program made a group after the Trainer.
                self.cluster_environment = ProcessGroupEnvironment()
                self.cluster_environment.plan(len(self.devices), None)
            elif dist.is_initialized() and dist.get_world_size() == 1 < self.world_size:
                process_group.leave()  # An earlier Trainer ran alone.
            if not dist.is_initialized() and not environment.is_child():
                return self.launcher.launch(environment, partial(self._run_rank, work), report, receive)
        return self._run_rank(work)

    def _run_rank(self, work: Callable[[], T]) -> T:
        make_current(self.root_device)  # Or NCCL would put every rank on the first GPU.
        self.setup_distributed()
        with ending_together():
            return work()

    def setup_distributed(self) -> None:
        """Join the process group, on each rank and before each run. An override may make the group itself first."""
        process_group.join(self.cluster_environment, self.process_group_backend or "gloo", self.timeout)

    def on_exception(self, exception: BaseException) -> None:
        note_failure(exception)

    @abstractmethod
    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]: ...

    # Before the first run, and in the parent of spawned ranks, there is no group, and this process speaks for all.

    def agree(self, numbers: Sequence[float]) -> Sequence[float]:
        return process_group.meet("agreeing on a round", numbers) if dist.is_initialized() else numbers

    def reduce_numbers(self, numbers: Sequence[float], operation: reductions.Operation, purpose: str) -> list[float]:
        return reductions.on_host(numbers, operation, purpose) if dist.is_initialized() else list(numbers)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is None:
            process_group.meet("reduce")
        return map_tensors(tensor, lambda part: collectives.reduce(part.to(self.root_device), reduce_op, group))

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor of a collection as ``(ranks, *shape)``, or as ``(1, all rows, ...)`` if lengths differ."""
        mine = [(part.shape, part.dtype) for part in tensors_in(tensor)]
        if group is None:
            layouts = self.gather_objects(mine, "all_gather")
        else:
            layouts = [mine] * dist.get_world_size(group)
            dist.all_gather_object(layouts, mine, group)
        if len({len(of_rank) for of_rank in layouts}) > 1:
            raise RankError(
                f"all_gather got {[len(of_rank) for of_rank in layouts]} tensors from the ranks, which ran "
                "different numbers of batches. Join each rank's list with torch.cat first."
            )
        of_each = zip(*layouts, strict=True)
        return map_tensors(
            tensor,
            lambda part: collectives.gather(part.to(self.root_device), next(of_each), group, sync_grads),
        )

    def gather_objects(self, obj: T, purpose: str = "gather_objects") -> list[T]:
        return process_group.gather_objects(obj, purpose) if dist.is_initialized() else [obj]

    def gather_on_rank_zero(self, obj: T) -> list[T] | None:
        return process_group.gather_on_rank_zero(obj) if dist.is_initialized() else [obj]

    def broadcast(self, obj: T, src: int = 0) -> T:
        return process_group.broadcast_object(obj, src) if dist.is_initialized() else obj

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            process_group.meet("barrier")

    def wait_for(self, task: Callable[[], None]) -> None:
        group = process_group.patient_group()
        task()
        collective_log.note("the end of prepare_data")
        dist.barrier(group)

    def uneven_round(self) -> AbstractContextManager[None]:
        return self._without_collectives()

    @contextmanager
    def _without_collectives(self) -> Iterator[None]:
        self._is_uneven = True
        try:
            with collectives.refused(UNEVEN_COLLECTIVE):
                yield
        finally:
            self._is_uneven = False

    # The module's copies on the ranks

    def connect(self, module: nn.Module) -> None:
        self._forget_shared_state()
        super().connect(module)

    @cached_property
    def _shared_parameters(self) -> SharedParameters:
        return SharedParameters(self.module, self)

    @cached_property
    def _shared_buffers(self) -> SharedBuffers:
        return SharedBuffers(self.module, self.shared_buffers, self)

    def copy_module_state(self, src: int = 0, parameters: bool = True) -> None:
        if not parameters and self.world_size > 1:  # By now, a checkpoint has given lazy ones their values.
            refuse_lazy(self.module, self.strategy_name)
        has_changed = self._shared_parameters.have_changed(), self._shared_buffers.have_changed()
        any_parameter, any_buffer = process_group.meet("copying weights or buffers", has_changed)
        if any_parameter:
            self._shared_parameters.share_new(src)
        if parameters:
            self._shared_parameters.copy_from(src)
            self._shared_buffers.copy_differing(src, any_changed=bool(any_buffer))
        else:
            self._shared_buffers.copy_from(src, any_changed=bool(any_buffer))

    def _copy_buffers(self, src: int) -> None:
        """In place of ``copy_module_state``, where the ranks have no copies of the parameters."""
        (any_changed,) = process_group.meet("copying weights or buffers", [self._shared_buffers.have_changed()])
        self._shared_buffers.copy_from(src, bool(any_changed))

    def shared_buffers(self) -> list[Tensor]:
        """The buffers that all ranks hold in common."""
        ignored = ignored_names(self.module)
        return [buffer for name, buffer in self.module.named_buffers() if name not in ignored]

    def release_module(self, to_host: bool) -> None:
        self._forget_shared_state()
        super().release_module(to_host)

    def _forget_shared_state(self) -> None:
        vars(self).pop("_shared_buffers", None)
        vars(self).pop("_shared_parameters", None)


def _checked_backend(owner: object, backend: Any) -> Any:
    """One name, or pairs as in ``"cpu:gloo,cuda:nccl"``."""
    names = (check.text(owner, "process_group_backend", backend, optional=True) or "gloo").lower().split(",")
    known = [name for name in dist.Backend.backend_list if name != dist.Backend.UNDEFINED]
    if not all(name.rpartition(":")[2] in known for name in names):
        fix = f"choose from {', '.join(known)}. Register a backend of another library before this."
        check.reject(owner, "process_group_backend", backend, fix)
    return backend
