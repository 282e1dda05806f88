"""Resuming an optimizer to which a hook has added parameter groups, as gradual unfreezing does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.checkpoint_format import with_plain_keys

AddedGroups = list[list[list[str | None]]]
"""For each optimizer, the names of the parameters in each group that was added to it. None is no part of the module."""


def added_groups(module: nn.Module, optimizers: Sequence[Optimizer], counts_at_first: Sequence[int]) -> AddedGroups:
    added = [optimizer.param_groups[count:] for optimizer, count in zip(optimizers, counts_at_first, strict=False)]
    names = {id(p): name for name, p in with_plain_keys(dict(module.named_parameters())).items()} if any(added) else {}
    return [[[names.get(id(parameter)) for parameter in group["params"]] for group in groups] for groups in added]


def add_missing_groups(module: nn.Module, optimizer: Optimizer, added: list[list[str | None]], total: int) -> None:
    """Bring the optimizer to ``total`` groups, if the names allow. Loading its state then gives them their settings."""
    if not 0 < (missing := total - len(optimizer.param_groups)) <= len(added):
        return
    parameters = with_plain_keys(dict(module.named_parameters()))
    if all(name in parameters for names in added[-missing:] for name in names):
        for names in added[-missing:]:
            optimizer.add_param_group({"params": [parameters[str(name)] for name in names]})


@contextmanager
def adding_no_group_twice(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around hooks that ran before the checkpoint and now run again. What they added then has been restored."""
    with ExitStack() as cleanup:
        for optimizer in optimizers:
            vars(optimizer)["add_param_group"] = partial(_add_unless_present, optimizer)
            cleanup.callback(vars(optimizer).pop, "add_param_group")
        yield


def _add_unless_present(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    given = param_group["params"]
    parameters = [given] if isinstance(given, Tensor) else list(given)  # It may be a generator.
    present = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not present.issuperset(item[1] if isinstance(item, tuple) else item for item in parameters):
        type(optimizer).add_param_group(optimizer, param_group | {"params": parameters})
