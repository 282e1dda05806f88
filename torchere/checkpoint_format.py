"""The parts of a checkpoint that every reader needs. docs/checkpoints.md describes the whole format."""

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchere import frozen_weights
from torchere.errors import CheckpointError
from torchere.internals.compiler import uncompiled_name
from torchere.plugins.io import mapped
from torchere.version import __version__
from torchere.weight_loading import Load, load_all_or_nothing, tensors_of

FORMAT_VERSION = 3  # trainer/checkpointing/migrations.py reads what the earlier ones hold in another way.

HEADER = {
    "torchere_format": FORMAT_VERSION,
    "torchere_version": __version__,
    "pytorch-lightning_version": "2.6.0",  # The layout that the shared keys follow.
}


def check_format(checkpoint: Any, path: Any) -> None:
    if not isinstance(checkpoint, Mapping) or "state_dict" not in checkpoint:
        raise CheckpointError(
            f'{path} has no "state_dict", so no Trainer wrote it. If it holds bare weights, use '
            "model.load_state_dict(torch.load(path))."
        )
    if checkpoint.get("torchere_format", FORMAT_VERSION) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format {checkpoint['torchere_format']}, from torchere {checkpoint.get('torchere_version')}, "
            f"and this is torchere {__version__}, which reads up to format {FORMAT_VERSION}. Upgrade torchere."
        )


def loops_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Its ``"loops"``, whose tensors may still be in the file. ``checkpoint["loops"]`` would read every rank's."""
    return mapped.borrow(checkpoint, "loops") if "loops" in checkpoint else {}


def with_plain_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """A module's ``state_dict`` as it would be had none of its parts been compiled."""
    return _renamed(state, uncompiled_name)


def load_module_weights(module: nn.Module, checkpoint: dict[str, Any], load: Load, path: Any) -> None:
    """``load_weights`` for a whole checkpoint. The module keeps the frozen weights which that has left out."""
    state, left_out = mapped.borrow(checkpoint, "state_dict"), checkpoint.get(frozen_weights.KEY, {})
    frozen_weights.check_same(module, left_out, path)
    own = {name: tensor for name, tensor in tensors_of(module).items() if uncompiled_name(name) in left_out}
    complete = _renamed(state, str)
    complete.update(own)
    load_weights(module, complete, load, path)


def load_weights(
    module: nn.Module,
    state: Mapping[str, Any],
    load: Load,
    path: Any,
    leniency: str = "set strict_loading = False on the module",
) -> None:
    """Have ``load`` put a checkpoint's weights into the module. If they do not fit, it keeps those that it had."""
    own_names = {uncompiled_name(name): name for name in module.state_dict()}
    try:
        load_all_or_nothing(module, _renamed(state, lambda name: own_names.get(uncompiled_name(name), name)), load)
    except RuntimeError as error:
        details = textwrap.shorten(str(error).partition("\n")[2] or str(error), 600)
        raise CheckpointError(
            f"The weights in {path} do not fit this {type(module).__name__}. {details} Check the path and the "
            f"model's arguments. To load only the keys that both have, {leniency}."
        ) from None


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = OrderedDict((rename(name), value) for name, value in state.items())
    vars(renamed).update(getattr(state, "__dict__", {}))  # torch keeps the layers' versions there.
    return renamed
