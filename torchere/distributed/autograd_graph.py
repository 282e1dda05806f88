"""Which parameters a backward pass will reach, so that ranks can compare that before they start it."""

from typing import Any

from torch import Tensor


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that will get a gradient, in an order that depends only on the shape of the graph."""
    seen: set[Any] = set()
    leaves, waiting = [], [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
            leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves
