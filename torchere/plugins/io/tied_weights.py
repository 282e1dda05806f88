"""Converting a module's weights for a checkpoint, so that tied ones stay one tensor and are stored once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchere.batches.nesting import is_partitioned, map_tensors


def converted_state(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The module's ``state_dict``, with ``convert`` applied once to each tensor, however many names it has."""
    converted: dict[Tensor, Tensor] = {}

    def convert_once(tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        if tensor not in converted:
            detached = tensor if is_partitioned(tensor) else tensor.detach()  # Which would lose its partition.
            converted[tensor] = convert(detached)
        return converted[tensor]

    # Sharded and XLA tensors have no address to compare. With keep_vars, tied weights are the same object.
    state: dict[str, Any] = map_tensors(module.state_dict(keep_vars=True), convert_once)
    return state
