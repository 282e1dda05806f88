"""Starting from saved weights, of which each rank reads only its share."""

import os
import re
from functools import partial
from typing import Any

from torch import nn

from torchere import checkpoint_format
from torchere.batches.nesting import is_shared_out
from torchere.errors import ConfigurationError
from torchere.hugging_face import is_pretrained_model
from torchere.internals.transformers import obsolete_key_patterns
from torchere.plugins.io import TorchCheckpointIO, mapped, safetensors_files, shards
from torchere.plugins.io.base import Location
from torchere.weight_loading import with_tied_names


def load_weights(module: nn.Module, path: Location, strict: bool = True, prefix: str = "") -> None:
    """Give the module the weights of a checkpoint, a safetensors file, or a folder of those files.

    A weight on the meta device is read only when a run sets the module up, and then only this rank's share of it. The
    file must stay as it is until then. ``prefix`` takes the weights whose names begin so, such as ``"encoder."``.
    """
    if any(is_shared_out(parameter) for parameter in module.parameters()):
        raise ConfigurationError(
            f"This {type(module).__name__} is sharded already. Call load_weights before that, while its weights are on "
            "the meta device, or pass the path to the Trainer as ckpt_path."
        )
    if safetensors_files.is_safetensors(path):
        state = safetensors_files.stand_ins(path)
    else:
        checkpoint = mapped.load_lazily(lambda: shards.leave_stored(TorchCheckpointIO().load_checkpoint(path), path))
        state = mapped.borrow(checkpoint, "state_dict") if "state_dict" in checkpoint else dict(dict.items(checkpoint))
    state = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    if is_pretrained_model(module):
        state = _named_as_in(module, state)
    load = partial(module.load_state_dict, strict=strict)
    checkpoint_format.load_weights(module, with_tied_names(module, state), load, os.fspath(path), "pass strict=False")


def _named_as_in(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """As ``from_pretrained`` does: a file of the bare model serves one with a head, and the other way round."""
    own, base = model.state_dict().keys(), f"{model.base_model_prefix}."
    renamed = {
        next((other for other in (name, base + name, name.removeprefix(base)) if other in own), name): value
        for name, value in state.items()
    }
    obsolete = [*obsolete_key_patterns(model), r"rotary_emb\.inv_freq$", r"position_ids$"]
    return {name: t for name, t in renamed.items() if name in own or not any(re.search(p, name) for p in obsolete)}
