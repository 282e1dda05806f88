"""The private numbers by which autograd orders a backward pass."""

from typing import Any

from torch import Tensor


def gradient_order(loss: Tensor) -> list[Tensor]:
    """The tensors that will get a gradient, in the order in which they will. torch tells that only during backward.

    Later operations are differentiated first, so a tensor's gradient is complete after its earliest use.
    """
    turns: dict[Tensor, tuple[int, int]] = {}
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    for node in waiting:
        for position, (child, _) in enumerate(node.next_functions):
            if hasattr(child, "variable"):
                turn = (-node._sequence_nr(), position)
                turns[child.variable] = max(turn, turns.get(child.variable, turn))
            elif child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    return sorted(turns, key=turns.__getitem__)
