"""Noticing that users' code has changed weights or gradients, without reading them, which would wait for the device."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from torchere.internals.tensors import change_count


class TensorWatch:
    """An optimizer's parameters and their gradients as they are now. Changes made through ``.data`` go unseen."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        self._weights = _change_counts(self._parameters)
        self._gradients = self._marks_of_gradients()

    def _marks_of_gradients(self) -> list[tuple[int, int | None] | None]:
        return [None if p.grad is None else (id(p.grad), change_count(p.grad)) for p in self._parameters]

    @property
    def weights_have_changed(self) -> bool:
        return _change_counts(self._parameters) != self._weights

    @property
    def gradients_have_changed(self) -> bool:
        return self._marks_of_gradients() != self._gradients


def _change_counts(tensors: Iterable[Tensor]) -> list[int | None]:
    return [change_count(tensor) for tensor in tensors]
