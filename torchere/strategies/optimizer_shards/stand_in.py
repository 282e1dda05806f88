"""Making torch's or fairscale's sharded optimizer act for the user's, whose place it takes in the Trainer."""

from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.errors import ConfigurationError
from torchere.internals.optimizers import share_step_hooks
from torchere.strategies.base import SHARDED_BY
from torchere.strategies.optimizer_shards.share import Share, parameters_of


class StandIn(Optimizer):
    """Mixed into a sharded optimizer. Groups, state, hooks and other attributes are those of the user's optimizer."""

    optim: Share
    _shared_out: list[list[int]]
    """For each group that has been shared out, the ids of its parameters."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.whole.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.whole.param_groups = groups

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "optim" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        whole = self.optim.whole
        value = getattr(whole, name)
        is_doubtful = isinstance(value, MethodType) and not getattr(whole, "supports_sharding", None)
        return partial(_leaving_weights_alone, whole, value) if is_doubtful and SHARDED_BY in vars(whole) else value

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or not hasattr(self.optim.whole, name):
            super().__setattr__(name, value)
        else:
            setattr(self.optim.whole, name, value)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.whole.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.whole.add_param_group(param_group)
        self._share_out_new_groups()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_out_new_groups()
        return super().step(*args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of the whole optimizer."""
        self._share_out_new_groups()
        self.optim.load_whole_state(state_dict)

    def _share_out_new_groups(self) -> None:
        """The user may have added them to their own optimizer."""
        groups, known = self.param_groups, len(self._shared_out)
        if _ids(groups[:known]) != self._shared_out:
            raise ConfigurationError(
                f"The parameters in a group of this {type(self.optim.whole).__name__} were changed after its state "
                'was shared among the ranks. Put new ones in with add_param_group, or use strategy="ddp".'
            )
        if added := groups[known:]:
            del groups[known:]
            for group in added:
                super().add_param_group(group)
            self._shared_out = _ids(groups)


def stand_in_for(whole: Optimizer, sharded: Any) -> Optimizer:
    """``sharded`` was built on the groups of ``whole``. It gets a new class, as a module does from ``fully_shard``."""
    for name in ("param_groups", "state", "defaults"):
        del vars(sharded)[name]
    vars(sharded).update(_shared_out=_ids(whole.param_groups))
    sharded.__class__ = _with_stand_in(sharded.__class__)
    share_step_hooks(whole, sharded)
    return sharded  # type: ignore[no-any-return]


def _leaving_weights_alone(whole: Optimizer, method: MethodType, *args: Any, **kwargs: Any) -> Any:
    """A method that sets weights from the state, as to swap in their averages, would set only this rank's share."""

    def checksums() -> Tensor:
        return torch.stack([weight.detach().sum().real.nan_to_num().cpu().double() for weight in parameters_of(whole)])

    before = checksums()
    result = method(*args, **kwargs)
    if not torch.equal(checksums(), before):
        raise ConfigurationError(
            f"{type(whole).__name__}.{method.__name__}() changed weights outside step(), but under strategy="
            f'{vars(whole)[SHARDED_BY]!r} each rank has the state of only some. Use strategy="ddp" or "fsdp".'
        )
    return result


@cache
def _with_stand_in(cls: type) -> type:
    return type(cls.__name__, (StandIn, cls), {})


def _ids(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
