"""Finding out whether an optimizer can be sharded, by training toy parameters with it: whole, and shared out.

The trial is short. It cannot see what an optimizer begins to do only after many steps.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchere.batches.nesting import is_sharded, leaves, map_tensors
from torchere.errors import ConfigurationError, warn
from torchere.strategies.base import TrainingTypePlugin
from torchere.strategies.optimizer_shards.share import Share, merged, parameters_of
from torchere.strategies.optimizer_shards.toy import ToyMaker, toy_shape, uneven_noise

Place = Callable[[Tensor, Tensor], Tensor]

# torch's own classes that need no trial: those that can step any elements of a parameter, some rows, or only all of it.
_BY_ELEMENT = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad}
_BY_ELEMENT |= {optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD}
_BY_ROW = {*_BY_ELEMENT, optim.Muon}
_BY_PARAMETER = {*_BY_ROW, optim.Adafactor, optim.SparseAdam}
_IS_RANDOM = "It draws random numbers, and a trial on toy parameters could not show that its updates are right"
_GRADIENT_SIZES = (0.01, 1.0, 30.0, 1.0)  # Small ones show slight effects, and large ones make clipping set in.
_LEAST_RATE = 0.01  # A warm-up begins at 0, where all optimizers agree.


def check_whole_parameters(optimizer: Optimizer, strategy_name: str, shares_gradients: bool) -> None:
    """Raise unless each rank can step some of the parameters, and leave the rest to the others."""
    if type(optimizer) in _BY_PARAMETER or getattr(optimizer, "supports_sharding", None):
        return
    if fault := _fault_by_parameter(optimizer, shares_gradients):
        raise ConfigurationError(_message(optimizer, strategy_name, fault, '"ddp"'))


def check_parts_of_parameters(optimizer: Optimizer, strategy: TrainingTypePlugin, place: Place) -> None:
    """Raise on all ranks unless it can step DTensors. ``place(tensor, like)`` shards a tensor as ``like`` is."""
    if type(optimizer) in _BY_ROW or getattr(optimizer, "supports_sharding", None):
        return
    own = _fault_of(optimizer, partial(_SplitByRow, optimizer, place, strategy.load_optimizer_state))
    if fault := next(filter(None, strategy.gather_objects(own, "trying an optimizer")), None):
        others = '"ddp"' if _fault_by_parameter(optimizer, shares_gradients=False) else '"ddp_zero1" or "ddp"'
        if fault != _IS_RANDOM:
            raise ConfigurationError(_message(optimizer, strategy.strategy_name, fault, others))
        if strategy.is_global_zero:
            warn(_message(optimizer, strategy.strategy_name, fault, others))


def check_fragments(optimizer: Optimizer, strategy_name: str) -> None:
    """Raise unless it can step any flat stretch of a parameter by itself."""
    if type(optimizer) in _BY_ELEMENT or getattr(optimizer, "supports_sharding", None):
        return
    if fault := _fault_of_modes(optimizer) or _fault_of(optimizer, partial(_SplitByElement, optimizer)):
        others = '"ddp"' if _fault_by_parameter(optimizer, shares_gradients=False) else '"ddp_zero1" or "ddp"'
        raise ConfigurationError(_message(optimizer, strategy_name, fault, others))


def _message(optimizer: Optimizer, strategy_name: str, fault: str, alternatives: str) -> str:
    return (
        f"Under strategy={strategy_name!r} each rank's {type(optimizer).__name__} sees only a share of the weights. "
        f"{fault}. Use strategy={alternatives}. If you know that it is right when sharded, set supports_sharding = "
        "True on the optimizer or on its class."
    )


def _fault_by_parameter(optimizer: Optimizer, shares_gradients: bool) -> str | None:
    return _fault_of_modes(optimizer) or _fault_of(optimizer, partial(_SplitByParameter, optimizer, shares_gradients))


def _fault_of_modes(optimizer: Optimizer) -> str | None:
    has_modes = all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))
    return "Its train() and eval() would convert only that share" if has_modes else None


def _fault_of(optimizer: Optimizer, make_split: Callable[[], "_Whole"]) -> str | None:
    if getattr(optimizer, "supports_sharding", None) is False:
        return "It sets supports_sharding = False"
    try:
        with _apart_from_the_run(parameters_of(optimizer)[0].device):
            whole, split = _Whole(optimizer), make_split()
            expected, found = _train(whole), _train(split)
            is_close = partial(_is_close, tolerance=split.tolerances[whole.mode.has_seen_half])
            has_same_weights = is_close(found.updates, expected.updates)
            if has_same_weights and is_close(found.states, expected.states):
                return None
            again = _train(_Whole(optimizer, seed=1))
    except Exception as error:
        return f"A trial on toy parameters raised {error!r}, so nothing is known of its result"
    if not has_same_weights:
        is_random = not is_close(again.updates, expected.updates)
        return _IS_RANDOM if is_random else "In a trial on toy parameters, that gave other updates than one process's"
    if is_close(again.states, expected.states):  # Otherwise it holds what no two runs share, such as ids.
        return "In a trial on toy parameters, that gave another state_dict than one process's, so a resume would fail"
    return None


class _Outcome(NamedTuple):
    updates: list[list[Tensor]]
    states: list[Any]


def _train(toy: "_Whole") -> _Outcome:
    """A few steps, a save and a load, and a few more."""
    generator, start, outcome = torch.Generator().manual_seed(1), toy.weights(), _Outcome([], [])
    for _ in range(2):
        if outcome.states:
            toy.load_state_dict(outcome.states[-1])
        for size in _GRADIENT_SIZES:
            toy.step([size * uneven_noise(toy_shape(weight), generator) for weight in start])
            outcome.updates.append([weight - before for weight, before in zip(toy.weights(), start, strict=True)])
        outcome.states.append(map_tensors(toy.state_dict(), _gathered))
    return outcome


class _Whole:
    """The optimizer as one process runs it."""

    tolerances = (1e-5, 0.01)
    """For an optimizer that computes in full precision, and for one that uses half."""

    def __init__(self, original: Optimizer, place: Place = lambda tensor, _: tensor, seed: int = 0) -> None:
        self.optimizer, self._place = ToyMaker(original, place).optimizer, place
        self.parameters = parameters_of(self.optimizer)
        self.mode = _SameDrawEachTime(self.parameters[0].device, seed)
        for group in self.optimizer.param_groups:
            if isinstance(group.get("lr"), (int, float)):
                group["lr"] = max(group["lr"], _LEAST_RATE)

    def step(self, noise: list[Tensor]) -> None:
        self.step_with(self.optimizer.step, dict(zip(self.parameters, noise, strict=True)))

    def step_with(self, step: Callable[..., Any], noise: dict[Tensor, Tensor]) -> None:
        def closure() -> Tensor:
            for parameter, values in noise.items():  # Gradients depend on the weights, for one that takes two passes.
                placed = self._place(values.to(parameter.device, parameter.dtype), parameter)
                parameter.grad = parameter.detach() + placed
            return torch.ones(())

        closure()
        with self.mode:
            step(**{"closure": closure} if "closure" in inspect.signature(self.optimizer.step).parameters else {})

    def weights(self) -> list[Tensor]:
        return [_gathered(parameter) for parameter in self.parameters]

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.optimizer.load_state_dict(map_tensors(state, Tensor.clone))


class _SplitByParameter(_Whole):
    """Two ranks, played in turn by this process."""

    def __init__(self, original: Optimizer, shares_gradients: bool) -> None:
        self._shares_gradients = shares_gradients
        self._ranks = [_Whole(original), _Whole(original)]
        self._shares = []
        for rank, toy in enumerate(self._ranks):
            own = set(toy.parameters[rank::2])
            groups = [{"params": [p for p in group["params"] if p in own]} for group in toy.optimizer.param_groups]
            self._shares.append(Share(toy.optimizer, groups))

    def step(self, noise: list[Tensor]) -> None:
        for rank, (toy, share) in enumerate(zip(self._ranks, self._shares, strict=True)):
            given = list(zip(toy.parameters, noise, strict=True))
            toy.step_with(share.step, dict(given[rank::2] if self._shares_gradients else given))
        for index, copies in enumerate(zip(*(toy.parameters for toy in self._ranks), strict=True)):
            copies[1 - index % 2].data.copy_(copies[index % 2].data)

    def weights(self) -> list[Tensor]:
        return self._ranks[0].weights()

    def state_dict(self) -> Any:
        return merged([toy.state_dict() for toy in self._ranks])

    def load_state_dict(self, state: Any) -> None:
        for share in self._shares:
            share.load_whole_state(map_tensors(state, Tensor.clone))


class _SplitByRow(_Whole):
    """All ranks together, on real DTensors."""

    tolerances = (1e-3, 0.05)  # Sums are taken in another order.

    def __init__(self, original: Optimizer, place: Place, load: Callable[[Optimizer, Any], None]) -> None:
        super().__init__(original, place)
        self._load = load

    def load_state_dict(self, state: Any) -> None:
        self._load(self.optimizer, map_tensors(state, Tensor.clone))


class _SplitByElement(_Whole):
    """Two ranks, played in turn by this process, each with half of every flattened parameter."""

    def __init__(self, original: Optimizer) -> None:
        self._shapes = [toy_shape(parameter) for parameter in parameters_of(original)]
        self._ranks = [_Whole(original, partial(_half, rank)) for rank in range(2)]

    def step(self, noise: list[Tensor]) -> None:
        for toy in self._ranks:
            toy.step(noise)

    def weights(self) -> list[Tensor]:
        return list(map(_joined_halves, *(toy.weights() for toy in self._ranks), self._shapes))

    def state_dict(self) -> Any:
        self._states = first, second = [map_tensors(toy.state_dict(), Tensor.clone) for toy in self._ranks]
        joined = {
            index: {
                key: _joined_halves(half, second["state"][index][key], self._shapes[index]) for key, half in own.items()
            }
            for index, own in first["state"].items()
        }
        return first | {"state": joined}

    def load_state_dict(self, state: Any) -> None:
        for toy, own in zip(self._ranks, self._states, strict=True):
            toy.load_state_dict(own)


def _half(rank: int, tensor: Tensor, _: Tensor) -> Tensor:
    """Of an odd number of elements, both get the middle one."""
    flat, size = tensor.flatten(), -(-tensor.numel() // 2)
    return (flat[len(flat) - size :] if rank else flat[:size]).clone() if tensor.ndim else tensor


def _joined_halves(first: Any, second: Any, shape: list[int]) -> Any:
    if not isinstance(first, Tensor) or first.shape != (-(-math.prod(shape) // 2),):
        return first
    return torch.cat([first, second[math.prod(shape) % 2 :]]).view(shape)


def _gathered(tensor: Any) -> Tensor:
    whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor.detach()
    return whole.to("cpu", copy=True)  # type: ignore[no-any-return]


def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
    ours, theirs = dict(leaves(found)), dict(leaves(expected))
    return ours.keys() == theirs.keys() and all(_is_close_value(ours[path], theirs[path], tolerance) for path in ours)


def _is_close_value(found: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        if found.shape != expected.shape:
            return False
        found, expected = (tensor.to("cpu", torch.complex128).nan_to_num(0, 0, 0) for tensor in (found, expected))
        return bool((found - expected).norm() <= tolerance * expected.norm())
    if isinstance(found, Real) and isinstance(expected, Real):
        return math.isclose(found, expected, rel_tol=tolerance) or (math.isnan(found) and math.isnan(expected))
    return type(found) is type(expected)


@contextmanager
def _apart_from_the_run(device: torch.device) -> Iterator[None]:
    """The trial warns of nothing, and leaves torch's random state as it was."""
    devices = [] if device.type == "cpu" else [device]
    with warnings.catch_warnings(), torch.random.fork_rng(devices, device_type=device.type):
        warnings.simplefilter("ignore")
        yield


class _SameDrawEachTime(TorchFunctionMode):
    """Noise then does not depend on the order of the parameters, so an optimizer that adds some can be compared."""

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__()
        generators = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        self._reseed = partial(generators.manual_seed, seed)
        self.has_seen_half = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._reseed()
        result = function(*args, **kwargs or {})
        self.has_seen_half |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result
