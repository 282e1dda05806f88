"""What a callback may do."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from torchere.computed import computed
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.running import running_trainers

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class Callback:
    """Code that runs at moments of a run, before the module's hook of the same name.

    A hook that is not overridden is never called.
    """

    monitors_metrics: ClassVar[bool] = False
    """Whether ``on_train_epoch_end`` waits for the module's, to see what that logs."""

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        """A ``state_key`` that tells instances apart. Subclasses for Lightning call it by this name."""
        return f"{type(self).__qualname__}{settings}"

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    # No plain methods, because programs that wrap every hook take each of this class's functions for one.

    @computed
    def log(self) -> Callable[..., None]:
        """As the running module's ``log``."""
        return lambda *args, **kwargs: _running_module(self).log(*args, **kwargs)

    @computed
    def log_dict(self) -> Callable[..., None]:
        return lambda *args, **kwargs: _running_module(self).log_dict(*args, **kwargs)

    def _start_afresh(self) -> None:
        """A built-in callback forgets here what it has learnt of one model, before it serves another."""

    def _note_batch_end(self, trainer: Trainer) -> None:
        """Lets a built-in callback see whether an override of ``on_train_batch_end`` has called ``super()``."""

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None: ...

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None: ...

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        """A rank without a batch is shown another rank's, and ``trainer.batch_is_borrowed`` is True."""

    def on_before_zero_grad(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None: ...

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        """With float16 the gradients are still scaled here."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """The gradients are final here, but not yet clipped."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A rank without a batch is shown another rank's, and ``trainer.batch_is_borrowed`` is True."""
        self._note_batch_end(trainer)

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Called after every round's batch hooks and logging. Unlike them, it needs no dummy batch on an idle rank."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_predict_end(self, trainer: Trainer, pl_module: Module) -> None: ...

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Add to the checkpoint. Keep to tensors and plain values, so that loading runs no code."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None: ...

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None: ...


def _running_module(callback: Callback) -> Module:
    if not (trainers := running_trainers()):
        raise ConfigurationError(f"{type(callback).__name__}.log was called while no Trainer runs. Call it in a hook.")
    return trainers[-1].lightning_module
