"""What a Fabric does without a model: starting the ranks, their collectives, logging and callbacks."""

import atexit
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchere.accelerators import Accelerator
from torchere.accelerators.selection import Devices, select
from torchere.batches.nesting import move_to_device
from torchere.console import printable
from torchere.errors import ConfigurationError, WrongType, warn
from torchere.fabric.rounds import Rounds
from torchere.loggers import Logger
from torchere.loggers.writing import finalize_all, write_metrics
from torchere.module import numbers_to_tensors
from torchere.plugins import PrecisionPlugin
from torchere.plugins.precision import TruePrecisionPlugin
from torchere.seed import seed_everything
from torchere.strategies import TrainingTypePlugin, UpdateSettings

T = TypeVar("T")


class FabricProcess:
    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | TrainingTypePlugin = "auto",
        devices: Devices = "auto",
        num_nodes: int | None = None,
        precision: str | int | PrecisionPlugin | None = None,
        plugins: Any = None,
        callbacks: Any = None,
        loggers: Logger | Sequence[Logger] | None = None,
        quiet: bool = False,
    ) -> None:
        self.accelerator, choices = select(accelerator, strategy, precision, plugins, devices, num_nodes)
        self.strategy = self.accelerator.training_type_plugin
        self.precision_plugin = self.accelerator.precision_plugin
        self.strategy.check_settings(UpdateSettings(self.precision_plugin.precision))
        self.callbacks: list[Any] = _as_list(callbacks)
        self.loggers: list[Logger] = _as_list(loggers)
        self.quiet = quiet
        self._rounds = Rounds(self.strategy)
        self._is_launched = False
        self.say(choices)

    @property
    def device(self) -> torch.device:
        return self.strategy.root_device

    @property
    def global_rank(self) -> int:
        return self.strategy.global_rank

    @property
    def local_rank(self) -> int:
        return self.strategy.local_rank

    @property
    def node_rank(self) -> int:
        return self.strategy.node_rank

    @property
    def world_size(self) -> int:
        return self.strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.strategy.is_global_zero

    @property
    def logger(self) -> Logger:
        return self.loggers[0]

    # Starting

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Start the other ranks. With ``function``, each calls ``function(fabric, *args, **kwargs)``.

        Without one, the rest of the program is the run. Any method that needs the ranks starts them in that way.
        """
        if function is None:
            return self._start()
        if not callable(function) or not inspect.signature(function).parameters:
            raise WrongType(f"launch({function!r}): pass a function, without calling it, that takes the Fabric.")
        return self.strategy.launch(partial(self._run_rank, function, args, kwargs), _unchanged, _unchanged)

    def _run_rank(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._begin()
        status = "failed"
        try:
            result, status = function(self, *args, **kwargs), "success"
            return result
        finally:
            self._finalize_loggers(status)

    def _start(self) -> None:
        if self._is_launched:
            return
        if environment := self.strategy.cluster_environment:
            from torchere.strategies.launchers import MultiprocessingLauncher
            from torchere.strategies.launchers.failures import watch_until_exit

            has_parent = isinstance(getattr(self.strategy, "launcher", None), MultiprocessingLauncher)
            if has_parent and not environment.creates_processes_externally:
                raise WrongType(
                    f"strategy={self.strategy.strategy_name!r} runs a function in new processes. Put the loop into "
                    'one, and call fabric.launch(function); or use strategy="ddp".'
                )
            self.strategy.launch(lambda: None, _unchanged, _unchanged)
            watch_until_exit()
        self._begin()
        if self.loggers:
            atexit.register(lambda: self._finalize_loggers("failed" if hasattr(sys, "last_value") else "success"))

    def _begin(self) -> None:
        self._is_launched = True
        self.accelerator.setup_device(self.device)
        for logger in self.loggers:
            if isinstance(logger, Logger):  # Those of the real Lightning start when they are first used.
                logger.open(self.strategy)

    def _finalize_loggers(self, status: str) -> None:
        if self.is_global_zero:
            finalize_all(self.loggers, status)

    @staticmethod
    def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
        return seed_everything(seed, workers is not False, verbose)

    # Devices and precision

    def autocast(self) -> AbstractContextManager[Any]:
        """For code outside the module's ``forward``, such as a loss."""
        return self.precision_plugin.forward_context()

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """As the Trainer's."""
        self._start()
        return self.accelerator.init_module(bool(empty_init))

    @contextmanager
    def init_tensor(self) -> Iterator[None]:
        """Tensors that are made within this are on the device, and in the type of the weights."""
        is_true = isinstance(self.precision_plugin, TruePrecisionPlugin)
        with self.device, self.autocast() if is_true else nullcontext():
            yield

    def to_device(self, obj: Any) -> Any:
        return obj.to(self.device) if isinstance(obj, nn.Module) else move_to_device(obj, self.device)

    # Collectives: all ranks call each of these together

    def _together(self) -> TrainingTypePlugin:
        self._start()
        self._rounds.joint_calls += 1
        return self.strategy

    def barrier(self, name: str | None = None) -> None:
        self._together().barrier(name)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._together().broadcast(obj, src)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every rank's version of each tensor or number in ``data``. See the training type's ``all_gather``."""
        if any(current.is_dummy and not current.was_asked for current in self._rounds.open):
            warn("all_gather was given what this rank has made of a dummy batch. Ask fabric.has_dummy_batch first.")
        return self._together().all_gather(numbers_to_tensors(data, self.device), group, sync_grads)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        strategy, tensors = self._together(), numbers_to_tensors(data, self.device)
        return strategy.reduce(tensors, group, reduce_op) if strategy.world_size > 1 else tensors

    @contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """The others run the block after rank 0, or with ``local`` the first of each node, however long it takes."""
        strategy = self._together()
        is_first = (self.local_rank if local else self.global_rank) == 0
        strategy.wait_for(lambda: None)  # The first call makes a group, for which all ranks must be there.
        if not is_first:
            strategy.wait_for(lambda: None)
        yield
        if is_first:
            strategy.wait_for(lambda: None)
        strategy.wait_for(lambda: None)

    @property
    def has_dummy_batch(self) -> bool:
        """Whether this rank's batch is a copy of another's, which only keeps the ranks in step and must not count."""
        return self._rounds.has_dummy_batch

    # Output

    def print(self, *args: Any, **kwargs: Any) -> None:
        """``print``, on the first rank of each node."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def say(self, message: str | None) -> None:
        """Tell the user, on rank 0."""
        if message and self.is_global_zero and not self.quiet:
            print(printable(message), file=sys.stderr, flush=True)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write rank 0's numbers to the loggers at once."""
        if self.loggers and metrics and self.is_global_zero:
            write_metrics(self.loggers, {name: _as_number(name, value) for name, value in metrics.items()}, step)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call this method of each callback that has it, with those of the keywords that it takes."""
        for callback in self.callbacks:
            if callable(method := getattr(callback, hook_name, None)):
                parameters = inspect.signature(method).parameters
                takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
                method(*args, **{name: value for name, value in kwargs.items() if takes_all or name in parameters})


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given in (None, False) else [given]


def _as_number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ConfigurationError(f"log({name!r}) got a tensor of shape {tuple(value.shape)}. Reduce it to one number.")
    return value.item() if isinstance(value, Tensor) else value


def _unchanged(result: T) -> T:
    return result
