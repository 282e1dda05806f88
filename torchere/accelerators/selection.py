"""From the Trainer's arguments to one composed accelerator."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchere.accelerators import lone_copies, reuse
from torchere.accelerators.base import Accelerator
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError
from torchere.plugins.environments import ClusterEnvironment, ProcessGroupEnvironment, detect_environment
from torchere.plugins.io import CheckpointIO
from torchere.registry import KINDS, StrategyRegistry
from torchere.strategies import TrainingTypePlugin
from torchere.strategies.launchers import is_interactive
from torchere.strategies.launchers.script import end_earlier_job
from torchere.unsupported import PLUGIN_NAMES, refuse

Devices = int | str | Sequence[int]


def select(
    accelerator: Any, strategy: Any, precision: Any, plugins: Any, devices: Devices, num_nodes: int | None
) -> tuple[Accelerator, str]:
    """The accelerator with both plugins in place, and a line that says what was chosen and why."""
    end_earlier_job()
    plugins, devices = to_builtin(plugins), to_builtin(devices)
    given = _Given()
    for kind, choice in zip(KINDS, (accelerator, strategy, precision), strict=True):
        if choice not in (None, "auto"):
            given.add(choice, kind)
    for plugin in plugins if isinstance(plugins, (list, tuple)) else [plugins] if plugins else []:
        given.add(plugin)
    wanted = _parse_devices(devices)
    reasons: dict[str, str] = {}

    training_type = reuse.as_given(given.build("strategy"))
    chosen = reuse.unshared(given.build("accelerator"))
    if chosen is None:
        chosen, reasons["accelerator"] = _best_accelerator(training_type)
    if not chosen.is_available():
        usable = [name for name, cls in _accelerator_classes().items() if _is_usable(cls)]
        raise ConfigurationError(
            f"accelerator={chosen.accelerator_name!r}: this process sees no {chosen.device_type} device. "
            f"{chosen.how_to_get}, or choose from: auto, {', '.join(usable)}."
        )
    if is_automatic := training_type is None:
        environment = given.build("cluster environment") or detect_environment()
        name, reasons["strategy"] = _best_strategy(chosen, wanted, num_nodes, environment)
        training_type = reuse.as_given(StrategyRegistry.get(name))
    given.attach_to(training_type)
    if is_automatic or training_type.cluster_environment:  # To name a strategy of one process is to ask for that.
        lone_copies.refuse(training_type, given.build("cluster environment"), num_nodes)
    precision_plugin = given.build("precision", chosen.precision_alias) or StrategyRegistry.get("32-true")

    chosen.compose(training_type, precision_plugin, _resolve_devices(chosen, training_type, wanted), num_nodes)
    if wanted is None and len(training_type.devices) > 1:
        reasons["devices"] = "all that this node offers"
    return chosen, _describe(chosen, reasons)


def with_amp_backend(precision: Any, amp_backend: str, amp_level: str | None) -> Any:
    """The ``precision`` that Lightning 1's three arguments for it stand for."""
    if str(amp_backend).lower() not in ("native", "apex"):
        raise ConfigurationError(f'amp_backend={amp_backend!r}: choose "native" or "apex".')
    if precision != "apex" and amp_backend.lower() == "native" and amp_level is None:
        return precision
    if precision != "apex" and (amp_backend.lower() == "native" or precision not in (16, "16", "16-mixed")):
        raise ConfigurationError(
            f"precision={precision!r}, amp_backend={amp_backend!r} and amp_level={amp_level!r} do not go together. "
            'For Apex, pass precision="apex"; otherwise leave amp_backend and amp_level out.'
        )
    return StrategyRegistry.get("apex", **({"amp_level": amp_level} if amp_level else {}))


