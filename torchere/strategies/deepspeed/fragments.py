"""The user's optimizer, at work on this rank's fragments of the parameters.

DeepSpeed would step one flat buffer for all parameters. Weight decay and momentum would then act on those that have no
gradient, and the optimizer's state would fit no other strategy. Here each parameter keeps a state of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import is_partitioned, local_part, move_to_device, whole_shape
from torchere.errors import ConfigurationError
from torchere.plugins.io import mapped, shares, stored
from torchere.strategies.base import TrainingTypePlugin
from torchere.strategies.optimizer_shards.share import parameters_of


@dataclass
class Fragment:
    parameter: Tensor
    start: int
    """In the flattened parameter."""
    master: Tensor
    """A view of DeepSpeed's float32 copy. It is flat, but for a parameter without dimensions. It may be empty."""

    @classmethod
    def of(cls, parameter: Tensor, share: tuple[int, Tensor] | None) -> "Fragment":
        start, padded = share or (0, torch.empty(0, device="cpu"))
        master = padded[: max(0, whole_shape(parameter).numel() - start)]
        return cls(parameter, start, master.view(()) if len(master) and not whole_shape(parameter) else master)

    def follow_module(self) -> None:
        """A hook or a checkpoint may have changed the weights. Those that it has not keep their float32 precision."""
        flat = local_part(self.parameter).reshape(-1)[0 if is_partitioned(self.parameter) else self.start :]
        weights, master = flat[: self.master.numel()].to(self.master.device), self.master.view(-1)
        is_rounded = weights.dtype != master.dtype
        master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights) if is_rounded else weights)

    def is_like_master(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 1 and value.shape == self.master.shape

    def share_of(self, value: Any) -> Any:
        """This rank's share of an entry of the whole parameter's state."""
        if not isinstance(value, Tensor):
            return value
        if not value.ndim or value.shape != whole_shape(self.parameter):
            return stored.read(value, stored.all_of(value)).clone()
        share = shares.read_flat(value, self.start, self.master.numel()).clone()
        mapped.release_pages(value)
        return share


class FragmentedOptimizer:
    """Outside these methods the optimizer lists the module's parameters, and holds the fragments' state under them."""

    def __init__(self, optimizer: Optimizer, fragments: list[Fragment]) -> None:
        self.optimizer = optimizer
        self.fragments = {fragment.parameter: fragment for fragment in fragments}

    def take_over_state(self, is_fragmented: bool) -> None:
        """That which the constructor has made, or an earlier fit."""
        state = self.optimizer.state
        for parameter, fragment in self.fragments.items():
            if parameter in state and not fragment.master.numel():
                del state[parameter]
            elif parameter in state:
                own = {
                    key: value if is_fragmented else fragment.share_of(value) for key, value in state[parameter].items()
                }
                if any(isinstance(v, Tensor) and v.ndim and not fragment.is_like_master(v) for v in own.values()):
                    raise ConfigurationError(
                        f"An earlier fit shared out this {type(self.optimizer).__name__}'s state in another way, "
                        "as when other layers were frozen. Build a new optimizer, and resume from a checkpoint."
                    )
                moments = {key: value for key, value in own.items() if fragment.is_like_master(value)}
                state[parameter] = own | {key: value.to(fragment.master) for key, value in moments.items()}

    @contextmanager
    def on_fragments(self) -> Iterator[None]:
        masters = {parameter: fragment.master for parameter, fragment in self.fragments.items()}
        self._rename(masters)
        try:
            yield
        finally:
            self._rename({master: parameter for parameter, master in masters.items()})

    def _rename(self, new: dict[Tensor, Tensor]) -> None:
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            group["params"] = [new.get(parameter, parameter) for parameter in group["params"]]
        renamed = {new.get(key, key): value for key, value in optimizer.state.items()}
        optimizer.state.clear()
        optimizer.state.update(renamed)

    def whole_state(self, ranks: TrainingTypePlugin) -> dict[str, Any]:
        """The ``state_dict`` of the plain optimizer. All ranks gather each tensor, and only rank 0 keeps it."""
        by_index = dict(enumerate(map(self.fragments.get, parameters_of(self.optimizer))))
        with self.on_fragments():
            own: dict[str, Any] = self.optimizer.state_dict()
        outline = {index: _outline(state, by_index[index]) for index, state in own["state"].items()}
        outlines = {index: state for of_rank in ranks.gather_objects(outline) for index, state in of_rank.items()}
        whole: dict[int, Any] = defaultdict(dict)
        for index in sorted(outlines):
            for key, value in outlines[index].items():
                if isinstance(value, _Fragmented) and (fragment := by_index[index]):
                    piece = own["state"].get(index, {}).get(key, torch.empty(0, dtype=value.dtype))
                    joined = shares.joined(piece, fragment.start, whole_shape(fragment.parameter), ranks.root_device)
                    value = joined.to("cpu" if ranks.is_global_zero else "meta")
                whole[index][key] = value
        return own | {"state": dict(whole)}

    def load_whole_state(self, state: dict[str, Any]) -> None:
        indices = (index for group in state["param_groups"] for index in group["params"])
        by_index = dict(zip(indices, map(self.fragments.get, parameters_of(self.optimizer)), strict=True))
        own: dict[int, Any] = {}
        for index, saved in state["state"].items():
            if (fragment := by_index[index]) is None:  # It is frozen.
                mapped.copy_into_memory(own.setdefault(index, saved))
            elif fragment.master.numel():
                own[index] = _map_values(saved, fragment.share_of)
        with self.on_fragments():
            mapped.load_into_optimizer(self.optimizer, state | {"state": own})


@dataclass(frozen=True)
class _Fragmented:
    """Stands for a tensor of which each rank has a fragment."""

    dtype: torch.dtype


def _outline(state: dict[str, Any], fragment: Fragment | None) -> dict[str, Any]:
    def outline(value: Any) -> Any:
        is_fragmented = fragment is not None and fragment.is_like_master(value)
        return _Fragmented(value.dtype) if is_fragmented else move_to_device(value, torch.device("cpu"))

    return _map_values(state, outline)


def _map_values(state: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {key: function(value) for key, value in state.items()}
