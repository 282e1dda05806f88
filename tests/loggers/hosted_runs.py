"""What the tests of the hosted loggers share. The clients are the real ones, offline and with telemetry off."""

import time
from pathlib import Path

import torchere as pl
from torchere.plugins.io import TorchCheckpointIO

from reference import Scalar, numbers, trainer


def offline_variables(folder):
    folders = {
        f"WANDB_{kind}DIR": str(Path(folder, "client", kind or "RUNS")) for kind in ("", "CACHE_", "CONFIG_", "DATA_")
    }
    return folders | {
        "WANDB_ARTIFACT_DIR": str(Path(folder, "client", "artifacts")),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_CONSOLE": "off",
        "WANDB_DISABLE_GIT": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_PROJECT": "",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": "",
    }


class Tracked(Scalar):
    """Its score is best after the second epoch."""

    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("score", float(abs(self.current_epoch - 1)), on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


class SlowIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(0.1)
        super().save_checkpoint(checkpoint, path, storage_options)


def fit(logger, epochs=1, ckpt_path=None, model=None, **arguments):
    """An epoch is one step on each rank."""
    run = trainer(logger=logger, max_epochs=epochs, enable_checkpointing=True, quiet=True, **arguments)
    run.fit(model or Tracked(), numbers([1] * arguments.get("devices", 1)), ckpt_path=ckpt_path)
    return run


def best_and_last(folder="kept"):
    return pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="score", save_last=True)
