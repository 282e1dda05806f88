"""The methods that a Module or a DataModule may override. One that is not overridden is never called."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.nesting import move_to_device


def overrides(instance: Any, name: str, base: type) -> bool:
    method = getattr(instance, name, None)
    return method is not None and getattr(method, "__func__", method) is not getattr(base, name, None)


class DataHooks:
    """Where data comes from, and how a batch reaches the device."""

    prepare_data_per_node = True
    """False runs ``prepare_data`` once in all, for nodes that share a file system."""

    def prepare_data(self) -> None:
        """Download and write files. It runs on one rank of each node, so set no attributes here."""

    def setup(self, stage: str) -> None:
        """Runs on every rank. ``stage`` is ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``."""

    def teardown(self, stage: str) -> None: ...

    def train_dataloader(self) -> Any: ...

    def val_dataloader(self) -> Any: ...

    def test_dataloader(self) -> Any: ...

    def predict_dataloader(self) -> Any: ...

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return move_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch


class ModuleHooks:
    """Moments in a run, in the order in which they come."""

    def configure_model(self) -> None:
        """Build layers here, after ``setup``. It is called for every run, so build them only once."""

    def on_fit_start(self) -> None: ...

    def on_fit_end(self) -> None: ...

    def on_train_start(self) -> None: ...

    def on_train_epoch_start(self) -> None: ...

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """A rank without a batch is shown another rank's, and ``trainer.batch_is_borrowed`` is True."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, loss: Tensor) -> None: ...

    def on_after_backward(self) -> None:
        """With float16 the gradients are still scaled here."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The gradients are final here, but not yet clipped."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A rank without a batch is shown another rank's, and ``trainer.batch_is_borrowed`` is True."""

    def on_train_epoch_end(self) -> None: ...

    def on_train_end(self) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_validation_epoch_end(self) -> None: ...

    def on_validation_end(self) -> None: ...

    def on_test_start(self) -> None: ...

    def on_test_epoch_start(self) -> None: ...

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_test_epoch_end(self) -> None: ...

    def on_test_end(self) -> None: ...

    def on_predict_start(self) -> None: ...

    def on_predict_epoch_start(self) -> None: ...

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None: ...

    def on_predict_epoch_end(self) -> None: ...

    def on_predict_end(self) -> None: ...

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add to the checkpoint. Keep to tensors and plain values, so that loading runs no code."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...

    def on_validation_model_zero_grad(self) -> None:
        """Called before validation within ``fit``, in place of dropping the gradients, unless they are accumulating."""
        self.zero_grad()  # type: ignore[attr-defined]

    def on_validation_model_train(self) -> None:
        """Called after validation, in place of restoring each submodule's mode."""

    def on_test_model_train(self) -> None:
        """Called after a test, in place of restoring each submodule's mode."""

    def on_validation_model_eval(self) -> None:
        """Called in place of ``self.eval()``. Each submodule's mode is restored afterwards."""
        self.eval()  # type: ignore[attr-defined]

    def on_test_model_eval(self) -> None:
        """Called in place of ``self.eval()``. Each submodule's mode is restored afterwards."""
        self.eval()  # type: ignore[attr-defined]

    def on_predict_model_eval(self) -> None:
        """Called in place of ``self.eval()``. Each submodule's mode is restored afterwards."""
        self.eval()  # type: ignore[attr-defined]
