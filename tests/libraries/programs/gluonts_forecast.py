"""GluonTS builds the Trainer itself, and loads its best checkpoint, which has an object among its hyperparameters."""

import json

import lightning.pytorch as pl
import numpy as np
import pandas as pd
from gluonts.torch import SimpleFeedForwardEstimator

pl.seed_everything(0)
series = [{"start": pd.Period("2020-01-01", "D"), "target": np.cos(np.arange(60, dtype="float32") / 3)}]
estimator = SimpleFeedForwardEstimator(
    prediction_length=4,
    context_length=8,
    batch_size=8,
    num_batches_per_epoch=5,
    trainer_kwargs={"accelerator": "cpu", "max_epochs": 2, "logger": False},
)
(forecast,) = estimator.train(series, series).predict(series)
print("RESULT", json.dumps({"trainer": pl.Trainer.__module__, "numbers": forecast.mean.tolist()}))
