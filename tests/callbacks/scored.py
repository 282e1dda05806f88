"""A model whose validation scores are given, for tests of the callbacks that act on them."""

from pathlib import Path

import torchere as pl

from reference import Scalar, numbers, trainer


class Scored(Scalar):
    """Logs ``scores[epoch]`` as ``score``, and its negative as ``gain``. An epoch has two steps."""

    def __init__(self, scores, rate=1.0):
        super().__init__()
        self.save_hyperparameters(ignore=["scores"])
        self.scores = scores

    def validation_step(self, batch):
        score = float(self.scores[min(self.current_epoch, len(self.scores) - 1)])
        self.log_dict({"score": score, "gain": -score})


def fit(model, *callbacks, ckpt_path=None, **arguments):
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    defaults = {"max_epochs": len(model.scores), "enable_checkpointing": saves, "num_sanity_val_steps": 0}
    run = trainer(callbacks=list(callbacks), **defaults | arguments)
    run.fit(model, numbers([1, 1] * run.world_size), numbers([0] * run.world_size), ckpt_path=ckpt_path)
    return run


def files(folder="."):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.ckpt"))


class At(pl.Callback):
    """Calls ``action(trainer)`` as an epoch starts."""

    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == self.epoch:
            self.action(trainer)


class Tracker(pl.loggers.Logger):
    """A stand-in for the logger of an experiment tracker, which has no folder."""

    name = version = None

    def __init__(self, name="project", version="run-7", save_dir=None):
        self.name, self.version, self.save_dir = name, version, save_dir

    def log_metrics(self, metrics, step=None):
        pass