class _Given:
    """What the user named, by kind, wherever they named it."""

    def __init__(self) -> None:
        self._choices: dict[str, Any] = {}

    def add(self, choice: Any, expected: str | None = None) -> None:
        kind = _kind_of(choice, expected)
        earlier = self._choices.get(kind)
        if earlier is not None and not _agree(earlier, choice):
            raise ConfigurationError(
                f"The {kind} is given twice, as {_label(earlier)} and as {_label(choice)}. Keep one of them."
            )
        if earlier is None or _is_name(earlier):
            self._choices[kind] = choice
        for plugin in getattr(choice, "given_plugins", ()):
            self.add(plugin)

    def build(self, kind: str, alias: Any = str) -> Any:
        choice = self._choices.get(kind)
        return StrategyRegistry.get(alias(str(choice))) if _is_name(choice) else choice

    def attach_to(self, training_type: TrainingTypePlugin) -> None:
        for plugin in training_type.given_plugins:
            self.add(plugin)
        training_type.checkpoint_io = self.build("checkpoint storage") or training_type.checkpoint_io
        if training_type.cluster_environment:  # A training type of one process has no use for one.
            training_type.cluster_environment = self.build("cluster environment") or training_type.cluster_environment


def _is_name(choice: Any) -> bool:
    return isinstance(choice, (str, int))


def _label(choice: Any) -> str:
    return repr(choice) if _is_name(choice) else f"a {type(choice).__name__}"


def _kind_of(choice: Any, expected: str | None) -> str:
    if _is_name(choice):
        if choice in PLUGIN_NAMES and choice not in StrategyRegistry:
            what, instead = PLUGIN_NAMES[choice]
            refuse(f"{what} ({choice!r})", instead)
        return StrategyRegistry.entry(choice, expected).kind
    if isinstance(choice, type):
        raise ConfigurationError(f"{choice.__name__} is a class. Pass an instance: {choice.__name__}().")
    others = {ClusterEnvironment: "cluster environment", CheckpointIO: "checkpoint storage"}
    kind = next((name for cls, name in others.items() if isinstance(choice, cls)), getattr(choice, "kind", None))
    if kind not in (*KINDS, *others.values()) or expected not in (None, kind):
        place = f"{kind}=" if kind in KINDS else "plugins=" if kind in others.values() else None
        fix = f"Pass it as {place}..." if place else "Pass a registered name, or an instance of a plugin class."
        raise ConfigurationError(f"{expected or 'plugins'} cannot be {_label(choice)}. {fix}")
    return str(kind)


def _agree(first: Any, second: Any) -> bool:
    """Two spellings of one name agree, and so do a name and an instance that it could have built."""
    if not _is_name(first):
        return _agree(second, first) if _is_name(second) else first is second
    entry = StrategyRegistry.entry(first)
    if _is_name(second):
        return entry is StrategyRegistry.entry(second)
    params = entry.init_params.items()
    return type(second) is entry.cls and all(getattr(second, key, None) == value for key, value in params)


def _parse_devices(devices: Devices) -> int | list[int] | None:
    """A count, a list of indices, or None for all."""
    if devices in ("auto", -1, "-1", None):
        return None
    parsed: Any = devices
    if isinstance(devices, str) and devices.replace(",", "").replace(" ", "").isdigit():
        indices = [int(part) for part in devices.replace(",", " ").split()]
        parsed = indices if "," in devices else int(devices) if len(indices) == 1 else None
    elif isinstance(devices, (tuple, range)):
        parsed = list(devices)
    is_count = type(parsed) is int and parsed > 0
    is_list = isinstance(parsed, list) and parsed and all(type(index) is int and index >= 0 for index in parsed)
    if not is_count and not is_list:
        raise ConfigurationError(f'devices={devices!r}: give a count such as 2, indices such as [0, 1], or "auto".')
    return parsed  # type: ignore[no-any-return]


def _accelerator_classes() -> dict[str, Any]:
    entries = map(StrategyRegistry.entry, StrategyRegistry.available_accelerators())
    return {entry.name: entry.cls for entry in entries}


