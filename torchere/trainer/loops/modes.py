"""Training and evaluation mode, always set through ``train()``, which a module may override."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import nn

from torchere.hooks import overrides
from torchere.trainer.snapshots.module_state import set_modes

ModeOf = dict[nn.Module, bool]


class Modes:
    """An override of ``train`` decides the modes below it, except where the user has set another one by hand."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._left_by_train: ModeOf = {}
        """The modes after the latest call of the module's ``train()``."""

    def call_overrides_of_train(self) -> None:
        """As ``fit`` starts. A new module is in training mode without any call, but an override must have its say."""
        if self._module.training and any(overrides(part, "train", nn.Module) for part in self._module.modules()):
            self._train_except(self._set_by_hand())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Around evaluation."""
        before, set_by_hand = self._present(), self._set_by_hand()
        try:
            yield
        finally:
            if before[self._module] and self._left_by_train:
                self._train_except(set_by_hand)
            else:
                set_modes(self._module, before)

    def _present(self) -> ModeOf:
        return {part: part.training for part in self._module.modules()}

    def _set_by_hand(self) -> ModeOf:
        return {part: mode for part, mode in self._present().items() if mode != self._left_by_train.get(part, True)}

    def _train_except(self, set_by_hand: ModeOf) -> None:
        with suppress(NotImplementedError):  # The graph of torch.export has no modes.
            self._module.train(True)
        self._left_by_train = self._present()
        set_modes(self._module, self._left_by_train | set_by_hand)
