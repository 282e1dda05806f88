"""Checkpoints without the frozen weights that the module brings along itself, as the base model under LoRA.

A weight is left out only if it is as it was when the module was first set up, before any checkpoint was loaded. So one
that was trained and then frozen is kept, and so is a teacher's that follows its student. In place of each, a checkpoint
holds two sums, by which a later run knows that it has the same base model.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_partitioned, is_shared_out, local_part
from torchere.distributed import reductions
from torchere.errors import CheckpointError
from torchere.internals.compiler import uncompiled_name
from torchere.meta_device import pending
from torchere.plugins.io.shares import copies_of, partition_range

KEY = "frozen_weights_left_out"

_AT_FIRST = "_frozen_at_first"
"""An attribute of the module: the sums of the weights that were frozen when it was first set up."""
_LOADED = "_loaded_from_checkpoints"
"""Another: the names of the weights that a checkpoint has given it, which building it again would not."""

Sums = tuple[float, float]
"""Of the values, and of their squares."""


def note_first_values(module: nn.Module) -> None:
    """Once the module is set up. If it is sharded, all ranks call this and the functions below together."""
    if _AT_FIRST not in vars(module):
        loaded = vars(module).get(_LOADED, ())
        vars(module)[_AT_FIRST] = _sums({name: p for name, p in _frozen(module).items() if name not in loaded})


def note_loaded(module: nn.Module, names: Collection[str]) -> None:
    vars(module)[_LOADED] = {*vars(module).get(_LOADED, ()), *names}


def unchanged(module: nn.Module) -> dict[str, Sums]:
    """The weights that a checkpoint can do without."""
    first, loaded = vars(module).get(_AT_FIRST, {}), vars(module).get(_LOADED, ())
    now = _sums({name: p for name, p in _frozen(module).items() if name in first and name not in loaded})
    return {name: sums for name, sums in now.items() if _are_close(sums, first[name], 1e-10)}


@contextmanager
def state_dict_without(module: nn.Module, is_left_out: Callable[[str], bool]) -> Iterator[None]:
    """Takes the entries out before a training type sees them, so that it does not gather them in vain."""

    def drop(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
        for name in [name for name in state if is_left_out(uncompiled_name(name.removeprefix(prefix)))]:
            del state[name]

    with module.register_state_dict_post_hook(drop):
        yield


def check_same(module: nn.Module, left_out: Mapping[str, Sums], path: Any) -> None:
    """The tolerance allows for a base model that is kept in half precision in one of the two runs."""
    own, waiting = _parameters(module), pending.waiting(module)
    for name in left_out.keys() & waiting.keys():
        if waiting[name] is pending.Source.INITIALISER:
            raise _other_base_error(module, name, path)
    known = {name: own[name] for name in left_out if name in own and name not in waiting}
    for name, sums in _sums(known).items():
        if not _are_close(sums, left_out[name], 1e-2):
            raise _other_base_error(module, name, path)


def _other_base_error(module: nn.Module, name: str, path: Any) -> CheckpointError:
    return CheckpointError(
        f"{path} leaves out the frozen weights, and this {type(module).__name__} has other values for {name} than the "
        "one that was saved. Have it load the same base model, in __init__ or in configure_model."
    )


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {uncompiled_name(name): parameter for name, parameter in module.named_parameters(remove_duplicate=False)}


def _frozen(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in _parameters(module).items() if not p.requires_grad and not p.is_complex()}


def _sums(parameters: Mapping[str, Tensor]) -> dict[str, Sums]:
    sums = {name: _own_sums(parameter) for name, parameter in parameters.items()}
    if shared := [name for name, parameter in parameters.items() if is_shared_out(parameter)]:
        own = [part / copies_of(parameters[name]) for name in shared for part in sums[name]]
        totals = reductions.on_host(own, "sum", "comparing frozen weights")
        sums |= dict(zip(shared, zip(totals[::2], totals[1::2], strict=True), strict=True))
    return sums


def _own_sums(parameter: Tensor) -> Sums:
    flat = local_part(parameter).reshape(-1)[: partition_range(parameter)[1] if is_partitioned(parameter) else None]
    sums = torch.zeros(2, dtype=torch.float64, device="cpu")
    for piece in flat.split(2**20):  # So that no float64 copy of the whole is made.
        values = piece.cpu().double().nan_to_num(0, 0, 0)
        sums += torch.stack([values.sum(), values.square().sum()])
    return sums[0].item(), sums[1].item()


def _are_close(first: Sums, second: Sums, tolerance: float) -> bool:
    scale = max(math.sqrt(second[1]), abs(second[0]))
    return abs(first[0] - second[0]) <= tolerance * scale and math.isclose(first[1], second[1], rel_tol=2 * tolerance)
