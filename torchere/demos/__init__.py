"""Small models and data, for trying things out and for bug reports. Under one seed they give Lightning's numbers."""

from torchere.demos.boring_classes import BoringDataModule, BoringModel, DemoModel
from torchere.demos.lstm import LightningLSTM, SequenceSampler, SimpleLSTM
from torchere.demos.transformer import LightningTransformer, Transformer, WikiText2

__all__ = [
    "BoringDataModule",
    "BoringModel",
    "DemoModel",
    "LightningLSTM",
    "LightningTransformer",
    "SequenceSampler",
    "SimpleLSTM",
    "Transformer",
    "WikiText2",
]
