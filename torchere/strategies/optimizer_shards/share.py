"""One rank's share of a user's optimizer."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import children
from torchere.internals.optimizers import without_step_hooks
from torchere.plugins.io import mapped

_PER_PARAMETER = ("params", "param_names")


class Share:
    """Steps the user's own optimizer, while its groups list only this rank's parameters.

    No copy is made, so overrides and attributes work as ever, and so does an inner optimizer with the same groups.
    """

    def __init__(self, whole: Optimizer, groups: Iterable[dict[str, Any]]) -> None:
        self.whole = whole
        self.param_groups = list(groups)
        self.after_step: Callable[[], None] | None = None
        """Called before the new weights are sent to the other ranks."""
        self._drop_other_shares()

    @property
    def state(self) -> Any:
        return self.whole.state

    def add_param_group(self, group: dict[str, Any]) -> None:
        self.param_groups.append(group)

    def step(self, **kwargs: Any) -> Any:
        """Its hooks are left to the sharded optimizer, which runs them when all weights are up to date."""
        with self._narrowed(), without_step_hooks(self.whole):
            loss = self.whole.step(**kwargs)
        if self.after_step:
            self.after_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Numbered as if the share were all there is."""
        with self._narrowed():
            return self.whole.state_dict()

    def load_whole_state(self, state: dict[str, Any]) -> None:
        """Where it has torch's layout, the other shares are left out first, so that they never reach the device."""
        if isinstance(state.get("state"), dict) and "param_groups" in state:
            own = set(parameters_of(self))
            indices = (index for group in state["param_groups"] for index in group["params"])
            others = {index for index, p in zip(indices, parameters_of(self.whole), strict=False) if p not in own}
            state = state | {"state": {key: value for key, value in state["state"].items() if key not in others}}
        mapped.load_into_optimizer(self.whole, state)
        self._drop_other_shares()

    def _drop_other_shares(self) -> None:
        others = set(parameters_of(self.whole)).difference(parameters_of(self))
        for optimizer in _with_inner_ones(self.whole):
            for parameter in others.intersection(optimizer.state):
                del optimizer.state[parameter]

    @contextmanager
    def _narrowed(self) -> Iterator[None]:
        groups = list(zip(self.whole.param_groups, self.param_groups, strict=False))
        listed = [{key: group[key] for key in _PER_PARAMETER if key in group} for group, _ in groups]
        for group, own in groups:
            if "param_names" in group:
                names = dict(zip(group["params"], group["param_names"], strict=True))
                group["param_names"] = [names[parameter] for parameter in own["params"]]
            group["params"] = own["params"]
        try:
            yield
        finally:
            for (group, own), everything in zip(groups, listed, strict=True):
                group.update(everything)
                own.update(group, params=own["params"])  # The sharded optimizer reads the settings back from here.


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            found += [
                item
                for item in (children(value) or {0: value}).values()
                if isinstance(item, Optimizer) and item not in found
            ]
    return found


def merged(shares: Sequence[Any]) -> Any:
    """One ``state_dict`` from the ranks'. Of an entry that several hold, the first rank's is taken."""
    first = shares[0]
    if type(first) in (list, tuple) and all(type(s) is type(first) and len(s) == len(first) for s in shares):
        return type(first)(merged(items) for items in zip(*shares, strict=True))
    if not all(isinstance(share, dict) for share in shares):
        return first
    keys = list(dict.fromkeys(key for share in shares for key in share))
    whole = copy.copy(first)
    whole.clear()
    for key in sorted(keys) if all(type(key) is int for key in keys) else keys:
        whole[key] = merged([share[key] for share in shares if key in share])
    return whole
