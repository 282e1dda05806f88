"""The parts of a checkpoint that every reader needs. docs/checkpoints.md describes the whole format."""

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from torchere.errors import CheckpointError
from torchere.version import __version__

FORMAT_VERSION = 1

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


@contextmanager
def weights_or_explanation(module: nn.Module, path: Any) -> Iterator[None]:
    """Wraps the loading of weights. If they do not fit, the module keeps those that it had.

    torch copies what fits before it raises, so the old values are kept on the host meanwhile.
    """
    own = [tensor for tensor in chain(module.parameters(), module.buffers()) if not nn.parameter.is_lazy(tensor)]
    before = [tensor.detach().to("cpu", copy=True) for tensor in own if not tensor.is_meta]
    try:
        yield
    except RuntimeError as error:
        for tensor, old in zip((tensor for tensor in own if not tensor.is_meta), before, strict=True):
            tensor.data.copy_(old)
        details = textwrap.shorten(str(error).partition("\n")[2] or str(error), 600)
        raise CheckpointError(
            f"The weights in {path} do not fit this {type(module).__name__}. {details} Check the path and the "
            "model's arguments. To load only the keys that both have, set strict_loading = False on the module."
        ) from None
