"""A study in which Optuna's callback ends the trials that do badly."""

import json

import lightning.pytorch as pl
import optuna
import torch
from optuna_integration.pytorch_lightning import PyTorchLightningPruningCallback


class Regression(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.line = rate, torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        return (self.line(batch) - batch.sum(1, keepdim=True)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("error", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def objective(trial):
    pl.seed_everything(0)
    data = torch.utils.data.DataLoader(torch.randn(30, 3), 8)
    pruning = PyTorchLightningPruningCallback(trial, "error")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, callbacks=pruning, logger=False)
    trainer.fit(Regression([0.1, 0.001, 0.2][trial.number]), data, data)
    return trainer.callback_metrics["error"].item()


study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
study.optimize(objective, n_trials=3)
assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
numbers = [value for trial in study.trials for value in trial.intermediate_values.values()]
print("RESULT", json.dumps({"trainer": pl.Trainer.__module__, "numbers": numbers}))
