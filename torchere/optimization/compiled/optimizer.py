"""Tracing the ``step`` of torch's own optimizers, on the state of the user's.

Numbers such as the learning rate reach the graph in a tensor, so that a scheduler causes no recompilation.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

TRACEABLE: dict[str, type[Optimizer]] = {
    kind.__name__: kind
    for kind in (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.Adagrad, optim.Adadelta, optim.RMSprop)
}

State = dict[str, Tensor]

Group = tuple[dict[str, Any], list[Tensor], list[State]]
"""A parameter group's settings, its parameters, and the state of each."""

_NUMBER, _PAIR = "number", "pair"
"""These stand for a setting whose value comes in the tensor of numbers."""

_ONE_BY_ONE = {"foreach": False, "fused": False, "capturable": False}
"""The compiler fuses the plainest implementation by itself."""

_NO_STATE: State = {}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_started(optimizer: Optimizer) -> bool:
    """Whether it has state, or needs none."""
    return bool(optimizer.state) or all(
        type(optimizer) is optim.SGD and not group["momentum"] for group in optimizer.param_groups
    )


class OptimizerReader:
    """Reads an optimizer before every step. The compiler's guards then notice whatever has changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: list[float] = []
        self._tensor = torch.empty(0)

    def read(self, optimizer: Optimizer, clip_limit: float = 0.0) -> tuple[str, list[Group], Tensor]:
        """The arguments of ``step_optimizer``. The first of the numbers is ``clip_limit``."""
        groups, numbers, state = [], [clip_limit], optimizer.state
        for group in optimizer.param_groups:
            settings: dict[str, Any] = {}
            for name in optimizer.defaults:
                value = group[name]
                if value is None or value is True or value is False or isinstance(value, Tensor):
                    settings[name] = value
                elif name == "betas":
                    settings[name] = _PAIR
                    numbers += value
                elif value or name == "lr":  # Any other 0 turns a part of the step off, which the graph then lacks.
                    settings[name] = _NUMBER
                    numbers.append(value)
                else:
                    settings[name] = 0
            states = [state.get(parameter, _NO_STATE) for parameter in group["params"]]
            if self._device.type != "cpu":
                _move_step_counts(group["params"], states)
            groups.append((settings, group["params"], states))
        if numbers != self._numbers:
            self._numbers = numbers = list(map(float, numbers))
            self._tensor = torch.tensor(numbers, dtype=torch.float64).to(self._device, non_blocking=True)
        return type(optimizer).__name__, groups, self._tensor


def _move_step_counts(parameters: list[Tensor], states: list[State]) -> None:
    """torch keeps them on the host, where a CUDA graph cannot count. Its eager step takes them in either place."""
    for parameter, state in zip(parameters, states, strict=True):
        if "step" in state and state["step"].is_cpu:
            state["step"] = state["step"].to(parameter.device, non_blocking=True)


def lacks_state(kind: str, groups: list[Group], gradients: Sequence[Tensor | None]) -> bool:
    """Whether a parameter is due for its first step, which makes its state and must therefore be eager."""
    is_lacking = [
        not state and (kind != "SGD" or settings["momentum"] != 0) for settings, _, states in groups for state in states
    ]
    return any(lacks and gradient is not None for lacks, gradient in zip(is_lacking, gradients, strict=True))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def step_optimizer(
    kind: str, groups: list[Group], numbers: Tensor, gradients: Sequence[Tensor | None], allowed: Tensor | None
) -> None:
    """Step the parameters and their state, unless ``allowed`` is false. There is a gradient, or None, for each."""
    stand_in = object.__new__(TRACEABLE[kind])
    stand_in.defaults, stand_in.param_groups, stand_in.state = {}, [], defaultdict(dict)
    scalars = numbers[1:].unbind()
    next_scalar, remaining = iter(scalars).__next__, iter(gradients)
    copies: dict[Tensor, Tensor] = {}  # The stand-in steps these, so that the result can still be dropped.
    with torch.no_grad(), torch.autocast(numbers.device.type, enabled=False):
        for settings, parameters, states in groups:
            stepped = []
            for parameter, state, gradient in zip(parameters, states, remaining, strict=False):
                if gradient is not None:
                    copies |= {tensor: tensor.clone() for tensor in (parameter, *state.values())}
                    stepped.append(copy := copies[parameter])
                    copy.grad, stand_in.state[copy] = gradient, {name: copies[held] for name, held in state.items()}
            values = {name: _value_of(setting, next_scalar) for name, setting in settings.items()}
            stand_in.param_groups.append(values | _ONE_BY_ONE | {"params": stepped})
        with _TensorsAsNumbers(scalars):
            inspect.unwrap(TRACEABLE[kind].step)(stand_in)  # Its wrappers call hooks and the profiler.
        for tensor, copy in copies.items():
            tensor.copy_(copy if allowed is None else torch.where(allowed, copy, tensor))


def _value_of(setting: Any, next_scalar: Callable[[], Tensor]) -> Any:
    if isinstance(setting, str):
        return next_scalar() if setting == _NUMBER else (next_scalar(), next_scalar())
    return setting


class _TensorsAsNumbers(TorchFunctionMode):
    """Lets code that was written for Python numbers take tensors without reading them, which a graph cannot do."""

    def __init__(self, settings: Sequence[Tensor]) -> None:
        super().__init__()
        self._settings = set(settings)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.item:  # The count of steps. Its powers need float64: 1 - 0.999 keeps few digits.
            return args[0].double()
        if func in (Tensor.pow, Tensor.__pow__):  # A view makes Inductor store it, and not compute it for each element.
            return (power := func(*args)).as_strided(power.shape, power.stride())
        if func in (Tensor.ne, Tensor.gt) and args[0] in self._settings:  # As in `if momentum != 0`.
            return True
        for name in ("alpha", "value"):  # As in `parameter.add_(gradient, alpha=-lr)`.
            if isinstance(kwargs.get(name), Tensor):
                args = (args[0], args[1] * kwargs.pop(name), *args[2:])
        return func(*args, **kwargs)
