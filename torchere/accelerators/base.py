"""The kind of device, its two plugins, and the order in which they act."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.accelerators import reuse
from torchere.accelerators.optimizer_state import (
    check_adopts_optimizers,
    check_state_is_whole,
    move_state_to_host,
    move_state_to_parameters,
)
from torchere.devices import has_streams, is_started, make_current
from torchere.errors import ConfigurationError
from torchere.meta_device import pending
from torchere.meta_device.empty_init import building_empty
from torchere.plugins.precision import PrecisionPlugin
from torchere.registry import Registry
from torchere.seed import host_random_state, set_host_random_state
from torchere.strategies import SingleDeviceStrategy, Step, TrainingTypePlugin


class Accelerator:
    """Composes a training type and a precision plugin on one kind of device.

    A subclass describes its devices, in the first group of methods. The defaults describe the host, or any
    ``device_type`` that ``torch.accelerator`` serves, once ``auto_device_count`` says how many there are.
    A plugin that is left out is chosen by the Trainer's arguments.
    """

    kind: ClassVar[str] = "accelerator"

    accelerator_name: str = "cpu"
    device_type: ClassVar[str] = "cpu"
    auto_priority: ClassVar[int | None] = None
    """``accelerator="auto"`` takes the available one with the highest. None: only when asked for."""
    missing_dtypes: ClassVar[tuple[torch.dtype, ...]] = ()
    default_strategy: ClassVar[str | None] = None
    """What ``strategy="auto"`` means here, if not the usual choice by the number of devices."""
    is_lazy: ClassVar[bool] = False
    """Whether the devices only record operations, and so need a training type that ``runs_lazy_devices``."""
    how_to_get: ClassVar[str] = f"Check the driver and the build of torch ({torch.__version__})"
    """The advice for a user who asks for these devices in vain."""
    _optimizers: Sequence[Optimizer] = ()
    _is_composed = _is_running = False

    def __init__(
        self,
        precision_plugin: PrecisionPlugin | None = None,
        training_type_plugin: TrainingTypePlugin | None = None,
    ) -> None:
        check.instance(self, "precision_plugin", precision_plugin, PrecisionPlugin, "a precision plugin", optional=True)
        check.instance(
            self, "training_type_plugin", training_type_plugin, TrainingTypePlugin, "a strategy", optional=True
        )
        self.given_plugins = [plugin for plugin in (precision_plugin, training_type_plugin) if plugin is not None]
        self.precision_plugin = precision_plugin or PrecisionPlugin()
        self.training_type_plugin = training_type_plugin or SingleDeviceStrategy()

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register(cls.accelerator_name, cls)

    # The devices

    @classmethod
    def is_available(cls) -> bool:
        return cls.auto_device_count() > 0

    @classmethod
    def is_present(cls) -> bool:
        """Whether the hardware itself is here, and not only an emulation. ``accelerator="auto"`` asks this."""
        return cls.is_available()

    @classmethod
    def auto_device_count(cls) -> int:
        """How many devices this process sees."""
        return 1

    def get_parallel_devices(self, devices: int | list[int]) -> list[torch.device]:
        """The first so many devices, or those with these indices."""
        indices = list(range(devices)) if isinstance(devices, int) else devices
        if self.device_type == "cpu":  # The host can be any number of devices.
            return [torch.device("cpu")] * len(indices)
        visible = self.auto_device_count()
        if max(indices) >= visible:
            raise ConfigurationError(
                f"devices={devices} asks for {self.device_type}:{max(indices)}, but this process sees {visible} such "
                f'device{"s" * (visible != 1)}. Ask for fewer, or use devices="auto".'
            )
        return [torch.device(self.device_type, index) for index in indices]

    def precision_alias(self, name: str) -> str:
        """The registered name that a ``precision`` argument stands for on these devices."""
        return name

    def setup_device(self, device: torch.device) -> None:
        """Make ``device`` this process's own, at the start of a run."""
        make_current(device)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Numbers that describe the device's load and memory at this moment."""
        return (
            dict(torch.get_device_module(self.device_type).memory_stats(device))
            if has_streams(self.device_type)
            else {}
        )

    def random_state(self) -> dict[str, Any]:
        """The state of every generator that a step may draw from, as tensors and plain values."""
        state = host_random_state()
        if is_started(self.device_type):
            runtime = torch.get_device_module(self.device_type)
            state[self.device_type] = [runtime.get_rng_state(device) for device in self._own_devices()]
        return state

    def set_random_state(self, state: dict[str, Any]) -> None:
        """The state may come from another kind of accelerator."""
        set_host_random_state(state)
        if has_streams(self.device_type):
            for device, device_state in zip(self._own_devices(), state.get(self.device_type, ()), strict=False):
                torch.get_device_module(device).set_rng_state(device_state, device)

    def _own_devices(self) -> list[torch.device]:
        training_type = self.training_type_plugin
        return training_type.devices if training_type.world_size == 1 else [training_type.root_device]

    @contextmanager
    def isolated_random_state(self) -> Iterator[None]:
        """What is drawn inside leaves no trace."""
        state = self.random_state()
        try:
            yield
        finally:
            self.set_random_state(state)

    # The two plugins

    def compose(
        self,
        training_type: TrainingTypePlugin,
        precision: PrecisionPlugin,
        devices: list[torch.device],
        num_nodes: int | None,
    ) -> None:
        """Put the three together. Each may refuse, and nothing has been started yet."""
        if precision.dtype in self.missing_dtypes:
            raise ConfigurationError(
                f"precision={precision.precision!r} computes in {precision.dtype}, which the "
                f'{self.accelerator_name} accelerator lacks. Use precision="32-true", or accelerator="cpu".'
            )
        strategy = f"strategy={training_type.strategy_name!r}"
        if self.is_lazy and not training_type.runs_lazy_devices:
            raise ConfigurationError(
                f"{strategy} cannot run on the {self.accelerator_name} accelerator. "
                f"Use strategy={self.default_strategy!r}."
            )
        if precision.needs_originals and not training_type.runs_originals:
            raise ConfigurationError(
                f"{type(precision).__name__} patches the module and its optimizers, but {strategy} runs copies or "
                f'shards of them. Use strategy="ddp", or precision={precision.precision!r}.'
            )
        reuse.take_from_earlier_trainer(precision, "precision_plugin")
        training_type.assign_devices(devices, num_nodes)
        training_type.compute_dtype = precision.dtype
        precision.assign_device(training_type.root_device)
        self.training_type_plugin, self.precision_plugin = training_type, precision
        self._is_composed = True
        reuse.note_use(self)

    @contextmanager
    def init_module(self, empty_init: bool) -> Iterator[None]:
        """Around the building of a module. Weights that will stay whole are built as ever, whatever ``empty_init``."""
        training_type = self.training_type_plugin
        device = torch.device(training_type.root_device if training_type.runs_originals else "cpu")
        is_empty = empty_init and training_type.shards_parameters
        with building_empty() if is_empty else device, self.precision_plugin.module_init_context():
            yield

    def setup(self, module: nn.Module, build_optimizers: Callable[[], list[Optimizer]] | None) -> list[Optimizer]:
        """Make the module ready to run, and to train if there are optimizers to build. Returns the final ones."""
        training_type, precision = self.training_type_plugin, self.precision_plugin
        self._is_running = True
        precision.convert_module(module)
        training_type.connect(module)
        is_on_meta = training_type.root_device.type != "meta" and bool(pending.waiting(module))
        if is_on_meta and not training_type.shards_parameters:
            self._fill(module)
        training_type.model_to_device()
        training_type.shard_parameters()
        if is_on_meta and training_type.shards_parameters:
            self._fill(module)
        training_type.copy_module_state()
        return precision.connect(module, []) if build_optimizers is None else self.setup_optimizers(build_optimizers)

    def _fill(self, module: nn.Module) -> None:
        """Give meta tensors their values, which all ranks draw from rank 0's random state."""
        from torchere.meta_device.filling import fill

        training_type = self.training_type_plugin
        device = torch.device("cpu") if self.is_lazy else training_type.root_device
        pending.allocate(module, device)
        draws_as_rank_zero = torch.initial_seed() == training_type.broadcast(torch.initial_seed())
        with nullcontext() if draws_as_rank_zero else self.isolated_random_state():
            self.set_random_state(training_type.broadcast(self.random_state()))
            fill(module, device)

    def setup_optimizers(self, build_optimizers: Callable[[], list[Optimizer]]) -> list[Optimizer]:
        """The second half of ``setup``."""
        training_type = self.training_type_plugin
        with training_type.building_optimizers():
            optimizers = build_optimizers()
            for optimizer in optimizers:
                check_state_is_whole(optimizer, training_type)
                training_type.check_optimizer(optimizer)
                move_state_to_parameters(optimizer)
        return self._use(training_type.wrap(self.precision_plugin.connect(training_type.module, optimizers)))

    def replace_optimizers(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Go on with these, of which some may be in use already. All ranks call this, between two steps."""
        return self._use([each if each in self._optimizers else self._adopt(each) for each in optimizers])

    def _adopt(self, optimizer: Optimizer) -> Optimizer:
        training_type, precision = self.training_type_plugin, self.precision_plugin
        check_adopts_optimizers(precision, "connect")
        check_adopts_optimizers(training_type, "wrap")
        check_state_is_whole(optimizer, training_type)
        training_type.check_optimizer(optimizer)
        move_state_to_parameters(optimizer)
        return training_type.adopt_optimizer(precision.adopt_optimizer(optimizer))

    def _use(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        self._optimizers = list(optimizers)
        self.precision_plugin.track_gradients(list(map(self.training_type_plugin.gradient_holder, optimizers)))
        return optimizers

    def to_device(self, batch: Any) -> Any:
        return self.training_type_plugin.batch_to_device(self.precision_plugin.convert_input(batch))

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        if step.context is nullcontext:  # float32 pays nothing.
            return self.training_type_plugin.run_step(step, args)
        with step.context():
            return self.training_type_plugin.run_step(step, args)

    def backward(
        self, loss: Tensor | None, differentiate: Callable[[Tensor], None], votes: Sequence[float] | None
    ) -> Sequence[float]:
        """One backward pass. The last of an update has ``votes``, a few control values, and returns their sums."""
        scaled = partial(self.precision_plugin.backward, differentiate=differentiate)
        if votes is None:
            self.training_type_plugin.accumulate(loss, scaled)
            return ()
        sums = self.training_type_plugin.synchronize(loss, scaled, votes)
        if sums is None and votes:
            raise ConfigurationError(
                f"{type(self.training_type_plugin).__name__}.synchronize returned None. It must return the sums of "
                "the votes: end it with `return self.agree(votes)`."
            )
        return sums

    def finish_gradients(self, optimizer: Optimizer, correction: float = 1.0) -> None:
        """Turn what backward left into the true gradients: unscaled, and multiplied by ``correction``."""
        precision = self.precision_plugin
        if precision.scales_loss:
            holder = self.training_type_plugin.gradient_holder(optimizer)
            self.training_type_plugin.agree_on_overflow(precision.main_params(holder))
            precision.unscale(holder)
        if correction != 1:
            self.scale_gradients(optimizer, correction)

    def scale_gradients(self, optimizer: Optimizer, factor: float) -> None:
        gradients = self.precision_plugin.gradients(self.training_type_plugin.gradient_holder(optimizer))
        self.training_type_plugin.scale_gradients(optimizer, gradients, factor)

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> Tensor | None:
        """Returns the norm before clipping, if it is by norm and the training type tells it."""
        training_type = self.training_type_plugin
        parameters = list(self.precision_plugin.main_params(training_type.gradient_holder(optimizer)))
        clip = training_type.clip_grad_norm if algorithm == "norm" else training_type.clip_grad_value
        return clip(optimizer, parameters, limit)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> bool | Tensor:
        """Step, unless the precision plugin skips it. Returns whether it stepped, which may be still on the device."""
        training_type, precision = self.training_type_plugin, self.precision_plugin
        step = partial(training_type.optimizer_step, optimizer, closure, **kwargs)
        holder = training_type.gradient_holder(optimizer) if precision.scales_loss else optimizer
        return precision.optimizer_step(holder, step)

    def teardown(self, optimizers: Sequence[Optimizer] = ()) -> None:
        """Leave nothing on the device."""
        for optimizer in optimizers:
            move_state_to_host(optimizer)
        self._optimizers, self._is_running = (), False
        self.precision_plugin.teardown()
        self.training_type_plugin.teardown()
