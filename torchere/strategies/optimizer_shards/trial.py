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
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchere.batches.nesting import is_sharded, leaves, map_tensors
from torchere.errors import ConfigurationError
from torchere.strategies.optimizer_shards.share import Share, merged, parameters_of
from torchere.strategies.optimizer_shards.toy import ToyMaker, toy_shape, uneven_noise

Place = Callable[[Tensor, Tensor], Tensor]

_BY_ELEMENT = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad}
_BY_ELEMENT |= {optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD}
_BY_PARAMETER = {*_BY_ELEMENT, optim.Adafactor, optim.SparseAdam, optim.Muon}
_GRADIENT_SIZES = (1.0, 30.0, 0.01, 1.0)  # So that clipping sets in for some steps.
_LEAST_RATE = 0.01  # A warm-up begins at 0, where all optimizers agree.


def check_whole_parameters(optimizer: Optimizer, strategy_name: str, shares_gradients: bool) -> None:
    """Raise unless each rank can step some of the parameters, and leave the rest to the others."""
    if type(optimizer) in _BY_PARAMETER or getattr(optimizer, "supports_sharding", None):
        return
    has_modes = all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))
    fault = "Its train() and eval() would convert only one rank's share of the weights" if has_modes else None
    if fault := fault or _fault_of(optimizer, partial(_SplitByParameter, optimizer, shares_gradients)):
        raise _refusal(optimizer, strategy_name, fault, '"ddp"')


def check_parts_of_parameters(optimizer: Optimizer, strategy: Any, place: Place) -> None:
    """Raise on all ranks unless it can step DTensors. ``place(tensor, like)`` shards a tensor as ``like`` is."""
    if type(optimizer) in _BY_ELEMENT or getattr(optimizer, "supports_sharding", None):
        return
    own = _fault_of(optimizer, partial(_SplitByRow, optimizer, place))
    if fault := next(filter(None, strategy.gather_objects(own, "trying an optimizer")), None):
        serves_zero1 = not _fault_of(optimizer, partial(_SplitByParameter, optimizer, False))
        is_plain = serves_zero1 and not hasattr(optimizer, "eval")
        raise _refusal(optimizer, strategy.strategy_name, fault, '"ddp_zero1" or "ddp"' if is_plain else '"ddp"')


def _refusal(optimizer: Optimizer, strategy_name: str, fault: str, alternatives: str) -> ConfigurationError:
    return ConfigurationError(
        f"strategy={strategy_name!r} cannot share {type(optimizer).__name__} among the ranks. {fault}. Use "
        f"strategy={alternatives}. If you know that it is right when sharded, set supports_sharding = True on the "
        "optimizer or on its class."
    )


def _fault_of(optimizer: Optimizer, split: Callable[[], "_Whole"]) -> str | None:
    if getattr(optimizer, "supports_sharding", None) is False:
        return "It sets supports_sharding = False"
    try:
        with _apart_from_the_run(parameters_of(optimizer)[0].device):
            expected, found = _train(_Whole(optimizer)), _train(split())
    except Exception as error:
        return f"A trial on toy parameters raised {error!r}, so nothing is known of its result"
    if not _is_close(found["updates"], expected["updates"]):
        return "In a trial on toy parameters its updates differed from one process's, as if it sums over weights"
    if not _is_close(found, expected):
        return "In a trial on toy parameters its state_dict differed from one process's, so it could not be resumed"
    return None


def _train(toy: "_Whole") -> dict[str, Any]:
    """A few steps, a save and a load, and a few more."""
    generator, start = torch.Generator().manual_seed(1), toy.weights()
    outcome: dict[str, Any] = {}
    for stage in ("updates", "resumed"):
        for size in _GRADIENT_SIZES:
            toy.step([size * uneven_noise(toy_shape(weight), generator) for weight in start])
        outcome[stage] = [weight - before for weight, before in zip(toy.weights(), start, strict=True)]
        outcome[f"{stage} state"] = state = map_tensors(toy.state_dict(), Tensor.clone)
        toy.load_state_dict(state)
    return outcome


class _Whole:
    """The optimizer as one process runs it."""

    def __init__(self, original: Optimizer, place: Place = lambda tensor, _: tensor) -> None:
        self.optimizer, self._place = ToyMaker(original, place).optimizer, place
        self.parameters = parameters_of(self.optimizer)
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
        with _SameDrawEachTime(self.parameters[0].device):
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

    def state_dict(self) -> Any:
        self._sharded_state = super().state_dict()
        return map_tensors(self._sharded_state, _gathered)

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(self._sharded_state)


def _gathered(tensor: Any) -> Tensor:
    whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor.detach()
    return whole.to("cpu", copy=True)  # type: ignore[no-any-return]


def _is_close(found: Any, expected: Any) -> bool:
    ours, theirs = dict(leaves(found)), dict(leaves(expected))
    return ours.keys() == theirs.keys() and all(_is_close_value(ours[path], theirs[path]) for path in ours)


def _is_close_value(found: Any, expected: Any) -> bool:
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        if found.shape != expected.shape:
            return False
        tolerance = 0.05 if expected.dtype in (torch.float16, torch.bfloat16) else 0.001
        found, expected = (tensor.to("cpu", torch.complex128).nan_to_num(0, 0, 0) for tensor in (found, expected))
        return bool((found - expected).norm() <= tolerance * expected.norm())
    if isinstance(found, Real) and isinstance(expected, Real):
        return math.isclose(found, expected, rel_tol=0.001) or (math.isnan(found) and math.isnan(expected))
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

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._seed = torch.default_generator.manual_seed
        if device.type != "cpu":
            self._seed = torch.get_device_module(device).manual_seed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seed(0)
        return function(*args, **kwargs or {})
