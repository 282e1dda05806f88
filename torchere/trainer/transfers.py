"""Putting a run's transfer hooks and its plugins' conversions in order, for the data path."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchere import strategies
from torchere.accelerators import Accelerator
from torchere.data.transfer import Transfer
from torchere.devices import has_streams
from torchere.plugins.precision import PrecisionPlugin, TruePrecisionPlugin
from torchere.strategies import TrainingTypePlugin

_PLAIN_MOVES = (Accelerator.to_device, TrainingTypePlugin.batch_to_device)
"""The data path's own copy can take their place."""
_PLAIN_CASTS = (PrecisionPlugin.convert_input, TruePrecisionPlugin.convert_input)
"""These give the same on any device, so they can follow the copy, which then starts from the loader's pinned memory."""


def transfer_for(
    accelerator: Accelerator,
    before_hook: Callable[..., Any] | None,
    transfer_hook: Callable[..., Any] | None,
    loader_index: int,
) -> Transfer:
    """The hooks are ``on_before_batch_transfer`` and ``transfer_batch_to_device``, where the user has them."""
    strategy, convert = accelerator.training_type_plugin, accelerator.precision_plugin.convert_input
    before = (partial(_call_hook, before_hook, (loader_index,)),) if before_hook else ()
    if transfer_hook:
        return Transfer((*before, convert), partial(_call_hook, transfer_hook, (strategy.root_device, loader_index)))
    if not has_streams(strategy.batch_device.type) or not _is_one_of(accelerator.to_device, _PLAIN_MOVES):
        return Transfer(before, accelerator.to_device)
    if not moves_plainly(strategy):
        return Transfer((*before, convert), strategy.batch_to_device)
    return Transfer(before, after=convert) if _is_one_of(convert, _PLAIN_CASTS) else Transfer((*before, convert))


def _call_hook(hook: Callable[..., Any], other_arguments: tuple[Any, ...], batch: Any) -> Any:
    return hook(batch, *other_arguments)


def moves_plainly(strategy: TrainingTypePlugin) -> bool:
    move = strategy.batch_to_device
    return _is_one_of(move, _PLAIN_MOVES) or _is_one_of(move, (strategies.DataParallelStrategy.batch_to_device,))


def _is_one_of(method: Any, functions: tuple[Any, ...]) -> bool:
    return getattr(method, "__func__", None) in functions
