"""Choosing the submodules that FSDP gathers one at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from torch import nn

Policy = type[nn.Module] | Collection[type[nn.Module]] | Callable[[nn.Module], bool]
"""Which submodules are meant: those of a class, of one of several classes, or for which a function is true."""

_CONTAINERS = (nn.Sequential, nn.ModuleList)


def chosen_by(policy: Policy, module: nn.Module) -> list[nn.Module]:
    """Inner ones come before those that hold them."""
    parts = list(module.modules())[:0:-1]
    if callable(policy) and not isinstance(policy, type):
        return [part for part in parts if policy(part)]
    return [part for part in parts if isinstance(part, policy if isinstance(policy, type) else tuple(policy))]


def units_of(module: nn.Module, policy: Policy | None) -> list[nn.Module]:
    """By default, the items of the outermost ``Sequential`` and ``ModuleList``: the blocks of most models.

    One that shares a weight with the rest of the model is left to whatever holds both. One within a part that is
    sharded already belongs to that.
    """
    candidates = list(dict.fromkeys(_blocks(module))) if policy is None else chosen_by(policy, module)
    taken = {part for unit in module.modules() if hasattr(unit, "reshard") for part in unit.modules()}
    candidates = [unit for unit in candidates if unit not in taken]
    everywhere = _holders(module)
    return [unit for unit in candidates if (own := _holders(unit)) and all(everywhere[p] == own[p] for p in own)]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_block = isinstance(module, _CONTAINERS) and not isinstance(child, (nn.ModuleList, nn.ModuleDict))
        yield from [child] if is_block and not isinstance(child, nn.ParameterList) else _blocks(child)


def _holders(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for part in module.modules() for parameter in part.parameters(recurse=False))