def _is_usable(accelerator: type[Accelerator]) -> bool:
    try:
        return accelerator.is_available()
    except ConfigurationError:  # Its library is broken, which must not hide the error about another accelerator.
        return False


def _best_accelerator(training_type: TrainingTypePlugin | None) -> tuple[Accelerator, str]:
    ranked = {name: cls for name, cls in _accelerator_classes().items() if cls.auto_priority is not None}
    # A user's subclass inherits its priority, and must not take the place of the class it is built on.
    ranked = {name: cls for name, cls in ranked.items() if "auto_priority" in vars(cls) or name == cls.device_type}
    names: Iterable[str] = sorted(ranked, key=lambda name: -ranked[name].auto_priority)
    if training_type and training_type.devices:
        device_type = training_type.devices[0].type
        name = next((name for name in names if ranked[name].device_type == device_type), device_type)
        return StrategyRegistry.get(StrategyRegistry.entry(name, "accelerator").name), "the strategy's devices"
    name = next(name for name in names if ranked[name].is_present())
    return StrategyRegistry.get(name), "no GPU found" if ranked[name].device_type == "cpu" else "the fastest here"


def _best_strategy(
    accelerator: Accelerator,
    wanted: int | list[int] | None,
    num_nodes: int | None,
    environment: ClusterEnvironment,
) -> tuple[str, str]:
    if accelerator.default_strategy:
        return accelerator.default_strategy, "the accelerator's own"
    count = len(wanted) if isinstance(wanted, list) else wanted
    if environment.creates_processes_externally and environment.world_size() > 1:
        if count == 1 and ProcessGroupEnvironment.detect() and environment.local_world_size() != 1:
            return "single_device", "one device asked for, in a job that is already running"
        return "ddp", f"{environment.world_size()} processes found by {type(environment).__name__}"
    if (count or accelerator.auto_device_count()) == 1 and (num_nodes or 1) == 1:
        return "single_device", "one device"
    return ("ddp_fork", "several devices, in a notebook") if is_interactive() else ("ddp", "several devices")


def _resolve_devices(
    accelerator: Accelerator, training_type: TrainingTypePlugin, wanted: int | list[int] | None
) -> list[torch.device]:
    if own := training_type.devices:
        devices = accelerator.get_parallel_devices([device.index or 0 for device in own])
        asked = devices if wanted in (None, len(own)) else accelerator.get_parallel_devices(wanted or 1)
        if asked != devices or any(device.type != accelerator.device_type for device in own):
            raise ConfigurationError(
                f"The strategy was built for {', '.join(map(str, own))}, but the Trainer has "
                f"accelerator={accelerator.accelerator_name!r} and devices={wanted or 'auto'}. Give the devices once."
            )
        return devices
    environment, visible = training_type.cluster_environment, accelerator.auto_device_count()
    if environment and environment.creates_processes_externally:
        on_this_node = environment.local_world_size() or max(visible, environment.local_rank() + 1)
        has_own_gpu = visible == 1 and accelerator.device_type != "cpu"  # As with srun --gpus-per-task=1.
        if has_own_gpu and wanted in (None, 1, on_this_node):
            return accelerator.get_parallel_devices([0] * on_this_node)
        wanted = wanted or on_this_node
    return accelerator.get_parallel_devices(wanted or training_type.default_device_count(visible))


def _describe(accelerator: Accelerator, reasons: dict[str, str]) -> str:
    training_type, precision = accelerator.training_type_plugin, accelerator.precision_plugin
    choices = {
        "accelerator": accelerator.accelerator_name,
        "strategy": training_type.strategy_name,
        "devices": len(training_type.devices),
        "precision": (precision.precision_name or precision.precision)
        + (f" ({precision.remark})" if precision.remark else ""),
    }
    return ", ".join(
        f"{name}={value}" + (f" (auto: {reasons[name]})" if name in reasons else "") for name, value in choices.items()
    )
